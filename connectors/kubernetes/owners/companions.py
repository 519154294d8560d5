"""The pods that hold no GPU but would stop with those that do, such as a Ray head or an MPI launcher."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from common.times import LATEST_MS
from connectors.kubernetes.objects import PodObject
from connectors.kubernetes.owners.chain import Key, Owners
from connectors.kubernetes.owners.ownership import Marks, OwnershipResolver


@dataclass(slots=True)
class _Companion:
    pod: PodObject
    chain: Sequence[Key] = ()
    marks: Marks | None = None  # until a GPU pod asks, which for most pods none ever does


class Companions:
    def __init__(self, owners: Owners, resolver: OwnershipResolver) -> None:
        self._owners = owners
        self._resolver = resolver
        # By namespace and any owner, then by name. The namespace counts as an owner of them all.
        self._under: dict[tuple[str, Key], dict[str, _Companion]] = {}

    def see(self, pod: PodObject, *, deleted: bool, holds_gpus: bool) -> list[Key]:
        """Returns the owners whose GPU pods may have other marks now."""
        namespace = pod.metadata.namespace
        known = self._under.get((namespace, ("Namespace", namespace)), {}).get(pod.metadata.name)
        is_other = known and known.pod.metadata.uid != pod.metadata.uid
        if known and is_other and (deleted or (pod.created_ms or LATEST_MS) < (known.pod.created_ms or 0)):
            return []  # late news of the name's last owner
        has_owner = pod.controller is not None and pod.controller.kind != "DaemonSet"
        if deleted or holds_gpus or pod.has_finished or not has_owner:
            return self._change(known, (), None) if known else []
        known = known or _Companion(pod)
        known.pod = pod
        return self._renew(known)

    def refresh(self, namespace: str, key: Key) -> list[Key]:
        """After a change to this owner. Returns as `see` does."""
        members = list(self._under.get((namespace, key), {}).values())
        return list(dict.fromkeys(owner for each in members for owner in self._renew(each)))

    def marks_under(self, namespace: str, key: Key) -> list[Marks]:
        """Sorted, so that the order in which the pods were seen changes nothing."""
        if not (members := self._under.get((namespace, key))):
            return []
        counts: Counter[Marks] = Counter()
        for each in members.values():
            each.marks = each.marks or self._resolver.marks(each.pod)
            counts[each.marks] += 1
        return [marks for marks in sorted(counts, key=repr) for _ in range(counts[marks])]

    def _renew(self, known: _Companion) -> list[Key]:
        namespace = known.pod.metadata.namespace
        chain = [("Namespace", namespace), *self._owners.chain(known.pod)]
        eldest = next(iter(self._under.get((namespace, chain[-1]), {}).values()), known)
        marks = self._resolver.marks(known.pod) if known.marks or eldest.marks else None
        if marks and (chain, marks) == (known.chain, known.marks):
            return []
        return self._change(known, chain, marks)

    def _change(self, known: _Companion, chain: Sequence[Key], marks: Marks | None) -> list[Key]:
        before = self._swayed_by(known)
        self._file_under(known, chain)
        known.marks = marks
        return list(dict.fromkeys([*before, *self._swayed_by(known)]))

    def _swayed_by(self, known: _Companion) -> Sequence[Key]:
        """The owners whose marks would differ without it. One more of many like workers changes none."""
        marks, chain = known.marks, known.chain
        if not chain or marks == Marks():
            return ()
        if marks and not marks.budgets:  # a budget counts every pod
            others = self._under[known.pod.metadata.namespace, chain[-1]].values()
            if any(each is not known and (each.marks, each.chain) == (marks, chain) for each in others):
                return ()
        return chain[1:]

    def _file_under(self, known: _Companion, chain: Sequence[Key]) -> None:
        if chain == known.chain:
            return
        namespace, name = known.pod.metadata.namespace, known.pod.metadata.name
        for key in known.chain:
            del self._under[namespace, key][name]
            if not self._under[namespace, key]:
                del self._under[namespace, key]
        for key in chain:
            self._under.setdefault((namespace, key), {})[name] = known
        known.chain = chain
