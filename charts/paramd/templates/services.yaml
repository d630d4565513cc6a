{{- $name := include "paramd.name" . }}
# Where clients start: shard 0, which tells them the other shards' addresses.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "paramd.shardLabels" . | nindent 4 }}
    apps.kubernetes.io/pod-index: "0"
  # A cluster that has not started must still say what it waits for, and take a resize.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
# Gives each shard its DNS name.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-shards
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
    app.kubernetes.io/component: shard
spec:
  clusterIP: None
  selector:
    {{- include "paramd.shardLabels" . | nindent 4 }}
  # Shards become ready by finding each other.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
    - {name: metrics, port: 9090, targetPort: metrics}
