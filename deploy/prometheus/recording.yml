# Each rule sums over a model's workers. A rule may use those above it.
groups:
  - name: stream-nb-recording
    rules:
      # Throughput, in messages per second.
      - record: model_outcome:stream_nb_messages:rate1m
        expr: sum by (model, outcome) (rate(stream_nb_messages_total[1m]))
      - record: model:stream_nb_messages:rate1m
        expr: sum by (model) (model_outcome:stream_nb_messages:rate1m)

      # A partition that was just reassigned can be reported by two workers.
      - record: model:stream_nb_consumer_lag:sum
        expr: sum by (model) (max by (model, topic, partition) (stream_nb_consumer_lag))

      # Without labels the ratios have no value, rather than NaN.
      - record: model:stream_nb_scores:rate10m
        expr: sum by (model) (rate(stream_nb_scores_total[10m]))
      - record: model:stream_nb_accuracy:ratio_rate10m
        expr: |
          sum by (model) (rate(stream_nb_scores_total{result="right"}[10m]))
          / (model:stream_nb_scores:rate10m > 0)
      - record: model_baseline:stream_nb_accuracy:ratio_rate10m
        expr: |
          sum by (model, baseline) (rate(stream_nb_baseline_correct_total[10m]))
          / on (model) group_left () (model:stream_nb_scores:rate10m > 0)

      # The model's accuracy minus the baseline's: 0.1 is ten percentage points.
      - record: model_baseline:stream_nb_lift:ratio_rate10m
        expr: |
          model:stream_nb_accuracy:ratio_rate10m
          - on (model) group_right model_baseline:stream_nb_accuracy:ratio_rate10m
      - record: model_class:stream_nb_recall:ratio_rate10m
        expr: |
          sum by (model, class) (rate(stream_nb_correct_total[10m]))
          / (sum by (model, class) (rate(stream_nb_scored_total[10m])) > 0)
      - record: model_class:stream_nb_precision:ratio_rate10m
        expr: |
          sum by (model, class) (rate(stream_nb_correct_total[10m]))
          / (sum by (model, class) (rate(stream_nb_scored_as_total[10m])) > 0)

      # The share of predictions that get a label. Accuracy describes only those.
      - record: model_source:stream_nb_labeled_predictions:ratio_rate1h
        expr: |
          sum by (model, source) (rate(stream_nb_labeled_predictions_total[1h]))
          / on (model) group_left ()
          (sum by (model) (rate(stream_nb_messages_total{outcome="predicted"}[1h])) > 0)

      # From a message's timestamp to its commit.
      - record: model_le:stream_nb_latency_seconds_bucket:rate5m
        expr: sum by (model, le) (rate(stream_nb_latency_seconds_bucket[5m]))
      - record: model:stream_nb_latency_seconds:p50_rate5m
        expr: histogram_quantile(0.5, model_le:stream_nb_latency_seconds_bucket:rate5m) >= 0
      - record: model:stream_nb_latency_seconds:p95_rate5m
        expr: histogram_quantile(0.95, model_le:stream_nb_latency_seconds_bucket:rate5m) >= 0
      - record: model:stream_nb_latency_seconds:p99_rate5m
        expr: histogram_quantile(0.99, model_le:stream_nb_latency_seconds_bucket:rate5m) >= 0

  # For streams with as few as 100 labels a day. Each measure is a share of successes among trials,
  # over a recent window and over a longer one that includes it.
  - name: stream-nb-daily-recording
    interval: 4m
    rules:
      - record: model_measure:stream_nb_trials:increase
        labels: {measure: accuracy, window: recent}
        expr: sum by (model) (increase(stream_nb_scores_total[1d]))
      - record: model_measure:stream_nb_successes:increase
        labels: {measure: accuracy, window: recent}
        expr: sum by (model) (increase(stream_nb_scores_total{result="right"}[1d]))
      - record: model_measure:stream_nb_trials:increase
        labels: {measure: accuracy, window: long}
        expr: sum by (model) (increase(stream_nb_scores_total[8d]))
      - record: model_measure:stream_nb_successes:increase
        labels: {measure: accuracy, window: long}
        expr: sum by (model) (increase(stream_nb_scores_total{result="right"}[8d]))

      - record: model_measure:stream_nb_trials:increase
        labels: {measure: recall, window: recent}
        expr: sum by (model, class) (increase(stream_nb_scored_total[3d]))
      - record: model_measure:stream_nb_successes:increase
        labels: {measure: recall, window: recent}
        expr: sum by (model, class) (increase(stream_nb_correct_total[3d]))
      - record: model_measure:stream_nb_trials:increase
        labels: {measure: recall, window: long}
        expr: sum by (model, class) (increase(stream_nb_scored_total[10d]))
      - record: model_measure:stream_nb_successes:increase
        labels: {measure: recall, window: long}
        expr: sum by (model, class) (increase(stream_nb_correct_total[10d]))

      - record: model_measure:stream_nb_trials:increase
        labels: {measure: answered, window: recent}
        expr: sum by (model) (increase(stream_nb_messages_total{outcome="predicted"}[1d]))
      - record: model_measure:stream_nb_successes:increase
        labels: {measure: answered, window: recent}
        expr: |
          sum by (model) (increase(stream_nb_messages_total{outcome="predicted"}[1d]))
          - sum by (model) (increase(stream_nb_abstentions_total[1d]))
      - record: model_measure:stream_nb_trials:increase
        labels: {measure: answered, window: long}
        expr: sum by (model) (increase(stream_nb_messages_total{outcome="predicted"}[8d]))
      - record: model_measure:stream_nb_successes:increase
        labels: {measure: answered, window: long}
        expr: |
          sum by (model) (increase(stream_nb_messages_total{outcome="predicted"}[8d]))
          - sum by (model) (increase(stream_nb_abstentions_total[8d]))

      - record: model_measure:stream_nb_successes:ratio
        expr: |
          clamp(
            model_measure:stream_nb_successes:increase / (model_measure:stream_nb_trials:increase >= 10),
            0, 1
          )
      # The lowest recent ratio that sampling noise explains: three standard errors of a pooled
      # two-proportion test, and at least five percentage points, below the long window's ratio.
      - record: model_measure:stream_nb_successes:min_ratio
        expr: |
          model_measure:stream_nb_successes:ratio{window="long"}
          - ignoring (window) clamp_min(3 * sqrt(
            model_measure:stream_nb_successes:ratio{window="long"}
            * (1 - model_measure:stream_nb_successes:ratio{window="long"})
            * ignoring (window) clamp_min(
              1 / (model_measure:stream_nb_trials:increase{window="recent"} > 0)
              - ignoring (window) 1 / model_measure:stream_nb_trials:increase{window="long"},
              0
            )
          ), 0.05)
