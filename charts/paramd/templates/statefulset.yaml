{{- $name := include "paramd.name" . }}
{{- $domain := include "paramd.shardDomain" . }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end }}
{{- /* Kubernetes would refuse the change too, but only after Helm has applied the rest. */}}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- if dig "spec" "volumeClaimTemplates" nil $installed }}
{{- $step := printf "kubectl -n %s delete statefulset %s --cascade=foreground" .Release.Namespace $name }}
{{- fail (printf "The pods no longer have claims of their own, which Kubernetes cannot change in place. Stop the trainers, run `%s`, which saves the jobs, and upgrade again." $step) }}
{{- end }}
{{- $s3 := .Values.snapshots.s3Url | default "" }}
{{- if and $installed (ne $s3 (dig "metadata" "annotations" "paramd.io/s3-url" "" $installed)) }}
{{- fail "snapshots.s3Url cannot change in an upgrade, which would leave the jobs behind. Uninstall the release, which saves them, copy the snapshot directory, and install it again." }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "paramd.labels" . | nindent 4 }}
  annotations:
    paramd.io/command-hash: {{ include "paramd.commandHash" . | quote }}
    paramd.io/s3-url: {{ toJson $s3 }}
spec:
  replicas: {{ int .Values.shards }}
  serviceName: {{ $name }}-shards
  # No pod is ready before all are up, so starting them in order would never end.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "paramd.shardLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $own := include "paramd.shardLabels" . | fromYaml }}
        {{- merge $own (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "paramd.podSpec" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      {{- range $key := list "affinity" "serviceAccountName" "priorityClassName" "runtimeClassName" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if and (eq .Values.snapshots.accessMode "ReadWriteOnce") (not $s3) (not .Values.affinity) }}
      # The snapshot volume attaches to one node only.
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "paramd.shardLabels" . | nindent 18 }}
      {{- end }}
      # A standby needs another node than its primary's. Where there is none, the pods still run.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "paramd.shardLabels" . | nindent 14 }}
      containers:
        - name: paramd
          {{- include "paramd.container" . | nindent 10 }}
          command: [paramd]
          {{- with .Values.extraArgs }}
          args:
            {{- range . }}
            - {{ include "paramd.literal" . }}
            {{- end }}
          {{- end }}
          {{- with .Values.snapshots.s3Secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: PARAMD_SHARD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: PARAMD_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: PARAMD_SHARDS
              valueFrom:
                configMapKeyRef: {name: {{ $name }}, key: shards}
            - {name: PARAMD_ADVERTISE, value: "$(POD_NAME).{{ $domain }}:7070"}
            - {name: PARAMD_COORDINATOR, value: "{{ $name }}-0.{{ $domain }}:7070"}
            - {name: PARAMD_LISTEN, value: "[::]:7070"}
            - {name: PARAMD_HEALTH_LISTEN, value: "[::]:7071"}
            - {name: PARAMD_METRICS_LISTEN, value: "[::]:9090"}
            - {name: PARAMD_DATA_DIR, value: /var/lib/paramd/data}
            - name: PARAMD_SNAPSHOT_DIR
              value: {{ include "paramd.literal" ($s3 | default "/var/lib/paramd/snapshots") }}
            - {name: PARAMD_LOG_FORMAT, value: {{ .Values.logFormat }}}
            - {name: PARAMD_GRACE_SECONDS, value: "{{ int .Values.terminationGracePeriodSeconds }}"}
            {{- if .Values.gpu.enabled }}
            - {name: PARAMD_DEVICE, value: "cuda:0"}
            {{- end }}
            {{- if .Values.sharedMemory.enabled }}
            - name: PARAMD_SHM_SOCKET_DIR
              value: {{ include "paramd.literal" .Values.sharedMemory.hostPath }}
            {{- end }}
            # For `kubectl exec POD -- paramctl`, as is PARAMD_CREDENTIALS.
            - {name: PARAMD_ADDRESS, value: "{{ $name }}-0.{{ $domain }}:7070"}
            {{- if .Values.security.enabled }}
            - {name: PARAMD_CREDENTIALS, value: /etc/paramd}
            - {name: PARAMD_TLS_CERT, value: /etc/paramd/tls.crt}
            - {name: PARAMD_TLS_KEY, value: /etc/paramd/tls.key}
            - {name: PARAMD_TLS_CA, value: /etc/paramd/ca.crt}
            - {name: PARAMD_MUTUAL_TLS, value: {{ quote .Values.security.mutualTls }}}
            - {name: PARAMD_TOKEN_FILE, value: /etc/paramd/token}
            - {name: PARAMD_READ_ONLY_TOKEN_FILE, value: /etc/paramd/read-only-token}
            {{- else }}
            - {name: PARAMD_INSECURE, value: "true"}
            {{- end }}
            {{- range $variable, $value := .Values.extraEnv }}
            - name: {{ quote $variable }}
              value: {{ include "paramd.literal" $value }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: health, containerPort: 7071}
            - {name: metrics, containerPort: 9090}
          # The daemon answers before it restores, so no job is too large for this probe.
          startupProbe:
            grpc: {port: 7071}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          # A new pod waits until the whole cluster is up, and has loaded every job that it can. It
          # then stays ready without its peers, since from Kubernetes 1.37 an upgrade deletes all
          # unready pods at once.
          readinessProbe:
            grpc: {port: 7071, service: started}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          # Every job waits for a daemon that has hung, and killing it loses no step.
          livenessProbe:
            grpc: {port: 7071}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            # A daemon that has hung is not going to save.
            terminationGracePeriodSeconds: 30
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/paramd/data}
            {{- if not $s3 }}
            - {name: snapshots, mountPath: /var/lib/paramd/snapshots}
            {{- end }}
            {{- if .Values.security.enabled }}
            - {name: credentials, mountPath: /etc/paramd, readOnly: true}
            {{- end }}
            {{- if .Values.sharedMemory.enabled }}
            - name: sockets
              mountPath: {{ toJson .Values.sharedMemory.hostPath }}
            {{- end }}
        # Holds the daemon's memory while its container restarts. It may start before or after the
        # daemon, and waits for it when the pod stops, so it need not be an init container.
        - name: keeper
          {{- include "paramd.container" . | nindent 10 }}
          command: [paramd]
          args:
            - --keeper
            - --data-dir=/var/lib/paramd/data
            - --keep-memory-seconds={{ int .Values.keeper.keepMemorySeconds }}
          resources:
            {{- toYaml (.Values.keeper.resources | default dict) | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/paramd/data}
      volumes:
        # A claim would tie the pod's replacement to one zone, or to one node.
        - name: data
          emptyDir: {}
        {{- if not $s3 }}
        - name: snapshots
          persistentVolumeClaim:
            claimName: {{ include "paramd.snapshotClaim" . | quote }}
        {{- end }}
        {{- if .Values.security.enabled }}
        # The daemon reloads these, so a rotation restarts nothing.
        - name: credentials
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ include "paramd.tlsSecret" . | quote }}
                  items:
                    - {key: ca.crt, path: ca.crt}
                    - {key: tls.crt, path: tls.crt}
                    - {key: tls.key, path: tls.key}
              - secret:
                  name: {{ include "paramd.tokenSecret" . | quote }}
                  items:
                    - {key: token, path: token}
                    - {key: read-only-token, path: read-only-token}
        {{- end }}
        {{- if .Values.sharedMemory.enabled }}
        - name: sockets
          hostPath:
            path: {{ toJson .Values.sharedMemory.hostPath }}
            # One that the kubelet made would belong to root.
            type: Directory
        {{- end }}
