# Trains with paramd-run on two nodes. Each pod has its own shards, so this needs neither the chart
# nor a volume. A pod that is evicted or lost is replaced, and the run loses no committed step.
# If all pods are lost together, it begins again, unless its snapshots are in S3; see below.
apiVersion: v1
kind: Service
metadata:
  name: paramd-run
spec:
  clusterIP: None # Gives the first pod the name paramd-run-0.paramd-run, whatever its address.
  publishNotReadyAddresses: true
  selector: {app: paramd-run}
  ports: [{name: rendezvous, port: 29500}]
---
# Whoever reaches the rendezvous can get the run's token, so only its own pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paramd-run
spec:
  podSelector:
    matchLabels: {app: paramd-run}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: paramd-run}
---
# Only one pod's state can be brought back at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: paramd-run
spec:
  minAvailable: 1 # One fewer than `completions`.
  selector:
    matchLabels: {app: paramd-run}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: paramd-run
spec:
  completionMode: Indexed
  completions: 2 # These two and --nnodes must be equal.
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      # paramd-run restarts the workers itself. Once it gives up, new pods would begin at step 0.
      - action: FailJob
        onExitCodes: {operator: NotIn, values: [137, 143]}
  template:
    metadata:
      labels: {app: paramd-run}
    spec:
      subdomain: paramd-run
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # An evicted pod first has every job saved.
      automountServiceAccountToken: false
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: paramd-run}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: paramd-trainer:0.1.0
          command:
            - paramd-run
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=paramd-run-0.paramd-run
            - --job-name=paramd-run
            # The snapshots end with the first pod. To keep them, and so to continue the run in a
            # later Job, add --shard-args=--snapshot-dir=s3://BUCKET/PREFIX.
            - --data-dir=/data/paramd
          args: [examples/elastic.py, --join, sine, --steps, "10000"]
          env:
            - name: JOB_COMPLETION_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-completion-index']"}
            # Pods on one machine are lost together, so they must not be each other's standbys.
            - name: PARAMD_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
