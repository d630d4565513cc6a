# docs/monitoring.md says what to do about each. A cluster is a pair of `namespace` and `service`;
# rules keep no other label of a target, so that an alert outlasts the replacement of a pod.
groups:
  - name: paramd-cluster
    rules:
      # `up` would not do: a pod that is gone is no target.
      - alert: ParamdCoordinatorDown
        expr: |
          max by (namespace, service) (max_over_time(paramd_build_info[1h]))
          unless max by (namespace, service) (paramd_shards)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Shard 0 does not answer, so no job can step.

      - alert: ParamdShardDown
        expr: max by (namespace, service) (paramd_shards - paramd_shards_up) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Every job waits for missing shards: {{ $value }}."

      - alert: ParamdRestoreSlow
        expr: |
          max by (namespace, service) (paramd_ready == 0 and paramd_shards_up >= paramd_shards)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: All shards are up, but the jobs are not back in memory.

      # One shard alone is on one node by choice.
      - alert: ParamdShardsOnOneNode
        expr: |
          max by (namespace, service) (
            paramd_shards > 1 and paramd_shards_up >= paramd_shards and paramd_nodes == 1
          )
        for: 15m
        labels: {severity: info}
        annotations:
          summary: All {{ $value }} shards are on one node, so no job would survive its loss.

      # A full GPU is no fault: the rest goes to host memory.
      - alert: ParamdMemoryNearlyFull
        expr: |
          max by (namespace, service) (
            paramd_memory_reserved_bytes{tier="host"} / paramd_memory_limit_bytes
          ) > 0.9
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Jobs have reserved {{ $value | humanizePercentage }} of a shard's memory.

      - alert: ParamdCallsRefused
        expr: sum by (namespace, service) (rate(paramd_refused_calls_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls keep coming with a missing, wrong or read-only token.

      - alert: ParamdCertificateExpiring
        expr: |
          min by (namespace, service) (paramd_certificate_expiry_timestamp_seconds) - time()
          < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A shard's certificate has less than 14 days left.

  - name: paramd-jobs
    rules:
      # While a shard is missing every job is offline, and the cluster's alerts say why.
      - alert: ParamdJobUnusable
        expr: |
          max by (namespace, service, job_name) (paramd_job_usable) == 0
          and on (namespace, service) (paramd_ready == 1 and paramd_shards)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job_name }} is offline or damaged.

      # A job survives anything from a snapshot until its next step. So these two rules ask what
      # held for most of the last 10 minutes, and give the most frequent reason.
      - alert: ParamdJobWouldNotSurviveDaemon
        expr: |
          topk by (namespace, service, job_name) (1,
            sum by (namespace, service, job_name, reason) (
              count_over_time(paramd_job_survival_limit_info[10m])
            )
          )
          and on (namespace, service, job_name)
            avg_over_time(paramd_job_survives{fault="daemon"}[10m]) < 0.5
          and on (namespace, service, job_name) paramd_job_usable == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} would lose steps if a daemon were killed,
            since {{ $labels.reason }}.

      - alert: ParamdJobWouldNotSurviveNode
        expr: |
          topk by (namespace, service, job_name) (1,
            sum by (namespace, service, job_name, reason) (
              count_over_time(paramd_job_survival_limit_info[10m])
            )
          )
          and on (namespace, service, job_name)
            avg_over_time(paramd_job_survives{fault="node"}[10m]) < 0.5
          and on (namespace, service, job_name) paramd_job_usable == 1
          and on (namespace, service, job_name)
            avg_over_time(paramd_job_survives{fault="daemon"}[10m]) >= 0.5
          and on (namespace, service) paramd_nodes > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.job_name }} would lose steps if a node were lost,
            since {{ $labels.reason }}.

      - alert: ParamdStepStalled
        expr: |
          max by (namespace, service, job_name) (
            paramd_job_step_wait_seconds > 900 and paramd_job_trainers > 0
          )
        labels: {severity: warning}
        annotations:
          summary: A step of {{ $labels.job_name }} has waited {{ $value | humanizeDuration }}.

      - alert: ParamdSnapshotFailed
        expr: |
          sum by (namespace, service, job_name) (increase(paramd_job_failed_snapshots_total[30m]))
          > 0
        labels: {severity: warning}
        annotations:
          summary: A snapshot of {{ $labels.job_name }} failed in the last 30 minutes.

      - alert: ParamdSnapshotSlow
        expr: |
          max by (namespace, service, job_name) (paramd_job_snapshot_duration_seconds)
          > on (namespace, service) group_left
          min by (namespace, service) (paramd_grace_period_seconds) / 2
        labels: {severity: warning}
        annotations:
          summary: >-
            A snapshot of {{ $labels.job_name }} took {{ $value | humanizeDuration }}, which is
            over half of the grace period.

      # The limit is half an hour and two of the job's intervals, or an hour if it has no interval.
      # `for` gives a job that wakes after a long rest the time for its next periodic snapshot.
      - alert: ParamdSnapshotStale
        expr: |
          max by (namespace, service, job_name) (
            paramd_job_unsaved_steps > 0
            and paramd_job_snapshot_age_seconds > 1800 + 2 * (
              paramd_job_snapshot_interval_seconds > 0 or paramd_job_snapshot_interval_seconds + 900
            )
          )
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: The latest snapshot of {{ $labels.job_name }} is {{ $value }} steps behind.

      - alert: ParamdStepsSkipped
        expr: |
          sum by (namespace, service, job_name) (rate(paramd_job_skipped_steps_total[15m]))
          / sum by (namespace, service, job_name) (rate(paramd_job_steps_total[15m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} skips {{ $value | humanizePercentage }} of its steps.

      - alert: ParamdAttemptsVoided
        expr: |
          sum by (namespace, service, job_name) (increase(paramd_job_void_attempts_total[15m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_name }} keeps losing steps that it has begun.

      - alert: ParamdSlowTrainer
        expr: |
          sum by (namespace, service, job_name) (
            rate(paramd_job_phase_seconds_total{phase="waiting"}[15m])
          ) > 0.5
        for: 30m
        labels: {severity: info}
        annotations:
          summary: >-
            Ranks of {{ $labels.job_name }} wait for the slowest
            {{ $value | humanizePercentage }} of the time.
