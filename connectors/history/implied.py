"""Gives a node the labels that it must have had: its instance type, region, purchase and cards' model."""

import re
from typing import Any

from common.errors import FallowError
from common.words import first_few
from connectors.clouds.instance_types import HYPERPOD_PREFIX, model_words, types_like
from connectors.clouds.list_prices import N1_CARDS, N1_GB_PER_VCPU, listed_regions
from connectors.dcgm.vendors.nvidia import NVIDIA
from connectors.history.kinds import CAPACITY, TAINT
from connectors.history.machines import CAPACITY_TYPE, REGION, TYPE, Machine, Machines
from connectors.history.opencost import COST
from connectors.history.state import Fact
from connectors.prices.estimates import EXPORTER_MODEL, OPENCOST_PRICE, product_label
from connectors.prices.labels import TRAITS, capacity_type, purchase_of
from schemas.records.scheduling import GPU, HOSTNAME

IMPLIED = "implied"  # the slot of what is implied, and its key in a node's document

_CLOUDS = {"aws": "aws", "gce": "gcp", "azure": "azure"}  # by the provider ID's scheme
_ZONE = TRAITS["zone"][0]
_PLACES = (
    re.compile(r"aws:///(?P<zone>(?P<region>[a-z]+(-[a-z]+)+-\d+)[a-z0-9-]+)/"),
    re.compile(r"gce://[^/]*/(?P<zone>(?P<region>[a-z]+-[a-z]+\d+)-[a-z]+)/"),
    # Unless it was named by hand, AKS's group for its nodes ends in their region.
    re.compile(r"azure://.*/resourcegroups/[^/]*_(?P<region>[a-z0-9]+)/"),
)
_MEMORY_SEEN = 0.9  # the kernel keeps a few percent of a machine's memory from the kubelet


class Implied:
    """Call `add_facts` once the machines' cards are found, and then `fill` on each watch event."""

    def __init__(self, machines: Machines, *, opencost: bool) -> None:
        self.label_keys: set[str] = set()  # that some node was given
        self._machines = machines.all
        self._opencost = opencost
        self._has_opencost = any(each.prices for each in machines.all)
        self._guessed: dict[str, str] = {}  # instance types, by node
        self._unsure: dict[str, None] = {}  # GPU nodes in a cloud, of which nothing says how they were bought
        if opencost and not self._has_opencost:
            raise FallowError(f"--opencost: Prometheus has no {COST} for any node. Check that it is scraped.")

    def add_facts(self) -> None:
        for machine in self._machines:
            labels = _labels(machine)
            if TYPE not in labels and (kind := _likely_type(machine)):
                labels[TYPE] = self._guessed[machine.name] = kind
            is_hyperpod = "/sagemaker/" in machine.provider_id or machine.name.startswith("hyperpod-")
            if TYPE in labels and is_hyperpod:
                labels[TYPE] = HYPERPOD_PREFIX + labels[TYPE].removeprefix(HYPERPOD_PREFIX)
            versions = {machine.since_ms: labels}
            for number, (time_ms, price) in enumerate(sorted(machine.prices) if self._opencost else ()):
                # OpenCost takes a few minutes to notice a node, so its first price holds from the start.
                if seen_ms := machine.life.first_seen_ms(time_ms if number else machine.since_ms):
                    versions[seen_ms] = labels | {OPENCOST_PRICE: str(price)}
            facts = [Fact(time_ms, (IMPLIED, "labels"), each, 1) for time_ms, each in versions.items()]
            machine.life.facts += [
                *facts,
                Fact(machine.since_ms, (IMPLIED, "annotations"), machine.annotations, 1),
            ]

    def fill(self, event: dict[str, Any]) -> dict[str, Any]:
        """A label of the node's own wins, also over another key for the same thing."""
        if IMPLIED not in (node := event["object"]):
            return event
        own, name = node["metadata"]["labels"], node["metadata"]["name"]
        said = {key for keys in TRAITS.values() if not own.keys().isdisjoint(keys) for key in keys}
        labels = {key: text for key, text in node[IMPLIED].get("labels", {}).items() if key not in said} | own
        self.label_keys.update(labels)
        if TYPE in said:
            self._guessed.pop(name, None)
        elif TYPE in labels and EXPORTER_MODEL in labels and not capacity_type(labels):
            self._unsure[name] = None
        rest = {key: part for key, part in node.items() if key != IMPLIED}
        annotations = node[IMPLIED].get("annotations", {}) | node["metadata"]["annotations"]
        metadata = node["metadata"] | {"labels": labels, "annotations": annotations}
        return event | {"object": rest | {"metadata": metadata}}

    def notes(self) -> list[str]:
        notes = []
        if guessed := [f"{name} ({kind})" for name, kind in sorted(self._guessed.items())]:
            notes.append(f"Instance types worked out from the cards and CPUs: {first_few(guessed, 3)}.")
        if self._unsure:
            notes.append(
                f"Taken as on demand, since no label says whether they were spot: "
                f"{first_few(sorted(self._unsure), 3)}."
            )
        if self._has_opencost and not self._opencost:
            notes.append(
                "Prometheus has OpenCost's prices. To take those before list prices, add --opencost."
            )
        return notes


def _labels(machine: Machine) -> dict[str, str]:
    labels = {HOSTNAME: machine.name, **_place(machine.provider_id), **machine.labels}
    taints = (fact for fact in machine.life.of(TAINT) if machine.since_ms <= fact.time_ms < machine.until_ms)
    # AKS marks its spot nodes with a taint that is like their label, and so may GKE.
    if any(fact.value and purchase_of({fact.slot[1]: fact.slot[2]}) == "spot" for fact in taints):
        labels[CAPACITY_TYPE] = "spot"
    if model := machine.model:
        labels[EXPORTER_MODEL] = model
        if all(series.vendor == NVIDIA.name for series, _ in machine.cards.values()):
            labels[f"{GPU}.product"] = product_label(model)
    return labels


def _place(provider_id: str) -> dict[str, str]:
    found = next((match.groupdict() for each in _PLACES if (match := each.match(provider_id.lower()))), {})
    if "zone" in found:
        return {REGION: found["region"], _ZONE: found["zone"]}
    return {REGION: found["region"]} if found.get("region") in listed_regions() else {}


def _likely_type(machine: Machine) -> str:
    """The cloud's only, or most usual, type with such cards and as many CPUs."""
    cloud, vcpus = _CLOUDS.get(machine.provider_id.partition(":")[0], ""), round(_capacity(machine, "cpu"))
    if types := types_like(cloud, machine.model, len(machine.cards), vcpus):
        return types[0].name
    gib = _capacity(machine, "memory") / 2**30
    if cloud != "gcp" or not (vcpus and gib) or model_words(machine.model).isdisjoint(N1_CARDS):
        return ""
    for family, gb_per_vcpu in N1_GB_PER_VCPU.items():
        if _MEMORY_SEEN <= gib / (vcpus * float(gb_per_vcpu)) <= 1:
            return f"n1-{family}-{vcpus}"
    return f"custom-{vcpus}-{round(gib * 4 + 0.5) * 256}"


def _capacity(machine: Machine, resource: str) -> float:
    facts = (fact for fact in machine.life.of(CAPACITY) if fact.slot[1] == resource and fact.value)
    amounts = [(fact.time_ms, fact.value) for fact in facts if fact.time_ms < machine.until_ms]
    return max(amounts, default=(0, 0))[1]
