{{/* The start of every name. It leaves room for suffixes within a CronJob's 52 characters. */}}
{{- define "paramd.name" -}}
{{- $name := .Release.Name }}
{{- if not (contains "paramd" $name) }}
{{- $name = printf "%s-paramd" $name }}
{{- end }}
{{- /* A release's name may be what a Service's may not. The hash keeps such names apart. */}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,41}$" $name) }}
{{- $start := .Release.Name | replace "." "-" | trunc 26 }}
{{- $name = printf "paramd-%s-%s" $start (sha256sum .Release.Name | trunc 8) }}
{{- end }}
{{- $name }}
{{- end }}

{{/* A pod's address is its name, a dot and this. */}}
{{- define "paramd.shardDomain" -}}
{{ include "paramd.name" . }}-shards.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "paramd.clientAddress" -}}
{{ include "paramd.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:7070
{{- end }}

{{- define "paramd.tlsSecret" -}}
{{ .Values.security.tlsSecret | default (printf "%s-tls" (include "paramd.name" .)) }}
{{- end }}

{{- define "paramd.tokenSecret" -}}
{{ .Values.security.tokenSecret | default (printf "%s-tokens" (include "paramd.name" .)) }}
{{- end }}

{{- define "paramd.snapshotClaim" -}}
{{ .Values.snapshots.existingClaim | default (printf "%s-snapshots" (include "paramd.name" .)) }}
{{- end }}

{{- define "paramd.releaseLabels" -}}
app.kubernetes.io/name: paramd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Without versions, so that a new chart alone restarts no pod. */}}
{{- define "paramd.shardLabels" -}}
{{ include "paramd.releaseLabels" . }}
app.kubernetes.io/component: shard
{{- end }}

{{- define "paramd.labels" -}}
{{ include "paramd.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end }}

{{/* A user's text in args or env, where Kubernetes would expand $(NAME) and halve $$. */}}
{{- define "paramd.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* What all pods have in common. */}}
{{- define "paramd.podSpec" -}}
automountServiceAccountToken: false
# A Service's variables would start with PARAMD_, as the daemon's settings do.
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $key := list "nodeSelector" "tolerations" }}
{{- with get $.Values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "paramd.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Changes with what an upgrade checks first: the image, the way to pull it, and the flags. */}}
{{- define "paramd.commandHash" -}}
{{ list (include "paramd.image" .) .Values.image .Values.extraArgs | toJson | sha256sum }}
{{- end }}

{{/* What all containers have in common. */}}
{{- define "paramd.container" -}}
image: {{ include "paramd.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* A container that runs paramctl, without its name and arguments. */}}
{{- define "paramd.paramctl" -}}
{{ include "paramd.container" . }}
command: [paramctl]
resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 256Mi}
env:
  - name: PARAMD_ADDRESS
    value: {{ include "paramd.clientAddress" . | quote }}
{{- if .Values.security.enabled }}
  - name: PARAMD_CREDENTIALS
    value: /etc/paramd
volumeMounts:
  - {name: credentials, mountPath: /etc/paramd, readOnly: true}
{{- end }}
{{- end }}

{{/* Its volumes. Takes the root context, and the key of the token that it presents. */}}
{{- define "paramd.paramctlVolumes" -}}
{{- $root := index . 0 }}
{{- if $root.Values.security.enabled -}}
volumes:
  - name: credentials
    projected:
      defaultMode: 0440
      sources:
        - secret:
            name: {{ include "paramd.tlsSecret" $root | quote }}
            items:
              - {key: ca.crt, path: ca.crt}
              {{- if $root.Values.security.mutualTls }}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}
              {{- end }}
        - secret:
            name: {{ include "paramd.tokenSecret" $root | quote }}
            items:
              - {key: {{ index . 1 }}, path: token}
{{- end }}
{{- end }}
