{{- if .Values.networkPolicy.enabled }}
# Probes need no rule: a pod's own node always reaches it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "paramd.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "paramd.shardLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 7070, protocol: TCP}
      from:
        # The shards, the CronJob and the test.
        - podSelector:
            matchLabels:
              {{- include "paramd.releaseLabels" . | nindent 14 }}
        - podSelector:
            matchLabels:
              paramd.io/client: "true"
          namespaceSelector: {{ .Values.networkPolicy.clientNamespaces | default dict | toJson }}
    - ports:
        - {port: 9090, protocol: TCP}
      from:
        - namespaceSelector: {{ .Values.networkPolicy.metricsNamespaces | default dict | toJson }}
{{- end }}
