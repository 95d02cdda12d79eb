# Add this file to `rule_files`, and scrape the coordinator's /metrics at least once a minute.
groups:
  - name: ringfold
    rules:
      # The default timeout is ten minutes, so this leaves time to look before a worker is evicted.
      - alert: RingfoldStalled
        expr: ringfold_stalled_seconds > 120
        labels:
          severity: critical
        annotations:
          summary: >-
            A call of {{ $labels.job_name }} has moved no byte for {{ $value | humanizeDuration }}.
            `ringfold status` names the worker that it waits for.

      - alert: RingfoldWorkerEvicted
        expr: increase(ringfold_evictions_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job_name }} has evicted a worker. `ringfold history` says why."

      # A job of fixed size ends at its first eviction, usually before a scrape could count that.
      - alert: RingfoldRunFailed
        expr: time() - ringfold_run_end_timestamp_seconds{outcome=~"failed|lost"} < 600
        labels:
          severity: critical
        annotations:
          summary: >-
            A run of {{ $labels.job_name }} has ended as {{ $labels.outcome }}.
            `ringfold history` says why.

      - alert: RingfoldStraggler
        expr: ringfold_straggler_ratio > 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            The workers of {{ $labels.job_name }} spend {{ $value | humanizePercentage }} of their
            time waiting for {{ $labels.worker }} at {{ $labels.address }}.

      # The job ends itself after two periods of this, and loses the steps since its checkpoint.
      - alert: RingfoldCheckpointsFailing
        expr: ringfold_checkpoints_failing == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job_name }} cannot write its checkpoints. Its workers' logs say why."

      - alert: RingfoldFileBroken
        expr: ringfold_file_broken == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: >-
            The coordinator cannot use its {{ $labels.file }}, and keeps the last good one.
            Its log says why.

      # With standbys, scrape each coordinator. A failover takes a few seconds.
      - alert: RingfoldNoLeader
        expr: max by (job) (ringfold_leader * (1 - ringfold_store_unavailable)) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: No coordinator can write the store, so no fault is settled. Their logs say why.
