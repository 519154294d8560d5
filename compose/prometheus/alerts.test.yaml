# promtool test rules alerts.test.yaml
#
# Each test looks once before its alert fires and once after. Series of the cluster `lab` must never fire.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: A restart is not an outage, and other jobs are not ours
    interval: 1m
    input_series:
      - {series: 'up{job="fallow",instance="a:8471"}', values: 1x4 0x20}
      - {series: 'up{job="fallow",instance="b:8471"}', values: 1x10 0 0 1x12}
      - {series: 'up{job="node",instance="c:9100"}', values: 0x25}
    alert_rule_test:
      - {eval_time: 12m, alertname: FallowDown, exp_alerts: []}
      - eval_time: 20m
        alertname: FallowDown
        exp_alerts:
          - exp_labels: {severity: critical, job: fallow, instance: 'a:8471'}
            exp_annotations:
              summary: 'Fallow at a:8471 does not answer.'
              action: Read the last line of its log. A role exits on any error, and something must restart it.

  - name: A worker that has lost the fleet's partition is not enough
    interval: 1m
    input_series:
      - {series: 'fallow_build_info{cluster="prod"}', values: 1x30}
      - {series: 'fallow_stage_lag_seconds{cluster="prod",stage="node"}', values: 30x30}
      - {series: 'fallow_stage_lag_seconds{cluster="prod",stage="fleet"}', values: 30x4 stale}
      - {series: 'fallow_build_info{cluster="lab"}', values: 1x30}
      - {series: 'fallow_stage_lag_seconds{cluster="lab",stage="fleet"}', values: 30x30}
    alert_rule_test:
      - {eval_time: 15m, alertname: FallowHasNoWorker, exp_alerts: []}
      - eval_time: 25m
        alertname: FallowHasNoWorker
        exp_alerts:
          - exp_labels: {severity: critical, cluster: prod}
            exp_annotations:
              summary: No Fallow worker is folding prod.
              action: >-
                Start the worker role, or mend its scraping. Input waits for it as long as kafka.retention.

  - name: Nothing of Fallow is scraped any more
    interval: 1m
    input_series:
      - {series: 'fallow_build_info{cluster="prod"}', values: 1x4 stale}
      - {series: 'fallow_stage_lag_seconds{cluster="prod",stage="fleet"}', values: 30x4 stale}
    alert_rule_test:
      - {eval_time: 15m, alertname: FallowHasNoWorker, exp_alerts: []}
      - eval_time: 25m
        alertname: FallowHasNoWorker
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Fallow worker is folding any cluster.
              action: >-
                Start the worker role, or mend its scraping. Input waits for it as long as kafka.retention.

  - name: Only the loop's check counts
    interval: 1m
    input_series:
      - {series: 'fallow_ready{job="fallow",instance="a:8471",check="loop"}', values: 1x4 0x10}
      - {series: 'fallow_ready{job="fallow",instance="b:8471",check="topics"}', values: 0x15}
    alert_rule_test:
      - {eval_time: 8m, alertname: FallowWedged, exp_alerts: []}
      - eval_time: 12m
        alertname: FallowWedged
        exp_alerts:
          - exp_labels: {severity: critical, job: fallow, instance: 'a:8471', check: loop}
            exp_annotations:
              summary: 'Fallow at a:8471 is blocked, or makes no progress.'
              action: Restart it, and point a liveness probe at /healthz. It takes up from its checkpoints.

  - name: A rebalance passes, and a database that stays away does not
    interval: 1m
    input_series:
      - {series: 'fallow_ready{job="fallow",instance="a:8471",check="ledger"}', values: 1x4 0x25}
      - {series: 'fallow_ready{job="fallow",instance="b:8471",check="worker"}', values: 1x22 0 0 0 1x5}
    alert_rule_test:
      - {eval_time: 15m, alertname: FallowNotReady, exp_alerts: []}
      - eval_time: 25m
        alertname: FallowNotReady
        exp_alerts:
          - exp_labels: {severity: warning, job: fallow, instance: 'a:8471', check: ledger}
            exp_annotations:
              summary: 'Fallow at a:8471 fails its ledger check.'
              action: Its /readyz gives the reason, and `fallow doctor` says what to change.

  - name: One upgrade is no crash loop
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="fallow",instance="a:8471"}', values: 0x9 600+60x10}
      - {series: 'process_start_time_seconds{job="fallow",instance="b:8471"}', values: 0x9 600x10}
    alert_rule_test:
      - {eval_time: 11m, alertname: FallowRestarting, exp_alerts: []}
      - eval_time: 20m
        alertname: FallowRestarting
        exp_alerts:
          - exp_labels: {severity: warning, job: fallow, instance: 'a:8471'}
            exp_annotations:
              summary: 'Fallow at a:8471 keeps restarting.'
              action: Read the last line that it logs before each exit, and look for an out-of-memory kill.

  - name: A worker that was cut off does not speak for its successor
    interval: 1m
    input_series:
      - {series: 'fallow_stage_lag_seconds{cluster="prod",stage="fleet"}', values: 60+60x30}
      - {series: 'fallow_stage_lag_seconds{cluster="lab",job="fallow",instance="a:8471",stage="fleet"}', values: 60+60x30}
      - {series: 'fallow_stage_lag_seconds{cluster="lab",job="fallow",instance="b:8471",stage="fleet"}', values: 45x30}
    alert_rule_test:
      - {eval_time: 15m, alertname: FallowPipelineStalled, exp_alerts: []}
      - eval_time: 24m
        alertname: FallowPipelineStalled
        exp_alerts:
          - exp_labels: {severity: critical, cluster: prod}
            exp_annotations:
              summary: The accounting of prod is 25m 0s behind.
              action: >-
                Nothing is found, reclaimed or booked meanwhile. The oldest fallow_watermark_age_seconds of
                samples, lifecycle and objects names the input. If its fallow_connector_lag_seconds is small,
                add workers.

  - name: It is silent when the whole pipeline is behind
    interval: 1m
    input_series:
      - {series: 'fallow_stage_lag_seconds{cluster="prod",stage="consolidation"}', values: 60+60x40}
      - {series: 'fallow_stage_lag_seconds{cluster="prod",stage="fleet"}', values: 60x40}
      - {series: 'fallow_stage_lag_seconds{cluster="lab",stage="consolidation"}', values: 60+60x40}
      - {series: 'fallow_stage_lag_seconds{cluster="lab",stage="fleet"}', values: 60+60x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: FallowConsolidationStalled, exp_alerts: []}
      - eval_time: 35m
        alertname: FallowConsolidationStalled
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: Consolidation events and savings of prod are waiting for Karpenter's log.
              action: Check that the karpenter role runs, and that karpenter.selector finds Karpenter's pods.

  - name: A backlog that shrinks is being dealt with
    interval: 1m
    input_series:
      - {series: 'fallow_sink_lag_messages{cluster="prod",sink="ledger",topic="ledger"}', values: 0x4 50+10x30}
      - {series: 'fallow_sink_lag_messages{cluster="lab",sink="ledger",topic="ledger"}', values: 9000-100x35}
      - {series: 'fallow_sink_lag_messages{cluster="prod",sink="chat",topic="control"}', values: 0x35}
    alert_rule_test:
      - {eval_time: 15m, alertname: FallowSinkBehind, exp_alerts: []}
      - eval_time: 30m
        alertname: FallowSinkBehind
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod, sink: ledger, topic: ledger}
            exp_annotations:
              summary: The ledger role of prod is not catching up with ledger.
              action: Read its /readyz and its log. The messages wait in the topic.

  - name: Only new ones count
    interval: 1m
    input_series:
      - {series: 'fallow_dead_letters_total{cluster="prod",source="dcgm"}', values: 0x9 1x10}
      - {series: 'fallow_dead_letters_total{cluster="prod",source="worker"}', values: 7x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: FallowDeadLetters, exp_alerts: []}
      - eval_time: 15m
        alertname: FallowDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod, source: dcgm}
            exp_annotations:
              summary: The dcgm role of prod has met input that it cannot use.
              action: The dead-letters topic has each piece, with its reason. The role logs the first.

  - name: One in twenty is not enough
    interval: 1m
    input_series:
      - {series: 'fallow_exporters{cluster="prod",state="failing"}', values: 1x19 5x20}
      - {series: 'fallow_exporters{cluster="prod",state="up"}', values: 19x19 15x20}
    alert_rule_test:
      - {eval_time: 19m, alertname: FallowExportersFailing, exp_alerts: []}
      - eval_time: 38m
        alertname: FallowExportersFailing
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: '25% of the exporters of prod give no samples.'
              action: >-
                The dcgm role logs each with its reason. Their pods are unmeasured, and are never reclaimed.

  - name: Free cards do not water it down
    interval: 1m
    input_series:
      - {series: 'fallow_cards{cluster="prod",state="unmeasured"}', values: 1x34 4x35}
      - {series: 'fallow_cards{cluster="prod",state="busy"}', values: 7x34 4x35}
      - {series: 'fallow_cards{cluster="prod",state="free"}', values: 100x70}
    alert_rule_test:
      - {eval_time: 34m, alertname: FallowCardsUnmeasured, exp_alerts: []}
      - eval_time: 68m
        alertname: FallowCardsUnmeasured
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: '50% of the held cards of prod are unmeasured.'
              action: >-
                Run `fallow doctor`. Exporters may be missing or frozen, or their series may lack pod labels.

  - name: There is an hour to add the price
    interval: 1m
    input_series:
      - {series: 'fallow_unpriced_cards{cluster="prod"}', values: 8x70}
      - {series: 'fallow_unpriced_cards{cluster="lab"}', values: 0x70}
    alert_rule_test:
      - {eval_time: 50m, alertname: FallowCardsUnpriced, exp_alerts: []}
      - eval_time: 65m
        alertname: FallowCardsUnpriced
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: '8 cards of prod have no price.'
              action: >-
                Add a rule to `prices`, then run `fallow ledger reprice` for the time that is already booked.

  - name: The open hour is no delay
    interval: 1m
    input_series:
      - {series: 'fallow_ledger_booked_until_timestamp_seconds{cluster="prod"}', values: 0x150}
      - {series: 'fallow_ledger_booked_until_timestamp_seconds{cluster="lab"}', values: 0x61 3600x59 7200x30}
    alert_rule_test:
      - {eval_time: 115m, alertname: FallowLedgerBehind, exp_alerts: []}
      - eval_time: 140m
        alertname: FallowLedgerBehind
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: The last whole hour in the ledger of prod ended 2h 20m 0s ago.
              action: >-
                If the pipeline is not stalled, read the ledger role's /readyz. Do not close the month until
                then.

  - name: A failover passes
    interval: 1m
    input_series:
      - {series: 'fallow_ledger_database_errors_total{cluster="prod"}', values: 0+12x25}
      - {series: 'fallow_ledger_database_errors_total{cluster="lab"}', values: 0x17 6x8}
    alert_rule_test:
      - {eval_time: 10m, alertname: FallowLedgerDatabaseFailing, exp_alerts: []}
      - eval_time: 20m
        alertname: FallowLedgerDatabaseFailing
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: The ledger's database is down, busy or full for prod.
              action: The ledger role logs the database's own error. Statements wait in their topic.

  - name: A large correction may take some minutes
    interval: 1m
    input_series:
      - {series: 'fallow_ledger_outbox_messages{cluster="prod"}', values: 3x40}
      - {series: 'fallow_ledger_outbox_messages{cluster="lab"}', values: 0x30 9000-1000x9}
    alert_rule_test:
      - {eval_time: 20m, alertname: FallowLedgerOutboxStuck, exp_alerts: []}
      - eval_time: 35m
        alertname: FallowLedgerOutboxStuck
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: Corrections or closes of prod are not reaching the ledger topic.
              action: >-
                Check that the ledger role may write to it. A ledger that was rebuilt now would lack them.

  - name: It fires at once
    interval: 1m
    input_series:
      - {series: 'fallow_reaper_breaker_tripped{cluster="prod"}', values: 0x4 1x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: FallowBreakerTripped, exp_alerts: []}
      - eval_time: 5m
        alertname: FallowBreakerTripped
        exp_alerts:
          - exp_labels: {severity: critical, cluster: prod}
            exp_annotations:
              summary: Much of prod turned idle at once, so the reaper has paused itself.
              action: Look for an outage of storage, the network or the exporters. Then run `fallow resume`.

  - name: A pause for an afternoon is fine
    interval: 1m
    input_series:
      - {series: 'fallow_reaper_paused{cluster="prod"}', values: 1x1500}
      - {series: 'fallow_reaper_paused{cluster="lab"}', values: 0x1200 1x300}
    alert_rule_test:
      - {eval_time: 6h, alertname: FallowReaperLeftPaused, exp_alerts: []}
      - eval_time: 1441m
        alertname: FallowReaperLeftPaused
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: The reaper of prod has been paused for a day.
              action: Run `fallow resume`, or silence this if the pause is meant to last.

  - name: A pod that turns out to be working is no fault
    interval: 1m
    input_series:
      - {series: 'fallow_reaper_refusals_total{cluster="prod",reason="forbidden"}', values: 0x9 1x10}
      - {series: 'fallow_reaper_refusals_total{cluster="prod",reason="cpu_busy"}', values: 0+1x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: FallowReaperCannotAct, exp_alerts: []}
      - eval_time: 15m
        alertname: FallowReaperCannotAct
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod, reason: forbidden}
            exp_annotations:
              summary: The reaper of prod is held back by a fault, forbidden.
              action: '`fallow tail --type action.refused --from-start` gives the details.'

  - name: The third in six hours is one too many
    interval: 1m
    input_series:
      - {series: 'fallow_reaper_actions_total{cluster="prod",outcome="reverted"}', values: 0x59 1x59 2x120}
      - {series: 'fallow_reaper_actions_total{cluster="prod",outcome="restored"}', values: 0x179 1x60}
      - {series: 'fallow_reaper_actions_total{cluster="prod",outcome="applied"}', values: 0+1x240}
    alert_rule_test:
      - {eval_time: 170m, alertname: FallowActionsUndone, exp_alerts: []}
      - eval_time: 200m
        alertname: FallowActionsUndone
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: People in prod keep undoing what the reaper does.
              action: >-
                A policy may be too eager, or a GitOps controller may be fighting it. See `fallow tail --type
                action`.

  - name: A job that was withdrawn is no fault
    interval: 1m
    input_series:
      - {series: 'fallow_reaper_demand_outcomes_total{cluster="prod",outcome="served",reason="started"}', values: 0+1x20}
      - {series: 'fallow_reaper_demand_outcomes_total{cluster="prod",outcome="missed",reason="gone"}', values: 0+1x20}
      - {series: 'fallow_reaper_demand_outcomes_total{cluster="prod",outcome="missed",reason="no_room"}', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 8m, alertname: FallowReclaimMissed, exp_alerts: []}
      - eval_time: 15m
        alertname: FallowReclaimMissed
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod, reason: no_room}
            exp_annotations:
              summary: A workload in prod was reclaimed for a job that did not start, no_room.
              action: '`fallow tail --json --type action.missed --from-start` gives the job, and advice.'

  - name: One rate limit passes
    interval: 1m
    input_series:
      - {series: 'fallow_chat_failures_total{cluster="prod",service="slack"}', values: 0+1x40}
      - {series: 'fallow_chat_failures_total{cluster="prod",service="teams"}', values: 0x30 1x10}
    alert_rule_test:
      - {eval_time: 20m, alertname: FallowChatFailing, exp_alerts: []}
      - eval_time: 35m
        alertname: FallowChatFailing
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod, service: slack}
            exp_annotations:
              summary: Notices of prod are not getting through to slack.
              action: >-
                The chat role logs the channel and the reason. The reaper does not act on an undelivered
                warning.

  - name: A reconnection passes
    interval: 1m
    input_series:
      - {series: 'fallow_chat_buttons_up{cluster="prod"}', values: 1x4 0x20}
      - {series: 'fallow_chat_buttons_up{cluster="lab"}', values: 1x20 0 0 1 1}
    alert_rule_test:
      - {eval_time: 15m, alertname: FallowChatButtonsDown, exp_alerts: []}
      - eval_time: 22m
        alertname: FallowChatButtonsDown
        exp_alerts:
          - exp_labels: {severity: warning, cluster: prod}
            exp_annotations:
              summary: Nobody in prod can snooze or restore from Slack.
              action: >-
                Check chat.slack.app_token and the way to Slack. Run `fallow pause` if that will take long.
