# Written by `make schemas`.
asyncapi: 3.0.0
info:
  title: Fallow
  version: '1'
  description: Events are CloudEvents 1.0 in structured JSON. Delivery is at least once, so drop an id that you
    have seen. Ignore fields, values and event types that you do not know.
  license:
    name: Apache-2.0
defaultContentType: application/json
servers:
  kafka:
    host: '{broker}'
    protocol: kafka
    variables:
      broker:
        description: One of kafka.brokers.
        default: localhost:9092
channels:
  idle:
    address: '{prefix}.events.idle'
    description: Pods that hold GPUs and do not use them, keyed by namespace/pod.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      IdleOpened:
        name: fallow.idle.opened
        contentType: application/cloudevents+json
        summary: A pod has been idle, underused or stalled for a whole window.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.idle.v1.json#/$defs/IdleOpened
      IdleUpdated:
        name: fallow.idle.updated
        contentType: application/cloudevents+json
        summary: It stands, but its basis, its faults, or the pod's team, workload, standby or cost, has changed.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.idle.v1.json#/$defs/IdleUpdated
      IdleClosed:
        name: fallow.idle.closed
        contentType: application/cloudevents+json
        summary: The finding no longer holds.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.idle.v1.json#/$defs/IdleClosed
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: 2592000000
        bindingVersion: 0.5.0
  stranded:
    address: '{prefix}.events.stranded'
    description: Jobs that wait although enough GPUs are free, keyed by namespace/name.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      StrandedOpened:
        name: fallow.stranded.opened
        contentType: application/cloudevents+json
        summary: A waiting job has enough free GPUs by count, but no valid placement.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.stranded.v1.json#/$defs/StrandedOpened
      StrandedUpdated:
        name: fallow.stranded.updated
        contentType: application/cloudevents+json
        summary: The job is still stranded, but the cause or a plan has changed, or after 15 minutes the figures.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.stranded.v1.json#/$defs/StrandedUpdated
      StrandedClosed:
        name: fallow.stranded.closed
        contentType: application/cloudevents+json
        summary: The job is no longer stranded.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.stranded.v1.json#/$defs/StrandedClosed
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: 2592000000
        bindingVersion: 0.5.0
  consolidation:
    address: '{prefix}.events.consolidation'
    description: GPU nodes that could go, are kept from it, or have gone.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      ConsolidationCandidate:
        name: fallow.consolidation.candidate
        contentType: application/cloudevents+json
        summary: The node is empty, only idle pods keep it, or its pods would fit elsewhere.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.consolidation.v1.json#/$defs/ConsolidationCandidate
      ConsolidationBlocked:
        name: fallow.consolidation.blocked
        contentType: application/cloudevents+json
        summary: The node does no GPU work that a pod has asked for, and stays.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.consolidation.v1.json#/$defs/ConsolidationBlocked
      ConsolidationCleared:
        name: fallow.consolidation.cleared
        contentType: application/cloudevents+json
        summary: The node is no longer a candidate, nor blocked.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.consolidation.v1.json#/$defs/ConsolidationCleared
      ConsolidationStarted:
        name: fallow.consolidation.started
        contentType: application/cloudevents+json
        summary: An autoscaler has set out to remove the node.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.consolidation.v1.json#/$defs/ConsolidationStarted
      ConsolidationCompleted:
        name: fallow.consolidation.completed
        contentType: application/cloudevents+json
        summary: The node is gone.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.consolidation.v1.json#/$defs/ConsolidationCompleted
      ConsolidationFailed:
        name: fallow.consolidation.failed
        contentType: application/cloudevents+json
        summary: The attempt is over, and the node is still there.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.consolidation.v1.json#/$defs/ConsolidationFailed
      ConsolidationAdvice:
        name: fallow.consolidation.advice
        contentType: application/cloudevents+json
        summary: What a NodePool's empty nodes cost while they waited, and how often a removed one was missed.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.consolidation.v1.json#/$defs/ConsolidationAdvice
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: 2592000000
        bindingVersion: 0.5.0
  actions:
    address: '{prefix}.events.actions'
    description: Warnings, plans and actions, keyed by namespace/owner.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      ActionWarned:
        name: fallow.action.warned
        contentType: application/cloudevents+json
        summary: The owner should hear what will happen, and when.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionWarned
      ActionPlanned:
        name: fallow.action.planned
        contentType: application/cloudevents+json
        summary: The decision to act. The reaper answers it.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionPlanned
      ActionWithheld:
        name: fallow.action.withheld
        contentType: application/cloudevents+json
        summary: A warning is due by the clock, but something forbids the step.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionWithheld
      ActionClosed:
        name: fallow.action.closed
        contentType: application/cloudevents+json
        summary: A warning or decision no longer holds, and must not be acted on.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionClosed
      ActionApplied:
        name: fallow.action.applied
        contentType: application/cloudevents+json
        summary: The reaper has acted.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionApplied
      ActionRefused:
        name: fallow.action.refused
        contentType: application/cloudevents+json
        summary: The reaper has not acted, or not yet.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionRefused
      ActionReverted:
        name: fallow.action.reverted
        contentType: application/cloudevents+json
        summary: Somebody else has undone an action.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionReverted
      ActionRestored:
        name: fallow.action.restored
        contentType: application/cloudevents+json
        summary: Fallow has undone an action, because somebody asked.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionRestored
      ActionServed:
        name: fallow.action.served
        contentType: application/cloudevents+json
        summary: The job that the workload was reclaimed for has started.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionServed
      ActionMissed:
        name: fallow.action.missed
        contentType: application/cloudevents+json
        summary: The job that the workload was reclaimed for has not started, five minutes after its pods have gone.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.actions.v1.json#/$defs/ActionMissed
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: 2592000000
        bindingVersion: 0.5.0
  advice:
    address: '{prefix}.events.advice'
    description: What to change and what that is worth, keyed by the item's id.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      AdviceOpened:
        name: fallow.advice.opened
        contentType: application/cloudevents+json
        summary: A change is advised. The `subject` is the item's id.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.advice.v1.json#/$defs/AdviceOpened
      AdviceUpdated:
        name: fallow.advice.updated
        contentType: application/cloudevents+json
        summary: The item stands, and its change or worth is another. It also comes once a week.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.advice.v1.json#/$defs/AdviceUpdated
      AdviceClosed:
        name: fallow.advice.closed
        contentType: application/cloudevents+json
        summary: The item was taken or dismissed, or its evidence no longer holds.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.advice.v1.json#/$defs/AdviceClosed
      AdviceReviewed:
        name: fallow.advice.reviewed
        contentType: application/cloudevents+json
        summary: It follows each hour's items.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.advice.v1.json#/$defs/AdviceReviewed
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: 2592000000
        bindingVersion: 0.5.0
  budget:
    address: '{prefix}.events.budget'
    description: Budgets that have reached a stated share, or are forecast to be passed, keyed by id.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      BudgetCrossed:
        name: fallow.budget.crossed
        contentType: application/cloudevents+json
        summary: The month's spend has reached a stated share of its budget.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.budget.v1.json#/$defs/BudgetCrossed
      BudgetAtRisk:
        name: fallow.budget.at_risk
        contentType: application/cloudevents+json
        summary: The month's forecast is over its budget.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/events.budget.v1.json#/$defs/BudgetAtRisk
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - compact
        bindingVersion: 0.5.0
  jobs:
    address: '{prefix}.jobs'
    description: GPU jobs that were placed or have ended, keyed by namespace/name.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      JobStarted:
        name: fallow.job.started
        contentType: application/cloudevents+json
        summary: A pod was bound, or a Workload admitted.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/jobs.v1.json#/$defs/JobStarted
      JobEnded:
        name: fallow.job.ended
        contentType: application/cloudevents+json
        summary: A pod has ended, or a Workload has finished or lost its admission.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/jobs.v1.json#/$defs/JobEnded
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: 2592000000
        bindingVersion: 0.5.0
  ledger:
    address: '{prefix}.ledger'
    description: All that the ledger is built from.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      LedgerStatement:
        name: fallow.ledger.statement
        contentType: application/cloudevents+json
        summary: A node's hour, or the part of it so far.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerStatement
      LedgerHour:
        name: fallow.ledger.hour
        contentType: application/cloudevents+json
        summary: It follows the hour's statements, and comes even if there are none.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerHour
      LedgerGap:
        name: fallow.ledger.gap
        contentType: application/cloudevents+json
        summary: A connector is back from an outage. `time` ends the minute in which that began.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerGap
      LedgerNode:
        name: fallow.ledger.node
        contentType: application/cloudevents+json
        summary: A GPU node is new, or its labels have changed.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerNode
      LedgerRemark:
        name: fallow.ledger.remark
        contentType: application/cloudevents+json
        summary: A node has something that its statements do not show, or no longer has.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerRemark
      LedgerEnding:
        name: fallow.ledger.ending
        contentType: application/cloudevents+json
        summary: A GPU pod has ended, or its containers have started over.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerEnding
      LedgerSaving:
        name: fallow.ledger.saving
        contentType: application/cloudevents+json
        summary: An action has freed GPUs, or let a node go.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerSaving
      LedgerCorrection:
        name: fallow.ledger.correction
        contentType: application/cloudevents+json
        summary: A node's hour has another price, or is charged to somebody else.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerCorrection
      LedgerBill:
        name: fallow.ledger.bill
        contentType: application/cloudevents+json
        summary: A bill's lines have been stored.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerBill
      LedgerReconciled:
        name: fallow.ledger.reconciled
        contentType: application/cloudevents+json
        summary: Other bills are in force, or the books have followed them.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerReconciled
      LedgerClose:
        name: fallow.ledger.close
        contentType: application/cloudevents+json
        summary: A month has been closed.
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/ledger.v1.json#/$defs/LedgerClose
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - compact
        bindingVersion: 0.5.0
  dead-letters:
    address: '{prefix}.dead-letters'
    description: Input that can never be valid, with its reason. These are not CloudEvents.
    parameters:
      prefix:
        description: kafka.prefix, which is fallow.CLUSTER by default.
    messages:
      DeadLetter:
        payload:
          schemaFormat: application/schema+json;version=draft-07
          schema:
            $ref: json/dead-letters.v1.json#/$defs/DeadLetter
    bindings:
      kafka:
        partitions: 1
        topicConfiguration:
          cleanup.policy:
          - delete
          retention.ms: 604800000
        bindingVersion: 0.5.0
operations:
  send-idle:
    action: send
    channel:
      $ref: '#/channels/idle'
  send-stranded:
    action: send
    channel:
      $ref: '#/channels/stranded'
  send-consolidation:
    action: send
    channel:
      $ref: '#/channels/consolidation'
  send-actions:
    action: send
    channel:
      $ref: '#/channels/actions'
  send-advice:
    action: send
    channel:
      $ref: '#/channels/advice'
  send-budget:
    action: send
    channel:
      $ref: '#/channels/budget'
  send-jobs:
    action: send
    channel:
      $ref: '#/channels/jobs'
  send-ledger:
    action: send
    channel:
      $ref: '#/channels/ledger'
  send-dead-letters:
    action: send
    channel:
      $ref: '#/channels/dead-letters'
