# docs/operations.md explains sizing, connecting, faults, upgrading and resizing.

# How many pods. Changing it restarts nothing, and moves no job until `paramctl resize`.
shards: 2

image:
  # Build deploy/Dockerfile and push it where your nodes can pull it.
  repository: paramd
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Of each shard. Jobs may reserve 90% of the memory limit, which is also the request by default.
# To survive the loss of a node, a job needs its memory twice: the second half is for standbys.
resources:
  requests:
    cpu: 1
  limits:
    memory: 4Gi

# The container that holds a shard's memory while the daemon's container restarts.
keeper:
  # How long it waits for the daemon. The kubelet may back off for 300 seconds.
  keepMemorySeconds: 600
  # The memory that it holds is not charged to it. Keep a memory limit, or the pod has none.
  resources:
    requests:
      cpu: 10m
    limits:
      memory: 64Mi

# Gives each shard one GPU, and keeps the jobs there. It needs the CUDA image.
gpu:
  enabled: false
  resource: nvidia.com/gpu

# More daemon flags, such as --keep-snapshots=3. They are passed as written.
extraArgs: []
# More variables for the daemon, by name, such as NCCL_DEBUG: INFO.
extraEnv: {}
# Or text.
logFormat: json

# A stopping pod ends as soon as every changed job is saved, and keeps trying if that fails.
# Kubernetes kills it after this long. A snapshot that takes over half as long is warned of.
terminationGracePeriodSeconds: 86400

# Where all shards keep their snapshots: one volume, which `helm uninstall` keeps, or S3.
snapshots:
  # s3://BUCKET/PREFIX, in place of the volume. Put AWS_REGION or AWS_ENDPOINT_URL in extraEnv.
  s3Url: ""
  # A Secret whose keys become variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  # Without one, the credentials are those of `serviceAccountName`, or of the node.
  s3Secret: ""
  size: 100Gi
  # Empty means the cluster's default.
  storageClass: ""
  # ReadWriteOnce keeps all shards on one node, and so without standbys, unless you set `affinity`.
  accessMode: ReadWriteMany
  # A claim of your own, instead of the three values above.
  existingClaim: ""

security:
  # False means no encryption, and that whoever reaches the port can read and delete every job.
  enabled: true
  # Clients need a certificate as well as a token.
  mutualTls: false
  # What is not named here is generated once, and found again on upgrades. `helm template`, and so
  # Argo CD, cannot find anything: name both there.
  # A Secret with tls.crt, tls.key and ca.crt, such as cert-manager's.
  tlsSecret: ""
  # A Secret with token and read-only-token, each with one token on a line. With it, the Secrets
  # for clients are yours to make too.
  tokenSecret: ""

# Lets a trainer on a shard's node map the weights, if it mounts this directory at the same path.
# The directory must exist and be writable by the daemon's user. The baseline and restricted Pod
# Security levels forbid it.
sharedMemory:
  enabled: false
  hostPath: /run/paramd

# Named snapshots on a schedule. They are called scheduled-<time>.
snapshotCronJob:
  enabled: false
  schedule: "0 0 * * *"
  # How many of them each job keeps. No other snapshot is deleted.
  keep: 3
  # The names of the jobs to save.
  jobs: []

# Admits only the shards and pods with the label paramd.io/client: "true" to the gRPC port.
networkPolicy:
  enabled: false
  # Label selectors: of the namespaces that clients may be in, and of those that may read the
  # metrics. Empty means all.
  clientNamespaces: {}
  metricsNamespaces: {}

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  # Those that your Prometheus selects monitors by.
  labels: {}

podDisruptionBudget:
  enabled: true
  # An eviction loses nothing, but pauses all training. 0 refuses every eviction.
  maxUnavailable: 1

# Of all the chart's pods. Set the ids to null where the platform assigns them.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
nodeSelector: {}
tolerations: []

# Of the shards' pods, as in a pod's spec.
podLabels: {}
podAnnotations:
  # These keep autoscalers from evicting a shard to free its node. Set one to null to allow that.
  cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
  karpenter.sh/do-not-disrupt: "true"
# The shards prefer separate nodes in any case.
affinity: {}
serviceAccountName: ""
priorityClassName: ""
runtimeClassName: ""

clusterDomain: cluster.local
