"""Works out which machine a Node, a NodeClaim or a log line is about. Any of the three may be missing.

Names are reused, and news can come after its node has gone, so a name has a list of lives.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain, zip_longest

from msgspec import Struct

from common.times import DAY_MS, HOUR_MS, SECOND_MS
from schemas.records.karpenter import KarpenterLine
from schemas.records.objects import BoundPod, NodeClaim, NodeInfo, Removed
from schemas.records.scheduling import is_gpu
from streams.cluster.state import Cluster, Transition
from streams.folds.consolidation.machines import Known, KnownClaim, Machine

# Objects are dated to the second, and by another clock than the log's.
SKEW_MS = 5 * SECOND_MS
# How long what is over can still explain late news.
LINGER_MS = 2 * HOUR_MS
# A node that only the log told of may have lost its deletion line. By default it has expired by now.
_UNHEARD_OF_MS = 31 * DAY_MS
_DELETIONS = ("node_deleted", "nodeclaim_deleted")


class NodeIdentities(Struct, dict=True):
    lives: dict[str, list[Machine]] = {}  # by node name, oldest first
    claims: dict[str, KnownClaim] = {}

    def machines(self) -> Iterator[Machine]:
        return chain.from_iterable(self.lives.values())

    def take_changed(self) -> set[str]:
        """The names that a claim, a line or forgetting has had a bearing on, since this was last called."""
        changed = self._changed.copy()
        self._changed.clear()
        return changed

    def going(self) -> list[Machine]:
        """Those that are going or gone, and those that an autoscaler has lately tried to remove."""
        return [each for each in self.machines() if each.attempts or each.leaving_ms or each.gone_ms]

    def living(self, name: str) -> Machine | None:
        lives = self.lives.get(name)
        return lives[-1] if lives and not lives[-1].gone_ms else None

    def with_uid(self, name: str, uid: str) -> Machine | None:
        return next((machine for machine in reversed(self.lives.get(name, ())) if machine.uid == uid), None)

    def of_claim(self, name: str) -> Machine | None:
        lives = self.lives.get(self.claims[name].node, ()) if name in self.claims else ()
        return next((machine for machine in reversed(lives) if machine.claim == name), None)

    def claim_named(self, name: str, mentioned_ms: int) -> KnownClaim:
        claim = self.claims.setdefault(name, KnownClaim(name=name))
        claim.mentioned_ms = max(claim.mentioned_ms, mentioned_ms)
        return claim

    def find(self, name: str, at_ms: int, claim: str = "") -> Machine | None:
        """The machine that had the name at that time, unless the claim says otherwise."""
        if (machine := self.of_claim(claim)) and name in ("", machine.name):
            return machine
        lives = [each for each in reversed(self.lives.get(name, ())) if each.named_ms <= at_ms + SKEW_MS]
        return min(lives, key=lambda each: bool(claim and each.claim), default=None)

    def follow(self, transition: Transition) -> None:
        thing, cause = transition.after or transition.before, transition.cause
        at_ms = (cause.ended_ms if isinstance(cause, Removed) else 0) or cause.time_ms
        match thing:
            case BoundPod():
                if thing.is_daemon or not (machine := self.living(thing.node)):
                    return
                if transition.before is None:
                    machine.pod_came_ms = max(machine.pod_came_ms, min(thing.bound_ms or at_ms, at_ms))
                elif transition.after is None:
                    machine.pod_went_ms = max(machine.pod_went_ms, at_ms)
            case NodeInfo() if transition.after:
                self._see_host(thing)
            case NodeInfo() if machine := self.with_uid(thing.name, thing.uid):
                machine.gone_ms = at_ms
            case NodeClaim() if transition.after:
                self._see_claim(thing)
            case NodeClaim() if machine := self.of_claim(thing.name):
                self._infer_gone(machine, at_ms)

    def link_claims(self, cluster: Cluster) -> None:
        """Joins claims to their nodes, by name or by provider id."""
        loose = [claim for claim in self.claims.values() if not claim.linked]
        by_provider_id = {each.provider_id: each for each in self.machines() if each.uid} if loose else {}
        for claim in loose:
            machine = by_provider_id.get(claim.provider_id) if claim.provider_id else None
            if machine is None and claim.node and claim.name in cluster.node_claims:
                machine = self.find(claim.node, claim.mentioned_ms)
                if machine is None or 0 < machine.gone_ms <= claim.created_ms:
                    machine = self._begin(claim.node, claim.created_ms)
            if machine and machine.claim not in cluster.node_claims:
                self._link(machine, claim)

    def read(self, line: KarpenterLine) -> list[Machine]:
        """Takes in what the line says of its nodes and claims. Returns its nodes."""
        machines = []
        for index, (name, claim_name) in enumerate(zip_longest(line.nodes or (), line.nodeclaims or ())):
            told = _told_by(line, index)
            machine = self._named_by(line, name or "", claim_name or "")
            if claim_name:
                claim = self._read_claim(claim_name, line, told)
                if machine and machine.claim in ("", claim_name):
                    self._link(machine, claim)
            if machine:
                machine.fill_from(told)
                machine.mentioned_ms = line.time_ms
                machines.append(machine)
                self._changed.add(machine.name)
        if line.kind in _DELETIONS:
            for machine in machines if line.nodes or line.nodeclaims else self._only_one_going():
                self._infer_gone(machine, line.logged_ms)
        return machines

    def forget(self, cluster: Cluster, now_ms: int) -> None:
        def matters(machine: Machine) -> bool:
            if machine.gone_ms:
                return now_ms < max(machine.gone_ms, machine.mentioned_ms) + LINGER_MS
            exists = machine.uid or machine.claim in cluster.node_claims
            return bool(exists) or now_ms < machine.mentioned_ms + _UNHEARD_OF_MS

        for name in {machine.name for machine in self.machines() if not matters(machine)}:
            self._changed.add(name)
            self.lives[name] = list(filter(matters, self.lives[name]))
            if not self.lives[name]:
                del self.lives[name]
        self.claims = {
            name: claim
            for name, claim in self.claims.items()
            if name in cluster.node_claims or self.of_claim(name) or now_ms < claim.mentioned_ms + LINGER_MS
        }
        for machine in self.machines():
            while machine.attempts and 0 < machine.attempts[0].failed_ms < now_ms - LINGER_MS:
                del machine.attempts[0]

    @cached_property
    def _changed(self) -> set[str]:
        return set()

    def _infer_gone(self, machine: Machine, at_ms: int) -> None:
        """Where there is a Node, only its deletion counts."""
        self._changed.add(machine.name)
        machine.leaving_ms = machine.leaving_ms or at_ms
        if not machine.uid:
            machine.gone_ms = machine.gone_ms or at_ms

    def _begin(self, name: str, named_ms: int) -> Machine:
        self._changed.add(name)
        if earlier := self.living(name):
            earlier.gone_ms = named_ms
        machine = Machine(name=name, named_ms=named_ms, mentioned_ms=named_ms)
        self.lives.setdefault(name, []).append(machine)
        return machine

    def _see_host(self, host: NodeInfo) -> None:
        machine, created_ms = self.living(host.name), host.created_ms or host.time_ms
        if machine is None or machine.uid not in ("", host.uid) or _went_before(machine, created_ms):
            machine = self._begin(host.name, created_ms)
        machine.uid, machine.created_ms, machine.price = host.uid, host.created_ms, host.price
        machine.named_ms = min(machine.named_ms, host.created_ms) if host.created_ms else machine.named_ms
        machine.fill_from(_labelled(host.name, host.labels, host.provider_id))
        machine.group = host.group.name if host.group else ""
        machine.cards = host.cards or machine.cards or 0

    def _see_claim(self, seen: NodeClaim) -> None:
        told = _labelled(seen.name, seen.labels, seen.provider_id)
        claim = self.claim_named(seen.name, seen.time_ms)
        claim.price = seen.price or claim.price
        if seen.room:
            claim.cards = sum(units for resource, units in seen.room.items() if is_gpu(resource))
        claim.fill_from(told)
        claim.node, claim.expires_ms = claim.node or seen.node, seen.expires_ms or 0
        claim.created_ms = seen.created_ms or claim.created_ms
        if machine := self.of_claim(claim.name):
            self._link(machine, claim)

    def _read_claim(self, name: str, line: KarpenterLine, told: Known) -> KnownClaim:
        claim = self.claim_named(name, line.time_ms)
        claim.fill_from(told)
        if line.kind in ("created", "launched"):
            claim.created_ms = claim.created_ms or line.logged_ms
        if line.kind == "created":
            claim.reconcile_id, claim.is_replacement = line.reconcile_id or "", line.is_replacement
        return claim

    def _link(self, machine: Machine, claim: KnownClaim) -> None:
        self._changed.add(machine.name)
        machine.claim, claim.node, claim.linked = claim.name, machine.name, True
        machine.expires_ms = claim.expires_ms
        machine.fill_from(claim)

    def _named_by(self, line: KarpenterLine, name: str, claim: str) -> Machine | None:
        # Karpenter decides on the node that has the name now, whichever had that claim before.
        machine = self.find(name, line.logged_ms, "" if name and line.kind == "disruption" else claim)
        if machine and line.kind in _DELETIONS and not machine.is_going:
            machine = self._just_gone(machine, claim) or machine
        if not name or (machine is None and name in self.lives):
            return machine
        if machine is None:
            machine = self._begin(name, 0)
        elif _is_another(machine, line, claim) and machine is self.lives[name][-1]:
            machine = self._begin(name, line.logged_ms)
        if line.kind == "registered":
            machine.created_ms = machine.created_ms or line.logged_ms
        return machine

    def _just_gone(self, machine: Machine, claim: str) -> Machine | None:
        """A deletion line can come after the name has passed to a machine that shows no sign of going."""
        if claim and claim == machine.claim:
            return None
        gone = (each for each in reversed(self.lives[machine.name]) if each.gone_ms)
        return next((each for each in gone if not (claim and each.claim)), None) if machine.uid else None

    def _only_one_going(self) -> list[Machine]:
        """A log that was cut down to times and messages does not say which node was deleted."""
        going = [each for each in self.machines() if each.open_attempt and not each.gone_ms]
        return going if len(going) == 1 else []


def _went_before(machine: Machine, created_ms: int) -> bool:
    """Karpenter was removing it before this Node was created, so it is an earlier one of that name."""
    going_ms = machine.open_attempt.started_ms if machine.open_attempt else machine.leaving_ms
    return not machine.uid and 0 < going_ms < created_ms - SKEW_MS


def _is_another(machine: Machine, line: KarpenterLine, claim: str) -> bool:
    """Whether the line is about a later node of the same name. Its Node would have come before a decision."""
    if claim and claim == machine.claim:
        return False
    is_over = 0 < machine.gone_ms < line.logged_ms
    if line.kind == "registered":
        return is_over or _went_before(machine, line.logged_ms) or bool(not machine.uid and machine.claim)
    return (
        line.kind == "disruption"
        and is_over
        and not machine.uid
        and any(attempt.decided_ms for attempt in machine.attempts)
    )


def _labelled(name: str, labels: dict[str, str], provider_id: str) -> Known:
    return Known(
        name=name,
        pool=labels.get("karpenter.sh/nodepool", ""),
        instance_type=labels.get("node.kubernetes.io/instance-type", ""),
        capacity_type=labels.get("karpenter.sh/capacity-type", ""),
        provider_id=provider_id,
    )


def _told_by(line: KarpenterLine, index: int) -> Known:
    pools = line.nodepools or []
    told = Known(name="", pool=pools[0] if len(pools) == 1 else "", provider_id=line.provider_id or "")
    if line.instances and index < len(line.instances):
        instance = line.instances[index]
        told.instance_type, told.capacity_type = instance.type, instance.capacity_type
        told.cards, told.price = instance.cards, instance.price
    return told
