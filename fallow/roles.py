"""The parts of a running Fallow, each of which can be a process of its own."""

from enum import StrEnum


class Role(StrEnum):
    KUBERNETES = "kubernetes"
    DCGM = "dcgm"
    KARPENTER = "karpenter"
    WORKER = "worker"
    LEDGER = "ledger"
    REAPER = "reaper"
    CHAT = "chat"
    DASHBOARD = "dashboard"


SOURCE_ROLES = frozenset({Role.KUBERNETES, Role.DCGM, Role.KARPENTER})
