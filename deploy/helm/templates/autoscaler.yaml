{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "outlast.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ include "outlast.name" . }} }
  minReplicas: {{ int .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    {{- if .Values.autoscaling.waitingRequests }}
    - type: Pods
      pods:
        metric: { name: "vllm:num_requests_waiting" }
        target: { type: AverageValue, averageValue: {{ quote .Values.autoscaling.waitingRequests }} }
    {{- else if .Values.gpu.enabled }}
    {{- fail "CPU use says nothing of a GPU's load. Set autoscaling.waitingRequests." }}
    {{- else }}
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: {{ int .Values.autoscaling.cpuPercent }} }
    {{- end }}
{{- end }}
