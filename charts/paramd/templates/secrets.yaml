{{- /*
All Secrets are made in this one file, since a random value cannot be shared between files. Each is
taken from the cluster if it is there, so deleting one and upgrading renews it.

They are hooks, and so no part of a revision: a rollback would otherwise bring back a token or an
authority that was removed. A hook is deleted before it is made, so only changed ones are rendered.
*/}}
{{- if .Values.security.enabled }}
{{- $security := .Values.security }}
{{- $name := include "paramd.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $days := 3650 }}
{{- /* By name, the data to write. Like all that is looked up, it is in base64. */}}
{{- $secrets := dict }}
{{- /* What a client needs besides its token. */}}
{{- $clientTls := dict }}

{{- /* Helm would delete a Secret of the last revision, as one that the chart no longer makes. */}}
{{- range $named := compact (list $security.tlsSecret $security.tokenSecret) }}
  {{- $found := lookup "v1" "Secret" $namespace $named }}
  {{- $labels := dig "metadata" "labels" dict $found }}
  {{- $isOurs := hasPrefix "paramd-" (get $labels "helm.sh/chart") }}
  {{- $isKept := dig "metadata" "annotations" "helm.sh/resource-policy" "" $found }}
  {{- if and $isOurs (not $isKept) (eq (get $labels "app.kubernetes.io/instance") $.Release.Name) }}
    {{- fail (printf "the Secret %s is this release's own: name a copy instead" $named) }}
  {{- end }}
{{- end }}

{{- $tlsName := include "paramd.tlsSecret" . }}
{{- $tls := (lookup "v1" "Secret" $namespace $tlsName).data | default dict }}
{{- if $security.tlsSecret }}
  {{- $clientTls = pick $tls "ca.crt" }}
{{- else }}
  {{- /* No pod mounts the authority's key. It is kept to sign again. */}}
  {{- $caName := printf "%s-ca" $name }}
  {{- $ca := dict }}
  {{- with (lookup "v1" "Secret" $namespace $caName).data }}
    {{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
  {{- else }}
    {{- $ca = genCA $caName $days }}
  {{- end }}
  {{- $caCert := b64enc $ca.Cert }}
  {{- $_ := set $secrets $caName (dict "tls.crt" $caCert "tls.key" (b64enc $ca.Key)) }}

  {{- /* The wildcard covers any number of shards, and localhost is for a port-forward. */}}
  {{- $service := printf "%s.%s" $name $namespace }}
  {{- $hosts := list
        (printf "*.%s" (include "paramd.shardDomain" .))
        (printf "%s.svc.%s" $service .Values.clusterDomain)
        (printf "%s.svc" $service) $service $name "localhost" }}
  {{- /* Earlier names stay, for the revisions that use them. */}}
  {{- $hosts = concat (get $tls "hosts" | b64dec | splitList "\n") $hosts | compact | uniq }}
  {{- $hostList := join "\n" $hosts | b64enc }}
  {{- if or (ne (get $tls "ca.crt") $caCert) (ne (get $tls "hosts") $hostList) }}
    {{- $new := genSignedCert $name (list "127.0.0.1") $hosts $days $ca }}
    {{- $tls = dict "tls.crt" (b64enc $new.Cert) "tls.key" (b64enc $new.Key) }}
    {{- $tls = merge $tls (dict "ca.crt" $caCert "hosts" $hostList) }}
  {{- end }}
  {{- $_ = set $secrets $tlsName $tls }}

  {{- $clientTls = dict "ca.crt" $caCert }}
  {{- $old := (lookup "v1" "Secret" $namespace (printf "%s-client" $name)).data | default dict }}
  {{- /* A client's certificate stays too, for the same reason. */}}
  {{- if and (eq (get $old "ca.crt") $caCert) (hasKey $old "tls.crt") }}
    {{- $clientTls = pick $old "ca.crt" "tls.crt" "tls.key" }}
  {{- else if $security.mutualTls }}
    {{- /* A space keeps the common name from passing for a host's. */}}
    {{- $new := genSignedCert (printf "%s client" $name) nil nil $days $ca }}
    {{- $_ = merge $clientTls (dict "tls.crt" (b64enc $new.Cert) "tls.key" (b64enc $new.Key)) }}
  {{- end }}
{{- end }}

{{- if not $security.tokenSecret }}
  {{- $tokenName := include "paramd.tokenSecret" . }}
  {{- $old := (lookup "v1" "Secret" $namespace $tokenName).data | default dict }}
  {{- $tokens := dict }}
  {{- range $role, $key := dict "client" "token" "reader" "read-only-token" }}
    {{- $lines := get $old $key | default (randAlphaNum 48 | b64enc) }}
    {{- $_ := set $tokens $key $lines }}
    {{- /* Without the authority, a client would not use TLS. */}}
    {{- if $clientTls }}
      {{- $first := b64dec $lines | regexFind `(?m)^ *[^#\s]\S*` | trim | b64enc }}
      {{- $_ = set $secrets (printf "%s-%s" $name $role) (merge (dict "token" $first) $clientTls) }}
    {{- end }}
  {{- end }}
  {{- $_ := set $secrets $tokenName $tokens }}
{{- end }}

{{- range $secretName, $data := $secrets }}
{{- $found := lookup "v1" "Secret" $namespace $secretName }}
{{- $isKept := dig "metadata" "annotations" "helm.sh/resource-policy" "" $found }}
{{- /* Helm checks the owner of other objects, but would replace anyone's for a hook. */}}
{{- $owner := dig "metadata" "labels" "app.kubernetes.io/instance" "" $found }}
{{- if and $found (ne $owner $.Release.Name) }}
  {{- fail (printf "the Secret %s exists, and is not this release's" $secretName) }}
{{- end }}
{{- if not (and $isKept (eq (toJson $found.data) (toJson $data))) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secretName }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "paramd.labels" $ | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/resource-policy: keep
type: Opaque
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}
