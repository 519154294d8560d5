"""Volcano's HyperNodes are a tree of objects. Placement goes by node labels, so each tier becomes one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import field

from connectors.kubernetes.gangs.terms import Count, GangObject
from connectors.kubernetes.karpenter.objects import LabelSelector
from connectors.kubernetes.needs import selector_from
from connectors.kubernetes.objects import Object, Part
from schemas.records.scheduling import Selector, selector_of, selects

_TIER = "topology.volcano.sh/tier-"


class ExactMatch(Part):
    name: str = ""


class RegexMatch(Part):
    pattern: str = ""


class MemberSelector(Part):
    exact_match: ExactMatch | None = None
    regex_match: RegexMatch | None = None
    label_match: LabelSelector | None = None


class Member(Part):
    type: str = ""
    selector: MemberSelector = field(default_factory=MemberSelector)


class HyperNodeSpec(Part):
    tier: Count = 0
    tier_name: str = ""
    members: list[Member] = []


class HyperNodeObject(GangObject):
    scheduler = "volcano"
    spec: HyperNodeSpec = field(default_factory=HyperNodeSpec)

    def check(self) -> None:
        try:
            _Members(self.spec)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"a member's regexMatch.pattern cannot be read: {error}") from error


def selector_in(chosen: LabelSelector) -> Selector:
    return selector_of(chosen.match_labels) + selector_from(chosen.match_expressions)


class _Members:
    def __init__(self, spec: HyperNodeSpec) -> None:
        self.spec = spec
        nodes = [each.selector for each in spec.members if each.type == "Node"]
        below = [each.selector for each in spec.members if each.type == "HyperNode"]
        self.children = {each.exact_match.name for each in below if each.exact_match}
        self.named = {each.exact_match.name for each in nodes if each.exact_match}
        self.patterns = [re.compile(each.regex_match.pattern) for each in nodes if each.regex_match]
        # To Volcano, an empty selector selects no node.
        self.selectors = list(filter(None, (selector_in(s.label_match) for s in nodes if s.label_match)))

    def has(self, node: str, labels: dict[str, str]) -> bool:
        return (
            node in self.named
            or any(pattern.search(node) for pattern in self.patterns)
            or any(selects(selector, labels) for selector in self.selectors)
        )


class HyperNodes:
    def __init__(self) -> None:
        self._members: dict[str, _Members] = {}
        self._parents: dict[str, set[str]] = defaultdict(set)
        self._tiers: Counter[int] = Counter()
        self._nodes: dict[str, dict[str, str]] = {}  # their labels
        self._homes: dict[str, set[str]] = defaultdict(set)  # by node, the HyperNodes that select it
        self._held: dict[str, set[str]] = defaultdict(set)  # and the other way round

    def __bool__(self) -> bool:
        return bool(self._members)

    def see_node(self, node: Object, *, deleted: bool) -> None:
        name, labels = node.metadata.name, node.metadata.labels
        if not deleted and self._nodes.get(name) == labels:
            return
        self._nodes.pop(name, None)
        for home in self._homes.pop(name, ()):
            self._held[home].discard(name)
        if not deleted:
            self._nodes[name] = labels
            for home in (home for home, members in self._members.items() if members.has(name, labels)):
                self._join(name, home)

    def see(self, obj: HyperNodeObject, *, deleted: bool) -> set[str]:
        """Returns the nodes whose labels may have changed."""
        name, tiers = obj.metadata.name, set(self._tiers)
        if not deleted and name in self._members and self._members[name].spec == obj.spec:
            return set()
        nodes = self._under(name)
        if earlier := self._members.pop(name, None):
            self._tiers -= Counter([earlier.spec.tier])
            for child in earlier.children:
                self._parents[child].discard(name)
            for node in self._held.pop(name, ()):
                self._homes[node].discard(name)
        if not deleted:
            members = self._members[name] = _Members(obj.spec)
            self._tiers[obj.spec.tier] += 1
            for child in members.children:
                self._parents[child].add(name)
            for node in self._nodes if members.patterns or members.selectors else members.named:
                if node in self._nodes and members.has(node, self._nodes[node]):
                    self._join(node, name)
        return nodes | self._under(name) if tiers == set(self._tiers) else set(self._nodes)

    def labels_of(self, node: str) -> dict[str, str]:
        """A tier's label names the widest HyperNode above the node that is of that tier or a lower one."""
        above = sorted((self._members[name].spec.tier, name) for name in self._above(node))
        return {f"{_TIER}{tier}": name for tier in self._tiers for own, name in above if own <= tier}

    def tiers(self) -> set[tuple[int, str]]:
        """Each with its name."""
        return {(each.spec.tier, each.spec.tier_name) for each in self._members.values()}

    def level(self, highest_tier: int) -> str:
        """Empty above the highest tier, where the scheduler puts a root that has every node."""
        if highest_tier > max(self._tiers, default=0):
            return ""
        return f"{_TIER}{max((each for each in self._tiers if each <= highest_tier), default=highest_tier)}"

    def path(self, levels: set[str]) -> tuple[str, ...]:
        return tuple(sorted(filter(None, levels), key=lambda level: -int(level.removeprefix(_TIER))))

    def _join(self, node: str, home: str) -> None:
        self._homes[node].add(home)
        self._held[home].add(node)

    def _above(self, node: str) -> Iterator[str]:
        seen, unseen = set(), list(self._homes.get(node, ()))
        while unseen:
            if (name := unseen.pop()) not in seen:
                seen.add(name)
                unseen += self._parents.get(name, ())
                yield name

    def _under(self, name: str) -> set[str]:
        nodes: set[str] = set()
        seen, unseen = set(), [name]
        while unseen:
            if (name := unseen.pop()) not in seen and name in self._members:
                seen.add(name)
                nodes.update(self._held.get(name, ()))
                unseen += self._members[name].children
        return nodes
