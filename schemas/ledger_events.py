"""Events of the ledger topic, from which the whole ledger can be rebuilt."""

import hashlib

import msgspec

from schemas.cloudevents import CloudEvent
from schemas.ledger import ClosePart, Correction, Ending, Gap, Hour, NodeLabels, Saving, Statement

CLOSE_KEY_PREFIX = "close/"


class LedgerStatement(CloudEvent, tag="fallow.ledger.statement"):
    """A node's hour, or the part of it so far."""

    data: Statement


class LedgerHour(CloudEvent, tag="fallow.ledger.hour"):
    """It follows the hour's statements, and comes even if there are none."""

    data: Hour


class LedgerGap(CloudEvent, tag="fallow.ledger.gap"):
    """A connector is back from an outage. `time` ends the minute in which that began."""

    data: Gap


class LedgerNode(CloudEvent, tag="fallow.ledger.node"):
    """A GPU node is new, or its labels have changed."""

    data: NodeLabels


class LedgerEnding(CloudEvent, tag="fallow.ledger.ending"):
    """A GPU pod has ended, or its containers have started over."""

    data: Ending


class LedgerSaving(CloudEvent, tag="fallow.ledger.saving"):
    """An action has freed GPUs, or let a node go."""

    data: Saving


class LedgerCorrection(CloudEvent, tag="fallow.ledger.correction"):
    """A node's hour has another price, or is charged to somebody else."""

    data: Correction


class LedgerClose(CloudEvent, tag="fallow.ledger.close"):
    """A month has been closed."""

    data: ClosePart


LedgerEvent = (
    LedgerStatement
    | LedgerHour
    | LedgerGap
    | LedgerNode
    | LedgerEnding
    | LedgerSaving
    | LedgerCorrection
    | LedgerClose
)


def digest_of(statement: Statement) -> str:
    return hashlib.sha256(msgspec.json.encode([statement.capacity, statement.entries])).hexdigest()[:16]


def ledger_key(event: LedgerEvent) -> str:
    """The topic is compacted, so only a repeat, or the next provisional statement, may share a key."""
    match event:
        case LedgerStatement(data=statement) if statement.provisional:
            return f"provisional/{statement.node}"
        case LedgerStatement(data=statement):
            return f"{statement.id}/{digest_of(statement)}"
        case LedgerClose():
            return f"{CLOSE_KEY_PREFIX}{event.id}"
    return event.id
