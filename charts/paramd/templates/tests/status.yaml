# Passes if a client with the read-only token finds the cluster up, and every job usable.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "paramd.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "paramd.podSpec" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: status
      {{- include "paramd.paramctl" . | nindent 6 }}
      # Within the five minutes that `helm test` waits.
      args: [status, --wait, --timeout, "240"]
  {{- include "paramd.paramctlVolumes" (list . "read-only-token") | nindent 2 }}
