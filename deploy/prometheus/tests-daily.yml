# promtool test rules deploy/prometheus/tests-daily.yml
# Four labels an hour are 96 a day.
rule_files: [recording.yml, alerts.yml]
group_eval_order: [stream-nb-recording, stream-nb-daily-recording, stream-nb-daily-quality]
evaluation_interval: 1h

tests:
  - name: a day below a baseline fires, unless the gap is small or the labels are few
    interval: 1h
    input_series:
      - series: 'stream_nb_scores_total{model="bad", result="right"}'
        values: 0+2x30
      - series: 'stream_nb_scores_total{model="bad", result="wrong"}'
        values: 0+2x30
      - series: 'stream_nb_baseline_correct_total{model="bad", baseline="majority"}'
        values: 0+3x30
      - series: 'stream_nb_scores_total{model="close", result="right"}'
        values: 0+2.9x30
      - series: 'stream_nb_scores_total{model="close", result="wrong"}'
        values: 0+1.1x30
      - series: 'stream_nb_baseline_correct_total{model="close", baseline="majority"}'
        values: 0+3x30
      - series: 'stream_nb_scores_total{model="few", result="right"}'
        values: 0+0x30
      - series: 'stream_nb_scores_total{model="few", result="wrong"}'
        values: 0+1x30
      - series: 'stream_nb_baseline_correct_total{model="few", baseline="majority"}'
        values: 0+1x30
    alert_rule_test:
      - {alertname: StreamNbBelowBaselineDaily, eval_time: 10h, exp_alerts: []}
      - alertname: StreamNbBelowBaselineDaily
        eval_time: 26h
        exp_alerts:
          - exp_labels: {severity: warning, model: bad, baseline: majority}
            exp_annotations:
              summary: "bad was less accurate than the majority baseline over the last day."
              action: >-
                Check with `stream-nb doctor` that the features still arrive, and see since when in
                `stream-nb status`. Revert wrong labels with `stream-nb undo`.

  - name: a fall from 75% to 50% fires across a restart, and one to 67.5% is noise
    interval: 1h
    input_series:
      - series: 'stream_nb_scores_total{model="worse", result="right"}'
        values: 0+3x120 2+2x30
      - series: 'stream_nb_scores_total{model="worse", result="wrong"}'
        values: 0+1x120 2+2x30
      - series: 'stream_nb_scores_total{model="noisy", result="right"}'
        values: 0+3x120 362.7+2.7x30
      - series: 'stream_nb_scores_total{model="noisy", result="wrong"}'
        values: 0+1x120 121.3+1.3x30
    alert_rule_test:
      - {alertname: StreamNbAccuracyDropped, eval_time: 120h, exp_alerts: []}
      - alertname: StreamNbAccuracyDropped
        eval_time: 146h
        exp_alerts:
          - exp_labels: {severity: warning, model: worse}
            exp_annotations:
              summary: "The accuracy of worse fell to 50% over the last day."
              action: >-
                Find the day and the classes in `stream-nb status`. If the events changed, keep
                sending labels. If the labels are wrong, use `stream-nb undo`.

  - name: one class's recall fires, and neither a steadily weak class nor a rare one does
    interval: 1h
    input_series:
      - series: 'stream_nb_scored_total{model="m", class="billing"}'
        values: 0+0.5x200
      - series: 'stream_nb_correct_total{model="m", class="billing"}'
        values: 0+0.5x120 60.125+0.125x80
      - series: 'stream_nb_scored_total{model="m", class="weak"}'
        values: 0+3.4x200
      - series: 'stream_nb_correct_total{model="m", class="weak"}'
        values: 0+1x200
      - series: 'stream_nb_scored_total{model="m", class="rare"}'
        values: 0+0.1x200
      - series: 'stream_nb_correct_total{model="m", class="rare"}'
        values: 0+0.1x120 12x80
    alert_rule_test:
      - {alertname: StreamNbClassRecallDropped, eval_time: 120h, exp_alerts: []}
      - alertname: StreamNbClassRecallDropped
        eval_time: 194h
        exp_alerts:
          - exp_labels: {severity: warning, model: m, class: billing}
            exp_annotations:
              summary: "m found only 25% of the class billing over three days."
              action: >-
                See what the class is confused with in `stream-nb dashboard`. If it was renamed or
                merged, use `stream-nb relabel`.

  - name: abstentions fire when they rise or are the majority, and not at a steady 25%
    interval: 1h
    input_series:
      - series: 'stream_nb_messages_total{model="rose", outcome="predicted"}'
        values: 0+4x150
      - series: 'stream_nb_abstentions_total{model="rose", reason="unsure"}'
        values: 0+0.2x120 25+1x30
      - series: 'stream_nb_messages_total{model="steady", outcome="predicted"}'
        values: 0+4x150
      - series: 'stream_nb_abstentions_total{model="steady", reason="unsure"}'
        values: 0+1x150
      - series: 'stream_nb_messages_total{model="most", outcome="predicted"}'
        values: 0+4x150
      - series: 'stream_nb_abstentions_total{model="most", reason="unsure"}'
        values: 0+3x150
    alert_rule_test:
      - {alertname: StreamNbAbstentionsHigh, eval_time: 10h, exp_alerts: []}
      - alertname: StreamNbAbstentionsHigh
        eval_time: 146h
        exp_alerts:
          - exp_labels: {severity: warning, model: rose}
            exp_annotations:
              summary: "rose abstained on 25% of the last day's events."
              action: &StreamNbAbstentionsHigh >-
                Find the reason in stream_nb_abstentions_total. Check with `stream-nb doctor` that
                the features still arrive, and label the new kinds of event.
          - exp_labels: {severity: warning, model: most}
            exp_annotations:
              summary: "most abstained on 75% of the last day's events."
              action: *StreamNbAbstentionsHigh
