# promtool test rules deploy/prometheus/tests.yml
# Each alert has a case that fires it, and a boundary case that must not.
rule_files: [recording.yml, alerts.yml]
group_eval_order: [stream-nb-recording, stream-nb-service, stream-nb-quality]
evaluation_interval: 1m

tests:
  - name: a model is down when its workers are absent or not ready, even if another model is up
    interval: 1m
    input_series:
      - series: 'stream_nb_ready{model="absent", instance="a"}'
        values: 1x2 stale
      - series: 'stream_nb_ready{model="unready", instance="b"}'
        values: 1x2 0x20
      - series: 'stream_nb_ready{model="fine", instance="c"}'
        values: 1x20
      - series: 'stream_nb_ready{model="fine", instance="d"}'
        values: 0x20
      - series: 'up{job="stream-nb", instance="c"}'
        values: 1x20
    alert_rule_test:
      - {alertname: StreamNbDown, eval_time: 6m, exp_alerts: []}
      - alertname: StreamNbDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: absent}
            exp_annotations:
              summary: "No worker is ready for the model absent."
              action: &StreamNbDown >-
                Read a worker's /readyz, which gives the reason, or its last log line if it has
                exited. Events stay in Kafka meanwhile.
          - exp_labels: {severity: critical, model: unready}
            exp_annotations:
              summary: "No worker is ready for the model unready."
              action: *StreamNbDown

  - name: the service is down when no worker was ever scraped
    interval: 1m
    input_series:
      - series: 'up{job="stream-nb", instance="a"}'
        values: 0x20
    alert_rule_test:
      - alertname: StreamNbDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No worker is ready."
              action: *StreamNbDown

  - name: a worker that stays down fires, and a restart does not
    interval: 1m
    input_series:
      - series: 'up{job="stream-nb", instance="a"}'
        values: 1 0x20
      - series: 'up{job="stream-nb", instance="b"}'
        values: 1 0 0 1x20
      - series: 'stream_nb_ready{model="m", instance="c"}'
        values: 0x20
    alert_rule_test:
      - {alertname: StreamNbWorkerDown, eval_time: 3m, exp_alerts: []}
      - alertname: StreamNbWorkerDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: stream-nb, instance: a}
            exp_annotations:
              summary: "The worker at a is unreachable or not ready."
              action: &StreamNbWorkerDown >-
                Read its /readyz and its log. If it is running but cannot be scraped, pass --listen
                0.0.0.0:9464.
          - exp_labels: {severity: warning, model: m, instance: c}
            exp_annotations:
              summary: "The worker at c is unreachable or not ready."
              action: *StreamNbWorkerDown

  - name: a stalled worker fires, and an idle or a busy one does not
    interval: 1m
    input_series:
      - series: 'stream_nb_consumer_lag{model="m", instance="stuck"}'
        values: 5x20
      - series: 'stream_nb_last_commit_timestamp_seconds{model="m", instance="stuck"}'
        values: 0x20
      - series: 'stream_nb_consumer_lag{model="m", instance="idle"}'
        values: 0x20
      - series: 'stream_nb_last_commit_timestamp_seconds{model="m", instance="idle"}'
        values: 0x20
      - series: 'stream_nb_consumer_lag{model="m", instance="busy"}'
        values: 5x20
      - series: 'stream_nb_last_commit_timestamp_seconds{model="m", instance="busy"}'
        values: 0+60x20
    alert_rule_test:
      - {alertname: StreamNbStuck, eval_time: 4m, exp_alerts: []}
      - alertname: StreamNbStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, model: m, instance: stuck}
            exp_annotations:
              summary: "The worker at stuck has lag but is not committing."
              action: &StreamNbStuck >-
                Read its log, then restart it, which loses nothing. If that does not help, look for
                a producer that has left a transaction open on the input topic.

  - name: growing lag fires, and a draining backlog or a small lag does not
    interval: 1m
    input_series:
      - series: 'stream_nb_consumer_lag{model="m"}'
        values: 20000+1000x40
      - series: 'stream_nb_consumer_lag{model="draining"}'
        values: 900000-1000x40
      - series: 'stream_nb_consumer_lag{model="small"}'
        values: 0+10x40
    alert_rule_test:
      - {alertname: StreamNbLagGrowing, eval_time: 10m, exp_alerts: []}
      - alertname: StreamNbLagGrowing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: "m is 50k messages behind, and the lag is growing."
              action: &StreamNbLagGrowing >-
                Add workers, up to one for each input partition. If Redis is using a whole core,
                more workers will not help.

  - name: dead letters fire by reason, until they stop
    interval: 1m
    input_series:
      - series: 'stream_nb_dead_letters_total{model="m", reason="not-json"}'
        values: 0x4 1x40
      - series: 'stream_nb_dead_letters_total{model="m", reason="too-deep"}'
        values: 7x40
    alert_rule_test:
      - alertname: StreamNbDeadLetters
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, reason: not-json}
            exp_annotations:
              summary: "m is sending dead letters: not-json."
              action: &StreamNbDeadLetters >-
                List them with `stream-nb dead-letters`, fix the producer or the settings, and
                replay them.
      - {alertname: StreamNbDeadLetters, eval_time: 30m, exp_alerts: []}

  - name: accuracy below one baseline fires, unless there are too few labels
    interval: 1m
    input_series:
      - series: 'stream_nb_scores_total{model="m", result="right"}'
        values: 0+60x40
      - series: 'stream_nb_scores_total{model="m", result="wrong"}'
        values: 0+40x40
      - series: 'stream_nb_baseline_correct_total{model="m", baseline="majority"}'
        values: 0+70x40
      - series: 'stream_nb_baseline_correct_total{model="m", baseline="last-label"}'
        values: 0+61x40
      - series: 'stream_nb_scores_total{model="few", result="right"}'
        values: 0+1x40
      - series: 'stream_nb_scores_total{model="few", result="wrong"}'
        values: 0+4x40
      - series: 'stream_nb_baseline_correct_total{model="few", baseline="majority"}'
        values: 0+4x40
      - series: 'stream_nb_baseline_correct_total{model="few", baseline="last-label"}'
        values: 0+4x40
    alert_rule_test:
      - {alertname: StreamNbBelowBaseline, eval_time: 10m, exp_alerts: []}
      - alertname: StreamNbBelowBaseline
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, baseline: majority}
            exp_annotations:
              summary: "m is less accurate than the majority baseline."
              action: &StreamNbBelowBaseline >-
                Check with `stream-nb doctor` that the features still arrive. If wrong labels were
                sent, revert them with `stream-nb undo`.

  - name: a drift fires, and a restart does not
    interval: 1m
    input_series:
      - series: 'stream_nb_drifts_total{model="m"}'
        values: 0x4 1x60
      - series: 'stream_nb_drifts_total{model="restarted"}'
        values: 3x4 0x60
    alert_rule_test:
      - alertname: StreamNbDrift
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: "The error rate of m has increased."
              action: &StreamNbDrift >-
                Check the confusion matrix in `stream-nb dashboard`. If the events changed, keep
                sending labels and the model adapts. If the labels are wrong, use `stream-nb undo`.
      - {alertname: StreamNbDrift, eval_time: 50m, exp_alerts: []}

  - name: missing labels fire, unless the model is idle or its labels precede their events
    interval: 1m
    input_series:
      - series: 'stream_nb_messages_total{model="m", outcome="predicted"}'
        values: 0+9x500
      - series: 'stream_nb_messages_total{model="m", outcome="learned"}'
        values: 0+1x10 10x490
      - series: 'stream_nb_messages_total{model="idle", outcome="predicted"}'
        values: 5x500
      - series: 'stream_nb_messages_total{model="idle", outcome="learned"}'
        values: 5x500
      - series: 'stream_nb_messages_total{model="early", outcome="predicted"}'
        values: 0+9x500
      - series: 'stream_nb_messages_total{model="early", outcome="learned"}'
        values: 0x500
      - series: 'stream_nb_scores_total{model="early", result="right"}'
        values: 0+1x500
    alert_rule_test:
      - {alertname: StreamNbNoLabels, eval_time: 6h, exp_alerts: []}
      - alertname: StreamNbNoLabels
        eval_time: 8h
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: "m is predicting, but has received no label for hours."
              action: &StreamNbNoLabels >-
                Check the label producer, and with `stream-nb doctor` that label ids match event
                ids. Until then the model neither learns nor measures its accuracy.

  - name: many labels that wait for over an hour fire, and few or recent ones do not
    interval: 1m
    input_series:
      - series: 'stream_nb_waiting_labels{model="stuck"}'
        values: 100x30
      - series: 'stream_nb_waiting_label_age_seconds{model="stuck"}'
        values: 3601+60x30
      - series: 'stream_nb_waiting_labels{model="few"}'
        values: 99x30
      - series: 'stream_nb_waiting_label_age_seconds{model="few"}'
        values: 3601+60x30
      - series: 'stream_nb_waiting_labels{model="recent"}'
        values: 5000x30
      - series: 'stream_nb_waiting_label_age_seconds{model="recent"}'
        values: 3600x30
    alert_rule_test:
      - {alertname: StreamNbLabelsWaiting, eval_time: 10m, exp_alerts: []}
      - alertname: StreamNbLabelsWaiting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: stuck}
            exp_annotations:
              summary: "stuck has 100 labels that wait for their event."
              action: >-
                Check with `stream-nb doctor` that label ids match event ids, and that Kafka retains
                events for longer than labels take. The worker's log reports each lookup in Kafka.

  - name: eviction within an hour fires, as does eviction before most labels arrive
    interval: 1m
    input_series:
      - series: 'stream_nb_remembered_seconds{model="short"}'
        values: 600x30
      - series: 'stream_nb_remembered_seconds{model="missed"}'
        values: 7200x30
      - series: 'stream_nb_forgotten_total{model="missed", kind="id"}'
        values: 0+9x30
      - series: 'stream_nb_messages_total{model="missed", outcome="waiting"}'
        values: 0+9x30
      - series: 'stream_nb_messages_total{model="missed", outcome="learned"}'
        values: 0+1x30
      - series: 'stream_nb_remembered_seconds{model="fine"}'
        values: 7200x30
      - series: 'stream_nb_forgotten_total{model="fine", kind="id"}'
        values: 0+9x30
      - series: 'stream_nb_messages_total{model="fine", outcome="waiting"}'
        values: 0+1x30
      - series: 'stream_nb_messages_total{model="fine", outcome="learned"}'
        values: 0+9x30
      - series: 'stream_nb_remembered_seconds{model="early"}'
        values: 7200x30
      - series: 'stream_nb_forgotten_total{model="early", kind="id"}'
        values: 0+0x30
      - series: 'stream_nb_messages_total{model="early", outcome="waiting"}'
        values: 0+9x30
      - series: 'stream_nb_messages_total{model="early", outcome="learned"}'
        values: 0+1x30
    alert_rule_test:
      - {alertname: StreamNbIdsForgottenTooSoon, eval_time: 10m, exp_alerts: []}
      - alertname: StreamNbIdsForgottenTooSoon
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: short}
            exp_annotations:
              summary: "short evicts an event's record after 10m 0s."
              action: &StreamNbIdsForgottenTooSoon >-
                A later label waits for a lookup in Kafka, and a later example counts as a new id.
                Raise --remember-size (and Redis's memory) or --remember.
          - exp_labels: {severity: warning, model: missed}
            exp_annotations:
              summary: "missed evicts an event's record after 2h 0m 0s."
              action: *StreamNbIdsForgottenTooSoon

  - name: accuracy is weighted by each worker's label count, and is absent without labels
    interval: 1m
    input_series:
      - series: 'stream_nb_scores_total{model="m", instance="a", result="right"}'
        values: 0+180x20
      - series: 'stream_nb_scores_total{model="m", instance="b", result="wrong"}'
        values: 0+60x20
      - series: 'stream_nb_baseline_correct_total{model="m", instance="a", baseline="majority"}'
        values: 0+120x20
      - series: 'stream_nb_scores_total{model="idle", result="right"}'
        values: 5x20
    promql_expr_test:
      - expr: model:stream_nb_accuracy:ratio_rate10m * 100
        eval_time: 15m
        exp_samples:
          - {labels: '{model="m"}', value: 75}
      - expr: model_baseline:stream_nb_lift:ratio_rate10m * 100
        eval_time: 15m
        exp_samples:
          - {labels: '{model="m", baseline="majority"}', value: 25}
