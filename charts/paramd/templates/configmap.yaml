# The count is kept out of the pod template, so that changing it restarts no pod.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "paramd.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
data:
  shards: {{ int .Values.shards | quote }}
