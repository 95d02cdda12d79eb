# For `promtool test rules`. Each alert fires for the job "sick", and never for the job "well".
rule_files:
  - ../../deploy/prometheus/alerts.yaml

tests:
  - interval: 1m
    input_series:
      - {series: 'ringfold_stalled_seconds{job_name="sick"}', values: 0 0 60 120 180 0x30}
      - {series: 'ringfold_stalled_seconds{job_name="well"}', values: 0 30 0 100 0 0x30}
      - {series: 'ringfold_evictions_total{job_name="sick"}', values: 0 0 0 1x30}
      - {series: 'ringfold_evictions_total{job_name="well"}', values: 2x33}
      - series: ringfold_run_end_timestamp_seconds{job_name="sick", outcome="failed"}
        values: _ _ _ 170x30
      - series: ringfold_run_end_timestamp_seconds{job_name="well", outcome="finished"}
        values: _ _ _ 170x30
      - series: ringfold_straggler_ratio{job_name="sick", worker="w1", address="a:1"}
        values: 0.5x30
      - series: ringfold_straggler_ratio{job_name="well", worker="w1", address="a:1"}
        values: 0.5x5 0.15x25
      - {series: 'ringfold_checkpoints_failing{job_name="sick"}', values: 0 1x5 0x30}
      - {series: 'ringfold_checkpoints_failing{job_name="well"}', values: 0 1 0 1 0x30}
      - {series: 'ringfold_file_broken{file="access file"}', values: 0 1x30}
      - {series: 'ringfold_file_broken{file="token file"}', values: 0 1 0x30}
      - {series: 'ringfold_leader{instance="a"}', values: 1 0 0 0x30}
      - {series: 'ringfold_leader{instance="b"}', values: 0 0 1 1x30}
      - {series: 'ringfold_store_unavailable{instance="a"}', values: 0x33}
      - {series: 'ringfold_store_unavailable{instance="b"}', values: 0x10 1x22}
    promql_expr_test:
      - expr: count by (alertname, job_name, file) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: []
      - expr: count by (alertname, job_name, file) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="RingfoldStalled", job_name="sick"}', value: 1}
          - {labels: '{alertname="RingfoldWorkerEvicted", job_name="sick"}', value: 1}
          - {labels: '{alertname="RingfoldRunFailed", job_name="sick"}', value: 1}
          - {labels: '{alertname="RingfoldCheckpointsFailing", job_name="sick"}', value: 1}
          - {labels: '{alertname="RingfoldFileBroken", file="access file"}', value: 1}
      - expr: count by (alertname, job_name, file) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RingfoldStraggler", job_name="sick"}', value: 1}
          - {labels: '{alertname="RingfoldNoLeader"}', value: 1}
          - {labels: '{alertname="RingfoldFileBroken", file="access file"}', value: 1}
    alert_rule_test:
      - alertname: RingfoldStraggler
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: sick, worker: w1, address: "a:1"}
            exp_annotations:
              summary: The workers of sick spend 50% of their time waiting for w1 at a:1.
