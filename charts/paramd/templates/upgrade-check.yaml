{{- $name := include "paramd.name" . }}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $hash := dig "metadata" "annotations" "paramd.io/command-hash" "" $installed }}
{{- if and $installed (ne $hash (include "paramd.commandHash" .)) }}
# Ends an upgrade before any shard stops, unless the new image runs and takes the new flags.
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-upgrade-check
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
    app.kubernetes.io/component: upgrade-check
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "paramd.podSpec" . | nindent 2 }}
  # These may decide whether the image can be pulled, and on which kind of machine it runs.
  {{- with .Values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with dig "nodeAffinity" nil (.Values.affinity | default dict) }}
  affinity: {nodeAffinity: {{ toJson . }}}
  {{- end }}
  restartPolicy: Never
  # Helm does not wait until the last upgrade's pod is gone, so its deletion must be immediate.
  terminationGracePeriodSeconds: 0
  containers:
    - name: check
      {{- include "paramd.container" . | nindent 6 }}
      command: [paramd]
      args:
        - --check-flags
        - --data-dir=/var/lib/paramd/data
        {{- range .Values.extraArgs }}
        - {{ include "paramd.literal" . }}
        {{- end }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 256Mi}
{{- end }}
