{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "paramd.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ int .Values.podDisruptionBudget.maxUnavailable }}
  # A pod whose daemon has restarted is unready, but its keeper may hold the only copy of recent steps.
  unhealthyPodEvictionPolicy: IfHealthyBudget
  selector:
    matchLabels:
      {{- include "paramd.shardLabels" . | nindent 6 }}
{{- end }}
