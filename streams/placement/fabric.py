"""Finds the fabric test that speaks for a set of nodes."""

from collections.abc import Collection, Sequence

from schemas.scheduling import FabricTest
from schemas.stranded import FabricEvidence

_PREFERRED_COLLECTIVE = "all_reduce"  # what training spends its time in, and what vendors quote


def evidence(tests: Sequence[FabricTest], nodes: Collection[str]) -> FabricEvidence:
    """The smallest test that covers the nodes, which is one of exactly these if there is any."""
    wanted = set(nodes)
    test = min((test for test in tests if wanted and _covers(test, wanted)), key=_rank, default=None)
    if test is None:
        return FabricEvidence("untested")
    return FabricEvidence(
        "tested", test.bus_gb_per_second, test.collective or None, len(test.nodes), test.source
    )


def _covers(test: FabricTest, nodes: set[str]) -> bool:
    """nccl-tests cuts a host's name at the first dot. One host still stands for only one node."""
    if len(test.nodes) < len(nodes):
        return False
    tested = set(test.nodes)
    hosts = {node if node in tested else node.partition(".")[0] for node in nodes}
    return len(hosts) == len(nodes) and hosts <= tested


def _rank(test: FabricTest) -> tuple[int, bool, float, str, str]:
    other_collective = test.collective != _PREFERRED_COLLECTIVE
    return len(test.nodes), other_collective, test.bus_gb_per_second, test.collective, test.source
