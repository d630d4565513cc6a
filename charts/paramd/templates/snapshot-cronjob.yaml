{{- if .Values.snapshotCronJob.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "paramd.name" . }}-snapshot
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
spec:
  schedule: {{ quote .Values.snapshotCronJob.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      # Or one pod that cannot start would keep all later ones from running.
      activeDeadlineSeconds: 3600
      template:
        metadata:
          labels:
            {{- include "paramd.releaseLabels" . | nindent 12 }}
            app.kubernetes.io/component: snapshot
        spec:
          {{- include "paramd.podSpec" . | nindent 10 }}
          # Only the container that failed runs again, so no other job is saved twice.
          restartPolicy: OnFailure
          containers:
            {{- range $index, $job := .Values.snapshotCronJob.jobs }}
            - name: job-{{ $index }}
              {{- include "paramd.paramctl" $ | nindent 14 }}
              args:
                - snapshot
                - create
                - --keep={{ int $.Values.snapshotCronJob.keep }}
                - "--"
                - {{ include "paramd.literal" $job }}
                - scheduled
            {{- end }}
          {{- include "paramd.paramctlVolumes" (list . "token") | nindent 10 }}
{{- end }}
