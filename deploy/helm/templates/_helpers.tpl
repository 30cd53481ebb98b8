{{- define "outlast.name" -}}
{{- ternary .Release.Name (printf "%s-outlast" .Release.Name) (contains "outlast" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "outlast.selector" -}}
app.kubernetes.io/name: outlast
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "outlast.labels" -}}
{{ include "outlast.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "outlast.metadata" -}}
name: {{ include "outlast.name" . }}
labels: {{- include "outlast.labels" . | nindent 2 }}
{{- end -}}
