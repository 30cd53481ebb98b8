{{- $claim := .Values.cache.existingClaim | default (ternary (include "outlast.name" .) "" .Values.cache.persistent) }}
{{- $claimIsForOne := and $claim (hasPrefix "ReadWriteOnce" .Values.cache.accessMode) }}
{{- if and $claimIsForOne (or .Values.autoscaling.enabled (gt (int .Values.replicas) 1)) }}
{{- fail "Several pods cannot share a ReadWriteOnce cache. Set cache.accessMode=ReadWriteMany, or use no claim." }}
{{- end }}
{{- $state := .Values.state.existingClaim | default (ternary (print (include "outlast.name" .) "-state") "" .Values.state.enabled) }}
{{- if and $state (or .Values.autoscaling.enabled (gt (int .Values.replicas) 1)) }}
{{- fail "Several pods cannot share a state folder. Use one pod, or no state." }}
{{- end }}
{{- if and (kindIs "string" .Values.apiKey.secret) (not (trim .Values.apiKey.secret)) }}
{{- fail "apiKey.secret is empty. Name a Secret, or set it to null to serve anyone." }}
{{- end }}
{{- range .Values.args }}
{{- if and $.Values.models (regexMatch "^--config(=|$)" (toString .)) }}
{{- fail "args has --config, which would replace the file of `models`. List the models in one of the two." }}
{{- end }}
{{- if and $.Values.gpu.enabled (regexMatch "^(-tp|--tensor[-_]parallel[-_]size)(=|$)" (toString .)) (gt (int $.Values.gpu.count) 1) }}
{{- fail (printf "args has %s, which gpu.count sets." .) }}
{{- end }}
{{- if regexMatch "^--(port|ssl[-_]certfile)(=|$)" (toString .) }}
{{- fail (printf "args has %s, and the probes speak plain HTTP to port 8000. Set service.port, or end TLS at an ingress." .) }}
{{- end }}
{{- end }}
{{- $gpus := ternary (int (.Values.gpu.count | default 1)) 0 .Values.gpu.enabled }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource $gpus)) }}
{{- end }}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- if .Values.models }}
{{- $_ := set $annotations "checksum/models" (toJson .Values.models | sha256sum) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "outlast.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: 7200
  strategy:
    {{- if or $claimIsForOne $state }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
    {{- end }}
  selector:
    matchLabels: {{- include "outlast.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "outlast.labels" . | nindent 8 }}
      annotations: {{- toYaml $annotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownTimeout 15 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      imagePullSecrets: {{- toYaml .Values.image.pullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      {{- if and .Values.gpu.enabled .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ .Values.gpu.runtimeClassName | quote }}
      {{- end }}
      containers:
        - name: outlast
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (ternary "cuda" "cpu" .Values.gpu.enabled) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if .Values.models }}
            - --config=/etc/outlast/models.yaml
            {{- else }}
            - {{ required "Set model to a Hugging Face name or a folder." .Values.model | quote }}
            {{- end }}
            - --shutdown-timeout={{ int .Values.shutdownTimeout }}
            - --device={{ ternary "cuda" "cpu" .Values.gpu.enabled }}
            {{- if gt $gpus 1 }}
            - --tensor-parallel-size={{ $gpus }}
            {{- end }}
            {{- if $state }}
            - --state-dir=/state
            {{- end }}
            {{- range .Values.args }}
            - {{ toString . | quote }}
            {{- end }}
          {{- $env := list }}
          {{- range $name, $source := dict "VLLM_API_KEY" .Values.apiKey "HF_TOKEN" .Values.huggingFaceToken }}
          {{- if $source.secret }}
          {{- $env = append $env (dict "name" $name "valueFrom" (dict "secretKeyRef" (dict "name" $source.secret "key" $source.key))) }}
          {{- end }}
          {{- end }}
          env: {{- concat $env .Values.env | default list | toYaml | nindent 12 }}
          ports:
            - { name: http, containerPort: 8000 }
          # The port opens once the model has loaded, however long that takes. A start that cannot succeed exits.
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 100000000
          # Stays up while a worker is replaced, and goes down if none can start.
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          # Asks only whether the server's process answers. The engine restarts its workers itself.
          livenessProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          # Proxies learn that a pod is ending a moment after it does.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            {{- if gt $gpus 1 }}
            - { name: shm, mountPath: /dev/shm }
            {{- end }}
            {{- if $state }}
            - { name: state, mountPath: /state }
            {{- end }}
            {{- if .Values.models }}
            - { name: models, mountPath: /etc/outlast, readOnly: true }
            {{- end }}
      volumes:
        - name: cache
          {{- if $claim }}
          persistentVolumeClaim: { claimName: {{ $claim | quote }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
        - { name: tmp, emptyDir: {} }
        {{- if gt $gpus 1 }}
        # NCCL needs more shared memory than a container's 64 MB.
        - { name: shm, emptyDir: { medium: Memory } }
        {{- end }}
        {{- if $state }}
        - { name: state, persistentVolumeClaim: { claimName: {{ $state | quote }} } }
        {{- end }}
        {{- if .Values.models }}
        - { name: models, configMap: { name: {{ include "outlast.name" . }} } }
        {{- end }}
