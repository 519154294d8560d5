# Alerts for Fallow. docs/monitoring.md says how to load them, and alerts.test.yaml tests them.
#
# `critical` means that GPU time is going unaccounted for, or soon will. `warning` can wait for the morning.
# The rules on `up` expect the scrape job's name to hold "fallow".
groups:
  - name: fallow.processes
    rules:
      - alert: FallowDown
        expr: up{job=~".*fallow.*"} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Fallow at {{ $labels.instance }} does not answer.
          action: Read the last line of its log. A role exits on any error, and something must restart it.

      - alert: FallowHasNoWorker
        expr: >-
          count by (cluster) (fallow_build_info)
          unless count by (cluster) (fallow_stage_lag_seconds{stage="fleet"})
          or absent(fallow_build_info)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: No Fallow worker is folding {{ or $labels.cluster "any cluster" }}.
          action: Start the worker role, or mend its scraping. Input waits for it as long as kafka.retention.

      - alert: FallowWedged
        expr: fallow_ready{check="loop"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Fallow at {{ $labels.instance }} is blocked, or makes no progress.
          action: Restart it, and point a liveness probe at /healthz. It takes up from its checkpoints.

      - alert: FallowNotReady
        expr: fallow_ready{check!="loop"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Fallow at {{ $labels.instance }} fails its {{ $labels.check }} check.
          action: Its /readyz gives the reason, and `fallow doctor` says what to change.

      - alert: FallowRestarting
        expr: changes(process_start_time_seconds{job=~".*fallow.*"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Fallow at {{ $labels.instance }} keeps restarting.
          action: Read the last line that it logs before each exit, and look for an out-of-memory kill.

  - name: fallow.pipeline
    rules:
      # A worker that is cut off still reports the partitions that it had, so the least lag counts.
      - alert: FallowPipelineStalled
        expr: min by (cluster) (fallow_stage_lag_seconds{stage="fleet"}) > 600
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The accounting of {{ $labels.cluster }} is {{ $value | humanizeDuration }} behind.
          action: >-
            Nothing is found, reclaimed or booked meanwhile. The oldest fallow_watermark_age_seconds of samples,
            lifecycle and objects names the input. If its fallow_connector_lag_seconds is small, add workers.

      - alert: FallowConsolidationStalled
        expr: >-
          min by (cluster) (fallow_stage_lag_seconds{stage="consolidation"})
          - min by (cluster) (fallow_stage_lag_seconds{stage="fleet"}) > 900
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Consolidation events and savings of {{ $labels.cluster }} are waiting for Karpenter's log.
          action: Check that the karpenter role runs, and that karpenter.selector finds Karpenter's pods.

      - alert: FallowSinkBehind
        expr: fallow_sink_lag_messages > 0 and deriv(fallow_sink_lag_messages[10m]) >= 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.sink }} role of {{ $labels.cluster }} is not catching up with {{ $labels.topic }}.
          action: Read its /readyz and its log. The messages wait in the topic.

      - alert: FallowDeadLetters
        expr: sum by (cluster, source) (increase(fallow_dead_letters_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.source }} role of {{ $labels.cluster }} has met input that it cannot use.
          action: The dead-letters topic has each piece, with its reason. The role logs the first.

  - name: fallow.measuring
    rules:
      - alert: FallowExportersFailing
        expr: >-
          sum by (cluster) (fallow_exporters{state="failing"}) / sum by (cluster) (fallow_exporters) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the exporters of {{ $labels.cluster }} give no samples.'
          action: The dcgm role logs each with its reason. Their pods are unmeasured, and are never reclaimed.

      - alert: FallowCardsUnmeasured
        expr: >-
          sum by (cluster) (fallow_cards{state="unmeasured"})
          / sum by (cluster) (fallow_cards{state=~"busy|idle|standby|unmeasured"}) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the held cards of {{ $labels.cluster }} are unmeasured.'
          action: Run `fallow doctor`. Exporters may be missing or frozen, or their series may lack pod labels.

      - alert: FallowCardsUnpriced
        expr: max by (cluster) (fallow_unpriced_cards) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} cards of {{ $labels.cluster }} have no price.'
          action: Add a rule to `prices`, then run `fallow ledger reprice` for the time that is already booked.

  - name: fallow.ledger
    rules:
      # An hour is booked when it ends, so an age of up to an hour is normal.
      - alert: FallowLedgerBehind
        expr: time() - max by (cluster) (fallow_ledger_booked_until_timestamp_seconds) > 2 * 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The last whole hour in the ledger of {{ $labels.cluster }} ended {{ $value | humanizeDuration }} ago.
          action: If the pipeline is not stalled, read the ledger role's /readyz. Do not close the month until then.

      - alert: FallowLedgerDatabaseFailing
        expr: sum by (cluster) (increase(fallow_ledger_database_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The ledger's database is down, busy or full for {{ $labels.cluster }}.
          action: The ledger role logs the database's own error. Statements wait in their topic.

      - alert: FallowLedgerOutboxStuck
        expr: max by (cluster) (fallow_ledger_outbox_messages) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Corrections or closes of {{ $labels.cluster }} are not reaching the ledger topic.
          action: Check that the ledger role may write to it. A ledger that was rebuilt now would lack them.

  - name: fallow.actions
    rules:
      - alert: FallowBreakerTripped
        expr: max by (cluster) (fallow_reaper_breaker_tripped) == 1
        labels: {severity: critical}
        annotations:
          summary: Much of {{ $labels.cluster }} turned idle at once, so the reaper has paused itself.
          action: Look for an outage of storage, the network or the exporters. Then run `fallow resume`.

      - alert: FallowReaperLeftPaused
        expr: max by (cluster) (fallow_reaper_paused) == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: The reaper of {{ $labels.cluster }} has been paused for a day.
          action: Run `fallow resume`, or silence this if the pause is meant to last.

      # Other refusals are the reaper's checks doing their job.
      - alert: FallowReaperCannotAct
        expr: >-
          sum by (cluster, reason) (increase(fallow_reaper_refusals_total{
            reason=~"forbidden|rejected|unreadable|api_error|no_cpu_metrics|not_warned|not_restored|no_effect"
          }[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The reaper of {{ $labels.cluster }} is held back by a fault, {{ $labels.reason }}.
          action: '`fallow tail --type action.refused --from-start` gives the details.'

      - alert: FallowActionsUndone
        expr: sum by (cluster) (increase(fallow_reaper_actions_total{outcome=~"reverted|restored"}[6h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: People in {{ $labels.cluster }} keep undoing what the reaper does.
          action: A policy may be too eager, or a GitOps controller may be fighting it. See `fallow tail --type action`.

      - alert: FallowReclaimMissed
        expr: sum by (cluster, reason) (increase(fallow_reaper_demand_outcomes_total{outcome="missed",reason!="gone"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A workload in {{ $labels.cluster }} was reclaimed for a job that did not start, {{ $labels.reason }}.
          action: '`fallow tail --json --type action.missed --from-start` gives the job, and advice.'

      # Retries are at most five minutes apart, unless the server asks for more.
      - alert: FallowChatFailing
        expr: sum by (cluster, service) (increase(fallow_chat_failures_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Notices of {{ $labels.cluster }} are not getting through to {{ $labels.service }}.
          action: The chat role logs the channel and the reason. The reaper does not act on an undelivered warning.

      - alert: FallowChatButtonsDown
        expr: max by (cluster) (fallow_chat_buttons_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Nobody in {{ $labels.cluster }} can snooze or restore from Slack.
          action: Check chat.slack.app_token and the way to Slack. Run `fallow pause` if that will take long.
