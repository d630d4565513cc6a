# Elastic trainers for a release of charts/paramd that is named "paramd", in its namespace.
# Change `parallelism` while they run, or evict their pods: the result stays the same.
apiVersion: batch/v1
kind: Job
metadata:
  name: paramd-trainer
spec:
  # Without `completions`, the Job is done once the trainers have seen the last step and left.
  parallelism: 2
  backoffLimit: 6
  # An eviction or a preemption is no failure of the trainer's.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels:
        paramd.io/client: "true" # Admits it through the chart's NetworkPolicy.
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1 # A trainer has nothing to save.
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: paramd-trainer:0.1.0
          command: [python, examples/elastic.py, --join, sine, --steps, "10000"]
          env:
            - {name: PARAMD_ADDRESS, value: "paramd:7070"}
            - {name: PARAMD_CREDENTIALS, value: /etc/paramd}
            # A replaced pod saves every job, is scheduled and starts before it answers again.
            - {name: PARAMD_RECONNECT_TIMEOUT, value: "1800"}
            # Trainers on the node of a shard's pod share that pod's relays.
            - {name: PARAMD_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/paramd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: paramd-client, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
