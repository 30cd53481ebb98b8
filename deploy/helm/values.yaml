model: HuggingFaceTB/SmolLM2-360M-Instruct
# Several models, in place of `model`. Each is a name, or options such as {model: NAME, served-model-name: chat}.
models: []
# More flags of `outlast serve`, such as [--quantization=int8]. An IPv6 cluster needs "--host=::".
args: []
# More environment variables, as a container lists them.
env: []

image:
  repository: outlast
  # Default: cuda with a GPU, and otherwise cpu.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each names a Secret that exists already, and the entry in it.
apiKey:
  # null serves anyone. An empty name, as from an unset variable, is refused, and so is an empty entry.
  secret: null
  key: api-key
huggingFaceToken:
  secret: ""
  key: token

replicas: 1
# Threads and the KV cache follow the limits. `outlast doctor MODEL` says what a model needs.
resources:
  requests: { cpu: 2, memory: 4Gi }
  limits: { cpu: 2, memory: 4Gi }
gpu:
  enabled: false
  # For each pod. More than one splits the model across them, with --tensor-parallel-size.
  count: 1
  resource: nvidia.com/gpu
  runtimeClassName: ""

# Downloaded models and compiled kernels. By default each pod has its own, for as long as it lives.
cache:
  # Keeps the cache in a PersistentVolumeClaim that the chart creates.
  persistent: false
  size: 50Gi
  storageClassName: ""
  # Several pods need ReadWriteMany.
  accessMode: ReadWriteOnce
  # Keeps the cache in an existing claim. Set accessMode to match that claim.
  existingClaim: ""

# The state folder, in a PersistentVolumeClaim: stored responses, batches and caches that outlast the pod. It takes one pod.
state:
  enabled: false
  size: 50Gi
  storageClassName: ""
  # In place of the claim that the chart would create, and delete when it is uninstalled.
  existingClaim: ""

# The seconds that open requests get to finish when a pod is told to end.
shutdownTimeout: 120

service:
  type: ClusterIP
  port: 8000

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  cpuPercent: 75
  # Scales by this many waiting requests a pod instead. A metrics adapter must offer vllm:num_requests_waiting.
  waitingRequests: 0

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# On OpenShift, which picks the ids itself, set the first two to null.
podSecurityContext:
  runAsUser: 10001
  fsGroup: 10001
  runAsNonRoot: true
  seccompProfile: { type: RuntimeDefault }
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
