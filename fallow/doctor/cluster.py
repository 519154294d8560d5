"""The API server, and one look at the cluster for the checks that need it."""

import asyncio
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import kubernetes_asyncio  # noqa: F401  now, so that loading it does not pass for a slow answer
from msgspec.structs import replace

from common.errors import FallowError
from common.words import counted
from connectors.clock import now_ms
from connectors.kubernetes.api.access import signed_in_as
from connectors.kubernetes.api.client import REQUEST_ERRORS, ApiError, Kubernetes, connect
from connectors.kubernetes.api.watch import list_once
from connectors.kubernetes.api.watcher import DEVICES, PLACES
from connectors.kubernetes.directory import Directory
from connectors.kubernetes.objects import Observation
from connectors.prices import price_book
from fallow.doctor.cards import check_accelerators
from fallow.doctor.checks import Check, ok, reason, sentence, shown, skipped
from fallow.doctor.timeouts import Patience
from fallow.offline.node_listing import GpuNode, survey_nodes
from schemas.records.dead_letters import DeadLetter
from schemas.settings.config import Settings

_WHERE = "kubernetes:\n  kubeconfig: /path/to/kubeconfig\n  context: NAME"


class Look(NamedTuple):
    nodes: list[GpuNode]
    directory: Directory
    is_priced: bool  # false if a rate is broken
    observations: list[Observation]  # of nodes, pods and DRA's objects


async def reach_api(
    settings: Settings, stack: AsyncExitStack, patience: Patience
) -> tuple[Kubernetes | None, Check]:
    """The connection lasts as long as the stack."""
    name, host = "kubernetes", None
    try:
        async with patience.for_an_answer():
            api = await stack.enter_async_context(connect(settings.kubernetes))
            host = shown(api.host)
            await api.get("/api")  # unlike /version, it is not open to those who have not signed in
            version, user = (await api.get("/version"))["gitVersion"], await signed_in_as(api)
    except FallowError as error:
        return None, Check(name, "fault", sentence(error), "In the config:", _WHERE)
    except Exception as error:  # a kubeconfig's plugin, or whatever else is at that address, may do anything
        if host is None:
            summary = f"The kubeconfig or its exec plugin gives no credentials: {reason(error)}."
            remedy = "Sign in until `kubectl auth whoami` works unattended, or name others in the config:"
        elif isinstance(error, ApiError) and error.status in (401, 403):
            summary = f"{host} does not accept the credentials: {reason(error)}."
            remedy = "Renew them until `kubectl auth whoami` works, or name others in the config:"
        else:
            summary = f"Cannot reach {host}: {reason(error)}."
            remedy = "See that `kubectl version` works from here, or name another cluster in the config:"
        return None, Check(name, "fault", summary, remedy, _WHERE)
    known = f", and knows these credentials as {user}" if user else ""
    return api, ok(name, f"{host} runs {version}{known}.")


async def look_at(api: Kubernetes, settings: Settings, patience: Patience) -> tuple[Look | None, list[Check]]:
    letters: list[DeadLetter] = []
    try:
        async with patience.for_the_listing():
            observations = []
            with suppress(ApiError):  # the check of rights tells of that
                observations = await list_once(api, DEVICES, letters.append)
            observations += await list_once(api, PLACES, letters.append)
    except REQUEST_ERRORS as error:
        if isinstance(error, ApiError) and error.status == 403:
            return None, [skipped("nodes", "It needs the right to list nodes and pods.")]
        remedy = "Check the API server's health. If it is only slow, raise --timeout."
        return None, [Check("nodes", "fault", f"Cannot list nodes and pods: {reason(error)}.", remedy)]

    directory, is_priced = Directory(), True
    for observation in observations:
        directory.see(observation)
    try:
        price_book(settings)
    except FallowError:  # the check of the config tells of that
        settings, is_priced = replace(settings, prices=[], rate_cards=[]), False
    nodes, hosts = survey_nodes(observations, settings, now_ms())
    return Look(nodes, directory, is_priced, observations), [
        _found(nodes),
        *check_accelerators(hosts),
        *_unreadable(letters),
    ]


async def awaited(look: Future[Look | None], patience: Patience) -> Look | None:
    """For a check in another thread."""
    with suppress(TimeoutError):
        async with patience.for_the_listing():
            return await asyncio.wrap_future(look)
    return None


def _found(nodes: list[GpuNode]) -> Check:
    if not nodes:
        return Check(
            "nodes",
            "warning",
            "No node has NVIDIA or AMD GPUs, so there is nothing to account for.",
            "Unless the GPU pool is scaled to zero, check kubernetes.context, and that the GPUs' device "
            "plugin or DRA driver runs.",
        )
    cards, pods = sum(node.record.cards for node in nodes), sum(len(node.pods) for node in nodes)
    guessed = sum(node.record.is_guess for node in nodes)
    return ok(
        "nodes",
        f"Found {counted(cards, 'GPU')} on {counted(len(nodes), 'node')}, and {counted(pods, 'GPU pod')}."
        + f" On {counted(guessed, 'node')} the count is a guess, unless the exporter settles it."
        * bool(guessed),
    )


def _unreadable(letters: list[DeadLetter]) -> list[Check]:
    summary = f"Fallow cannot read {counted(len(letters), 'object')}, and leaves that out. The first:"
    reasons = [letter.reason for letter in letters]
    return [
        Check("nodes.objects", "warning", f"{summary} {first}", "Correct that field.", subjects=reasons)
        for first in reasons[:1]
    ]
