"""A pod's spec, as what it needs of a node."""

from collections.abc import Iterable, Iterator
from typing import get_args

from msgspec.structs import replace

from connectors.kubernetes.objects import Affinity, Expression, PodSpec
from connectors.kubernetes.requests import effective_requests
from connectors.kubernetes.sharing.registers import layer_of
from schemas.records.scheduling import (
    NODE_NAME,
    TOLERATION_OPERATORS,
    Needs,
    Operator,
    Requirement,
    Selector,
    selector_of,
)

_DEFAULT_SCHEDULERS = ("", "default-scheduler")
_NO_AFFINITY = Affinity()
_OPERATORS: dict[str, Operator] = {name: name for name in get_args(Operator)}

Claimed = tuple[dict[str, int], tuple[str, ...]]  # GPU units through DRA, and what is not modelled of them


def needs_of(spec: PodSpec, claimed: Claimed = ({}, ())) -> Needs:
    affinity, requests, terms = spec.affinity or _NO_AFFINITY, effective_requests(spec), None
    if affinity.node_affinity and (required := affinity.node_affinity.required):
        # A term with nothing in it matches no node.
        terms = tuple(
            selector_from(term.match_expressions)
            + selector_from(replace(each, key=NODE_NAME) for each in term.match_fields)
            for term in required.node_selector_terms
            if term.match_expressions or term.match_fields
        )
    needs = Needs(
        requests=requests | claimed[0] | {"pods": 1},
        selector=selector_of(spec.node_selector),
        affinity=terms,
        tolerations=tuple(spec.tolerations),
        unmodelled=(*_unmodelled(spec, affinity), *claimed[1]),
    )
    layer = layer_of(requests.__contains__, spec.scheduler_name)
    return under_layer(needs, layer.name) if layer else needs


def under_layer(needs: Needs, layer: str) -> Needs:
    if needs.layer or not layer:
        return needs
    words = f"the fit of a share of a GPU, which {layer} decides"
    return replace(needs, layer=layer, unmodelled=(*needs.unmodelled, words))


def selector_from(expressions: Iterable[Expression]) -> Selector:
    """One with an unknown operator is left out, so the selector may match too much but never too little."""
    return tuple(
        Requirement(each.key, _OPERATORS[each.operator], tuple(each.values))
        for each in expressions
        if each.operator in _OPERATORS
    )


def _unmodelled(spec: PodSpec, affinity: Affinity) -> Iterator[str]:
    required = affinity.node_affinity.required if affinity.node_affinity else None
    terms = required.node_selector_terms if required else []
    used = {each.operator for term in terms for each in term.match_expressions + term.match_fields}
    for operator in sorted(used.difference(_OPERATORS)):
        yield f"node affinity with the operator {operator}"
    for operator in sorted({each.operator for each in spec.tolerations}.difference(TOLERATION_OPERATORS)):
        yield f"a toleration with the operator {operator}"
    if affinity.pod_affinity and affinity.pod_affinity.required:
        yield "pod affinity"
    if affinity.pod_anti_affinity and affinity.pod_anti_affinity.required:
        yield "pod anti-affinity"
    if any(each.when_unsatisfiable != "ScheduleAnyway" for each in spec.topology_spread_constraints):
        yield "topology spread constraints"
    if any(
        port.host_port for container in spec.init_containers + spec.containers for port in container.ports
    ):
        yield "host ports"
    if any(volume.persistent_volume_claim or volume.ephemeral for volume in spec.volumes):
        yield "persistent volumes"
    if spec.scheduler_name not in _DEFAULT_SCHEDULERS:
        yield f"the rules of scheduler {spec.scheduler_name}"
