{{- if not (or .Values.snapshots.existingClaim .Values.snapshots.s3Url) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "paramd.snapshotClaim" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
  annotations:
    # It holds every job while the pods are gone. An install under the same name takes it over.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [{{ .Values.snapshots.accessMode }}]
  {{- with .Values.snapshots.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.snapshots.size }}
{{- end }}
