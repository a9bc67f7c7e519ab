# critical: events get no predictions. warning: predictions are late or less accurate.
groups:
  - name: stream-nb-service
    rules:
      - alert: StreamNbDown
        # Service discovery removes a terminated worker, so `up == 0` alone would miss it.
        expr: |
          (
            group by (model) (last_over_time(stream_nb_ready[1d]))
            unless group by (model) (stream_nb_ready == 1)
          )
          or on () absent(up{job="stream-nb"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker is ready{{ with $labels.model }} for the model {{ . }}{{ end }}."
          action: >-
            Read a worker's /readyz, which gives the reason, or its last log line if it has exited.
            Events stay in Kafka meanwhile.

      - alert: StreamNbWorkerDown
        expr: up{job="stream-nb"} == 0 or stream_nb_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The worker at {{ $labels.instance }} is unreachable or not ready."
          action: >-
            Read its /readyz and its log. If it is running but cannot be scraped, pass --listen
            0.0.0.0:9464.

      - alert: StreamNbStuck
        expr: |
          sum by (model, instance) (stream_nb_consumer_lag) > 0
          and on (model, instance) time() - stream_nb_last_commit_timestamp_seconds > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The worker at {{ $labels.instance }} has lag but is not committing."
          action: >-
            Read its log, then restart it, which loses nothing. If that does not help, look for a
            producer that has left a transaction open on the input topic.

      - alert: StreamNbLagGrowing
        expr: |
          model:stream_nb_consumer_lag:sum > 10000
          and deriv(model:stream_nb_consumer_lag:sum[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is {{ $value | humanize }} messages behind, and the lag is growing."
          action: >-
            Add workers, up to one for each input partition. If Redis is using a whole core, more
            workers will not help.

      - alert: StreamNbDeadLetters
        expr: sum by (model, reason) (increase(stream_nb_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is sending dead letters: {{ $labels.reason }}."
          action: >-
            List them with `stream-nb dead-letters`, fix the producer or the settings, and replay
            them.

  - name: stream-nb-quality
    rules:
      - alert: StreamNbBelowBaseline
        # Two percentage points and 100 labels, so that sampling noise does not fire it.
        expr: |
          model_baseline:stream_nb_lift:ratio_rate10m < -0.02
          and on (model) model:stream_nb_scores:rate10m * 600 >= 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is less accurate than the {{ $labels.baseline }} baseline."
          action: >-
            Check with `stream-nb doctor` that the features still arrive. If wrong labels were sent,
            revert them with `stream-nb undo`.

      - alert: StreamNbDrift
        expr: sum by (model) (increase(stream_nb_drifts_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The error rate of {{ $labels.model }} has increased."
          action: >-
            Check the confusion matrix in `stream-nb dashboard`. If the events changed, keep sending
            labels and the model adapts. If the labels are wrong, use `stream-nb undo`.

      - alert: StreamNbNoLabels
        expr: |
          sum by (model) (increase(stream_nb_messages_total{outcome="predicted"}[6h])) > 0
          unless sum by (model) (
            increase(stream_nb_messages_total{outcome=~"learned|corrected"}[6h])
            or increase(stream_nb_scores_total[6h])
          ) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is predicting, but has received no label for hours."
          action: >-
            Check the label producer, and with `stream-nb doctor` that label ids match event ids.
            Until then the model neither learns nor measures its accuracy.

      - alert: StreamNbLabelsWaiting
        # A few labels whose event never arrives are normal, and wait until they are evicted.
        expr: |
          max by (model) (stream_nb_waiting_labels) >= 100
          and max by (model) (stream_nb_waiting_label_age_seconds) > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has {{ $value }} labels that wait for their event."
          action: >-
            Check with `stream-nb doctor` that label ids match event ids, and that Kafka retains
            events for longer than labels take. The worker's log reports each lookup in Kafka.

      - alert: StreamNbIdsForgottenTooSoon
        # Replace 3600 with your maximum label delay. The second operand needs no threshold: records
        # are being evicted, and more labels stay pending than match an event.
        expr: |
          min by (model) (stream_nb_remembered_seconds) < 3600
          or (
            min by (model) (stream_nb_remembered_seconds)
            and sum by (model) (increase(stream_nb_forgotten_total{kind="id"}[1d])) > 0
            and sum by (model) (rate(stream_nb_messages_total{outcome="waiting"}[10m]))
              > sum by (model) (rate(stream_nb_messages_total{outcome="learned"}[10m]))
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} evicts an event's record after {{ $value | humanizeDuration }}."
          action: >-
            A later label waits for a lookup in Kafka, and a later example counts as a new id.
            Raise --remember-size (and Redis's memory) or --remember.

  # These work from about 50 labels a day.
  - name: stream-nb-daily-quality
    interval: 4m
    rules:
      - alert: StreamNbBelowBaselineDaily
        # Five percentage points, over the last day.
        expr: |
          sum by (model, baseline) (increase(stream_nb_baseline_correct_total[1d]))
          / on (model) group_left ()
          (model_measure:stream_nb_trials:increase{measure="accuracy", window="recent"} >= 50)
          - on (model) group_left ()
          model_measure:stream_nb_successes:ratio{measure="accuracy", window="recent"}
          > 0.05
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} was less accurate than the {{ $labels.baseline }} baseline over the last day."
          action: >-
            Check with `stream-nb doctor` that the features still arrive, and see since when in
            `stream-nb status`. Revert wrong labels with `stream-nb undo`.

      - alert: StreamNbAccuracyDropped
        # The last day, against the week before it.
        expr: |
          max by (model) (
            model_measure:stream_nb_successes:ratio{measure="accuracy", window="recent"}
            < ignoring (window) model_measure:stream_nb_successes:min_ratio
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The accuracy of {{ $labels.model }} fell to {{ $value | humanizePercentage }} over the last day."
          action: >-
            Find the day and the classes in `stream-nb status`. If the events changed, keep
            sending labels. If the labels are wrong, use `stream-nb undo`.

      - alert: StreamNbClassRecallDropped
        # The last three days, against the week before them.
        expr: |
          max by (model, class) (
            model_measure:stream_nb_successes:ratio{measure="recall", window="recent"}
            < ignoring (window) model_measure:stream_nb_successes:min_ratio
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} found only {{ $value | humanizePercentage }} of the class {{ $labels.class }} over three days."
          action: >-
            See what the class is confused with in `stream-nb dashboard`. If it was renamed or
            merged, use `stream-nb relabel`.

      - alert: StreamNbAbstentionsHigh
        # The last day: more than in the week before it, or more than half of 50 events.
        expr: |
          1 - max by (model) (
            model_measure:stream_nb_successes:ratio{measure="answered", window="recent"}
            < ignoring (window) model_measure:stream_nb_successes:min_ratio
            or on (model) (
              model_measure:stream_nb_successes:ratio{measure="answered", window="recent"} < 0.5
              and (model_measure:stream_nb_trials:increase{measure="answered", window="recent"} >= 50)
            )
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} abstained on {{ $value | humanizePercentage }} of the last day's events."
          action: >-
            Find the reason in stream_nb_abstentions_total. Check with `stream-nb doctor` that
            the features still arrive, and label the new kinds of event.
