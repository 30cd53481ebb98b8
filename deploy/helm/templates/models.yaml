{{- if .Values.models }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "outlast.metadata" . | nindent 2 }}
data:
  models.yaml: {{ dict "models" .Values.models | toJson | quote }}
{{- end }}
