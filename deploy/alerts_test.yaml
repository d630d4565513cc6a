# promtool test rules alerts_test.yaml
#
# Beside the cluster or job at fault stand healthy ones that differ in one label, and must neither
# fire nor hide the fault.
rule_files: [alerts.yaml]
tests:
  - name: shard 0 vanishes, and another only restarts
    interval: 1m
    input_series:
      - {series: 'paramd_build_info{namespace="a",service="x"}', values: 1x9 stale}
      - {series: 'paramd_shards{namespace="a",service="x"}', values: 1x9 stale}
      - {series: 'paramd_build_info{namespace="b",service="x"}', values: 1x90}
      - {series: 'paramd_shards{namespace="b",service="x",instance="old"}', values: 2x9 stale}
      - {series: 'paramd_shards{namespace="b",service="x",instance="new"}', values: _x13 2x80}
      - {series: 'paramd_build_info{namespace="a",service="y"}', values: 1x90}
      - {series: 'paramd_shards{namespace="a",service="y"}', values: 2x90}
      - {series: 'paramd_build_info{shard="1"}', values: 1x90}
      - {series: paramd_shards, values: 2x9 stale}
    alert_rule_test:
      - {alertname: ParamdCoordinatorDown, eval_time: 14m, exp_alerts: []}
      - alertname: ParamdCoordinatorDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, service: x}
            exp_annotations: &down {summary: "Shard 0 does not answer, so no job can step."}
          - {exp_labels: {severity: critical}, exp_annotations: *down}
      # A cluster with no daemon left is taken for uninstalled after an hour.
      - alertname: ParamdCoordinatorDown
        eval_time: 80m
        exp_alerts: [{exp_labels: {severity: critical}, exp_annotations: *down}]

  - name: a shard stays away, and a restore takes long
    interval: 1m
    input_series:
      - {series: 'paramd_shards{service="x"}', values: 3x60}
      - {series: 'paramd_shards_up{service="x"}', values: 3 1x59}
      - {series: 'paramd_ready{service="x"}', values: 1 0x59}
      - {series: 'paramd_job_usable{service="x",job_name="run"}', values: 1 0x59}
      - {series: 'paramd_shards{service="y"}', values: 2x60}
      - {series: 'paramd_shards_up{service="y"}', values: 2 1x3 2x55}
      - {series: 'paramd_ready{service="y"}', values: 1 0x39 1x19}
    alert_rule_test:
      - {alertname: ParamdShardDown, eval_time: 5m, exp_alerts: []}
      - alertname: ParamdShardDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, service: x}
            exp_annotations: {summary: "Every job waits for missing shards: 2."}
      - {alertname: ParamdJobUnusable, eval_time: 30m, exp_alerts: []}
      - {alertname: ParamdRestoreSlow, eval_time: 34m, exp_alerts: []}
      - alertname: ParamdRestoreSlow
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, service: y}
            exp_annotations: {summary: "All shards are up, but the jobs are not back in memory."}
      - {alertname: ParamdRestoreSlow, eval_time: 42m, exp_alerts: []}

  - name: shards share a node, or are spread, or are alone, or have lost the other node
    interval: 1m
    input_series:
      - {series: 'paramd_shards{service="x"}', values: 3x20}
      - {series: 'paramd_shards_up{service="x"}', values: 3x20}
      - {series: 'paramd_nodes{service="x"}', values: 1x20}
      - {series: 'paramd_shards{service="spread"}', values: 3x20}
      - {series: 'paramd_shards_up{service="spread"}', values: 3x20}
      - {series: 'paramd_nodes{service="spread"}', values: 2x20}
      - {series: 'paramd_shards{service="alone"}', values: 1x20}
      - {series: 'paramd_shards_up{service="alone"}', values: 1x20}
      - {series: 'paramd_nodes{service="alone"}', values: 1x20}
      - {series: 'paramd_shards{service="down"}', values: 2x20}
      - {series: 'paramd_shards_up{service="down"}', values: 1x20}
      - {series: 'paramd_nodes{service="down"}', values: 1x20}
    alert_rule_test:
      - {alertname: ParamdShardsOnOneNode, eval_time: 14m, exp_alerts: []}
      - alertname: ParamdShardsOnOneNode
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: info, service: x}
            exp_annotations:
              summary: All 3 shards are on one node, so no job would survive its loss.

  - name: one shard's host memory fills, and another cluster's GPU
    interval: 1m
    input_series:
      - {series: 'paramd_memory_reserved_bytes{instance="0",tier="host"}', values: 10x20}
      - {series: 'paramd_memory_limit_bytes{instance="0",tier="host"}', values: 100x20}
      - {series: 'paramd_memory_reserved_bytes{instance="1",tier="host"}', values: 95x20}
      - {series: 'paramd_memory_limit_bytes{instance="1",tier="host"}', values: 100x20}
      - {series: 'paramd_memory_reserved_bytes{service="y",tier="host"}', values: 90x20}
      - {series: 'paramd_memory_limit_bytes{service="y",tier="host"}', values: 100x20}
      - {series: 'paramd_memory_reserved_bytes{service="y",tier="gpu"}', values: 100x20}
      - {series: 'paramd_memory_limit_bytes{service="y",tier="gpu"}', values: 100x20}
    alert_rule_test:
      - {alertname: ParamdMemoryNearlyFull, eval_time: 14m, exp_alerts: []}
      - alertname: ParamdMemoryNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: Jobs have reserved 95% of a shard's memory.}

  - name: refusals go on, or come once
    interval: 1m
    input_series:
      - {series: 'paramd_refused_calls_total{service="x"}', values: 0+1x30}
      - {series: 'paramd_refused_calls_total{service="y"}', values: 0 50x29}
    alert_rule_test:
      - {alertname: ParamdCallsRefused, eval_time: 15m, exp_alerts: []}
      - alertname: ParamdCallsRefused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, service: x}
            exp_annotations:
              summary: Calls keep coming with a missing, wrong or read-only token.

  - name: one shard's certificate has 13 days left, until it is renewed
    interval: 1m
    input_series:
      - series: 'paramd_certificate_expiry_timestamp_seconds{service="x",instance="0"}'
        values: 1123200x20 9000000x9
      - series: 'paramd_certificate_expiry_timestamp_seconds{service="x",instance="1"}'
        values: 9000000x30
      - {series: 'paramd_certificate_expiry_timestamp_seconds{service="y"}', values: 1296000x30}
    alert_rule_test:
      - alertname: ParamdCertificateExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, service: x}
            exp_annotations: {summary: A shard's certificate has less than 14 days left.}
      - {alertname: ParamdCertificateExpiring, eval_time: 22m, exp_alerts: []}

  - name: a job is damaged in a ready cluster
    interval: 1m
    input_series:
      - {series: 'paramd_shards{namespace="a"}', values: 1x10}
      - {series: 'paramd_ready{namespace="a"}', values: 1x10}
      - {series: 'paramd_job_usable{namespace="a",job_name="run"}', values: 1 0x9}
      - {series: 'paramd_job_usable{namespace="a",job_name="other"}', values: 1x10}
      - {series: 'paramd_shards{namespace="b"}', values: 1x10}
      - {series: 'paramd_ready{namespace="b"}', values: 0x10}
      - {series: 'paramd_job_usable{namespace="b",job_name="run"}', values: 0x10}
    alert_rule_test:
      - {alertname: ParamdJobUnusable, eval_time: 5m, exp_alerts: []}
      - alertname: ParamdJobUnusable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, job_name: run}
            exp_annotations: {summary: Job run is offline or damaged.}

  - name: a job has no keeper, and another has no room for standbys but is saved now and then
    interval: 1m
    input_series:
      - {series: 'paramd_nodes{service="x"}', values: 2x40}
      - {series: 'paramd_nodes{service="y"}', values: 1x40}
      - {series: 'paramd_job_usable{service="x",job_name="bare"}', values: 1x40}
      - series: 'paramd_job_survives{service="x",job_name="bare",fault="daemon"}'
        values: 0x40
      - series: 'paramd_job_survives{service="x",job_name="bare",fault="node"}'
        values: 0x40
      - series: 'paramd_job_survival_limit_info{service="x",job_name="bare",reason="no keeper"}'
        values: 1x40
      - {series: 'paramd_job_usable{service="x",job_name="big"}', values: 1x40}
      - series: 'paramd_job_survives{service="x",job_name="big",fault="daemon"}'
        values: 1x40
      - series: 'paramd_job_survives{service="x",job_name="big",fault="node"}'
        values: 0x6 1 0x6 1 0x4 1x20
      - series: 'paramd_job_survival_limit_info{service="x",job_name="big",reason="no room"}'
        values: 1x6 stale 1x6 stale 1x3 stale
      - series: 'paramd_job_survival_limit_info{service="x",job_name="big",reason="filling"}'
        values: _x20 1 stale
      - {series: 'paramd_job_usable{service="x",job_name="new"}', values: 1x40}
      - series: 'paramd_job_survives{service="x",job_name="new",fault="daemon"}'
        values: 1x40
      - series: 'paramd_job_survives{service="x",job_name="new",fault="node"}'
        values: 0x3 1x36
      - series: 'paramd_job_survival_limit_info{service="x",job_name="new",reason="filling"}'
        values: 1x3 stale
      - {series: 'paramd_job_usable{service="x",job_name="deleted"}', values: 1x7 stale}
      - series: 'paramd_job_survives{service="x",job_name="deleted",fault="daemon"}'
        values: 0x7 stale
      - series: 'paramd_job_survives{service="x",job_name="deleted",fault="node"}'
        values: 0x7 stale
      - series: 'paramd_job_survival_limit_info{service="x",job_name="deleted",reason="no keeper"}'
        values: 1x7 stale
      - {series: 'paramd_job_usable{service="y",job_name="big"}', values: 1x40}
      - series: 'paramd_job_survives{service="y",job_name="big",fault="daemon"}'
        values: 1x40
      - series: 'paramd_job_survives{service="y",job_name="big",fault="node"}'
        values: 0x40
      - series: 'paramd_job_survival_limit_info{service="y",job_name="big",reason="one node"}'
        values: 1x40
    alert_rule_test:
      - {alertname: ParamdJobWouldNotSurviveDaemon, eval_time: 14m, exp_alerts: []}
      - alertname: ParamdJobWouldNotSurviveDaemon
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, service: x, job_name: bare, reason: no keeper}
            exp_annotations:
              summary: Job bare would lose steps if a daemon were killed, since no keeper.
      - {alertname: ParamdJobWouldNotSurviveNode, eval_time: 14m, exp_alerts: []}
      - alertname: ParamdJobWouldNotSurviveNode
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, service: x, job_name: big, reason: no room}
            exp_annotations:
              summary: Job big would lose steps if a node were lost, since no room.
      - {alertname: ParamdJobWouldNotSurviveNode, eval_time: 27m, exp_alerts: []}

  - name: a step waits, and another has no trainer left to wait
    interval: 1m
    input_series:
      - {series: 'paramd_job_step_wait_seconds{job_name="run"}', values: 0+60x20}
      - {series: 'paramd_job_trainers{job_name="run"}', values: 1x20}
      - {series: 'paramd_job_step_wait_seconds{service="y",job_name="run"}', values: 0+60x20}
      - {series: 'paramd_job_trainers{service="y",job_name="run"}', values: 0x20}
    alert_rule_test:
      - {alertname: ParamdStepStalled, eval_time: 15m, exp_alerts: []}
      - alertname: ParamdStepStalled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: run}
            exp_annotations: {summary: A step of run has waited 16m 0s.}

  - name: a snapshot fails, and another job's counter only restarts
    interval: 1m
    input_series:
      - {series: 'paramd_job_failed_snapshots_total{job_name="run"}', values: 0x4 1x40}
      - {series: 'paramd_job_failed_snapshots_total{job_name="other"}', values: 3x2 0x40}
    alert_rule_test:
      - {alertname: ParamdSnapshotFailed, eval_time: 4m, exp_alerts: []}
      - alertname: ParamdSnapshotFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: run}
            exp_annotations: {summary: A snapshot of run failed in the last 30 minutes.}
      - {alertname: ParamdSnapshotFailed, eval_time: 36m, exp_alerts: []}

  - name: a snapshot is slow by its own cluster's grace period
    interval: 1m
    input_series:
      - {series: 'paramd_grace_period_seconds{service="short"}', values: 600x5}
      - {series: 'paramd_grace_period_seconds{service="long"}', values: 86400x5}
      - series: paramd_job_snapshot_duration_seconds{service="short",job_name="run"}
        values: 300 300 360 200
      - {series: 'paramd_job_snapshot_duration_seconds{service="long",job_name="run"}', values: 900x5}
    alert_rule_test:
      - {alertname: ParamdSnapshotSlow, eval_time: 1m, exp_alerts: []}
      - alertname: ParamdSnapshotSlow
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, service: short, job_name: run}
            exp_annotations:
              summary: A snapshot of run took 6m 0s, which is over half of the grace period.
      - {alertname: ParamdSnapshotSlow, eval_time: 3m, exp_alerts: []}

  - name: an old head matters only under unsaved steps, and by the job's own interval
    interval: 1m
    input_series:
      - {series: 'paramd_job_snapshot_age_seconds{job_name="run"}', values: 1860+60x60}
      - {series: 'paramd_job_snapshot_interval_seconds{job_name="run"}', values: 30x60}
      - {series: 'paramd_job_unsaved_steps{job_name="run"}', values: 700x60}
      - {series: 'paramd_job_snapshot_age_seconds{job_name="never"}', values: 1860+60x60}
      - {series: 'paramd_job_snapshot_interval_seconds{job_name="never"}', values: 0x60}
      - {series: 'paramd_job_unsaved_steps{job_name="never"}', values: 9x60}
      - {series: 'paramd_job_snapshot_age_seconds{job_name="daily"}', values: 80000+60x60}
      - {series: 'paramd_job_snapshot_interval_seconds{job_name="daily"}', values: 86400x60}
      - {series: 'paramd_job_unsaved_steps{job_name="daily"}', values: 9x60}
      - {series: 'paramd_job_snapshot_age_seconds{job_name="idle"}', values: 90000+60x30}
      - {series: 'paramd_job_snapshot_interval_seconds{job_name="idle"}', values: 30x30}
      - {series: 'paramd_job_unsaved_steps{job_name="idle"}', values: 0x30}
      - {series: 'paramd_job_snapshot_age_seconds{job_name="woken"}', values: 90000x15 0+60x14}
      - {series: 'paramd_job_snapshot_interval_seconds{job_name="woken"}', values: 900x30}
      - {series: 'paramd_job_unsaved_steps{job_name="woken"}', values: 5x30}
    alert_rule_test:
      - {alertname: ParamdSnapshotStale, eval_time: 20m, exp_alerts: []}
      - alertname: ParamdSnapshotStale
        eval_time: 21m
        exp_alerts:
          - &stale
            exp_labels: {severity: critical, job_name: run}
            exp_annotations: {summary: The latest snapshot of run is 700 steps behind.}
      - {alertname: ParamdSnapshotStale, eval_time: 49m, exp_alerts: [*stale]}
      - alertname: ParamdSnapshotStale
        eval_time: 50m
        exp_alerts:
          - *stale
          - exp_labels: {severity: critical, job_name: never}
            exp_annotations: {summary: The latest snapshot of never is 9 steps behind.}

  - name: half of the steps are skipped, or a loss scaler's few, or none is taken
    interval: 1m
    input_series:
      - {series: 'paramd_job_steps_total{job_name="run"}', values: 0+100x20}
      - {series: 'paramd_job_skipped_steps_total{job_name="run"}', values: 0+50x20}
      - {series: 'paramd_job_steps_total{job_name="scaled"}', values: 0+100x20}
      - {series: 'paramd_job_skipped_steps_total{job_name="scaled"}', values: 0+1x20}
      - {series: 'paramd_job_steps_total{job_name="idle"}', values: 9x20}
      - {series: 'paramd_job_skipped_steps_total{job_name="idle"}', values: 9x20}
    alert_rule_test:
      - {alertname: ParamdStepsSkipped, eval_time: 10m, exp_alerts: []}
      - alertname: ParamdStepsSkipped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: run}
            exp_annotations: {summary: Job run skips 50% of its steps.}

  - name: attempts are voided all the time, or by one rolling upgrade
    interval: 1m
    input_series:
      - {series: 'paramd_job_void_attempts_total{job_name="run"}', values: 0+1x30}
      - {series: 'paramd_job_void_attempts_total{job_name="upgraded"}', values: 0+1x8 8x21}
    alert_rule_test:
      - {alertname: ParamdAttemptsVoided, eval_time: 15m, exp_alerts: []}
      - alertname: ParamdAttemptsVoided
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: run}
            exp_annotations: {summary: Job run keeps losing steps that it has begun.}

  - name: ranks mostly wait, or mostly compute
    interval: 1m
    input_series:
      - {series: 'paramd_job_phase_seconds_total{job_name="run",phase="waiting"}', values: 0+45x50}
      - {series: 'paramd_job_phase_seconds_total{job_name="even",phase="waiting"}', values: 0+6x50}
      - series: 'paramd_job_phase_seconds_total{job_name="even",phase="computing"}'
        values: 0+54x50
    alert_rule_test:
      - {alertname: ParamdSlowTrainer, eval_time: 30m, exp_alerts: []}
      - alertname: ParamdSlowTrainer
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: info, job_name: run}
            exp_annotations: {summary: Ranks of run wait for the slowest 75% of the time.}
