{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "paramd.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- $own := include "paramd.labels" . | fromYaml }}
    {{- merge $own (.Values.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  # Only the headless Service has these labels, so each pod is scraped once.
  selector:
    matchLabels:
      {{- include "paramd.shardLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
{{- end }}
