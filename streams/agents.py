"""The Faust app: an agent and a table for each of the three folds.

`track_pod_utilisation` keeps each pod's `UtilisationWindow` in the table `pod_utilisation`. The tables are
not Faust's windowed ones, which expire by the wall clock: a late source or a restart would then change the
findings. A window here closes once every input's watermark has passed it, and a table holds checkpoints.
"""

import asyncio
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import faust
from faust.types import TP

from common.bus import Bus
from schemas.settings.config import KafkaSettings
from schemas.topics import Topics
from streams.runtime.faust_worker import Worker
from streams.runtime.stage import ConsolidationStage, FleetStage, NodeStage, Stage
from streams.runtime.stalls import StallNotices

_LOOK_SECONDS = 5  # for what wakes nobody, such as a crash inside Faust
_STOP_SECONDS = 15
# A message is a batch of records, which its stage decodes.
_RAW: dict[str, Any] = {"key_type": bytes, "value_type": bytes}

TABLES = {"pod_utilisation": NodeStage, "fleet": FleetStage, "consolidation": ConsolidationStage}


def _declare_tables(app: faust.App, topics: Topics) -> None:
    for name, stage in TABLES.items():
        _, changelog, partitions = stage.wiring(topics)
        topic = app.topic(changelog, partitions=partitions, acks=False, allow_empty=True, **_RAW)
        app.Table(name, changelog_topic=topic, partitions=partitions, **_RAW)


def _declare_agents(app: faust.App, topics: Topics, worker: Worker) -> None:
    def inputs_of(stage: type[Stage]) -> faust.TopicT:
        inputs, _, partitions = stage.wiring(topics)
        return app.topic(*(name for name, _, _ in inputs), partitions=partitions, allow_empty=True, **_RAW)

    @app.agent(inputs_of(NodeStage))
    async def track_pod_utilisation(samples_and_pods: faust.StreamT[bytes]) -> None:
        """For a share of the nodes: the state of every GPU-second, and which pods are idle."""
        await worker.fold(samples_and_pods)

    @app.agent(inputs_of(FleetStage))
    async def account_for_fleet(findings_and_objects: faust.StreamT[bytes]) -> None:
        """For the whole cluster: stranded jobs, reclaim, and the ledger's statements."""
        await worker.fold(findings_and_objects)

    @app.agent(inputs_of(ConsolidationStage))
    async def follow_consolidation(objects_and_log: faust.StreamT[bytes]) -> None:
        """Which nodes could go, which have, and what that saved."""
        await worker.fold(objects_and_log)


async def run_faust(
    bus: Bus,
    topics: Topics,
    settings: KafkaSettings,
    client_options: Mapping[str, Any],
    *,
    until_ms: int | None = None,
    progress: Callable[[int], None] | None = None,
    watch: Callable[[Collection[Stage]], None] | None = None,
) -> None:
    """Runs one worker until cancelled, or until it has published everything before `until_ms`."""
    with tempfile.TemporaryDirectory(prefix="fallow-faust-") as datadir:
        app = _app(topics, settings, client_options, datadir)
        _declare_tables(app, topics)
        worker = Worker(app, bus, topics, settings.checkpoint_every.seconds)
        _declare_agents(app, topics, worker)
        notices = StallNotices()
        starting = asyncio.create_task(app.start())
        try:
            while True:
                if error := worker.error or app.crash_reason or (starting.done() and starting.exception()):
                    raise error
                await worker.checkpoint()
                notices.check(set(worker.stages.values()))
                if watch:
                    watch(set(worker.stages.values()))
                if last := worker.stages.get(TP(topics.relay, 0)):
                    if progress:
                        progress(last.folded_until_ms)
                    if until_ms is not None and last.folded_until_ms >= until_ms:
                        return
                await worker.moved.wait_at_most(min(_LOOK_SECONDS, settings.checkpoint_every.seconds or 1))
        finally:
            starting.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    # Saved now, so that the next version to run does not decide these minutes again.
                    await worker.checkpoint(now=True)
                    await app.stop()


def _app(topics: Topics, settings: KafkaSettings, client_options: Mapping[str, Any], datadir: str) -> Any:
    request_seconds = client_options["request_timeout_ms"] / 1000
    return faust.App(
        f"{topics.prefix}.workers",
        broker=[f"kafka://{server}" for server in client_options["bootstrap_servers"]],
        broker_credentials=_credentials(client_options),
        broker_request_timeout=max(request_seconds, settings.session_timeout.seconds),
        producer_request_timeout=request_seconds,
        broker_session_timeout=settings.session_timeout.seconds,
        broker_heartbeat_interval=min(2.0, settings.session_timeout.seconds / 4),
        # The group's offsets only show its lag.
        broker_commit_interval=min(60, max(1, settings.checkpoint_every.seconds)),
        datadir=datadir,
        key_serializer="raw",
        value_serializer="raw",
        store="memory://",
        table_standby_replicas=0,
        stream_buffer_maxsize=64,  # messages are large
        stream_recovery_delay=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,  # it would serve the tables to anyone
    )


def _credentials(options: Mapping[str, Any]) -> Any:
    tls = options.get("ssl_context")
    if tokens := options.get("sasl_oauth_token_provider"):
        return faust.auth.OAuthCredentials(oauth_cb=tokens, ssl_context=tls)
    if mechanism := options.get("sasl_mechanism"):
        username, password = options["sasl_plain_username"], options["sasl_plain_password"]
        return faust.auth.SASLCredentials(
            username=username, password=password, ssl_context=tls, mechanism=mechanism
        )
    return faust.auth.SSLCredentials(tls) if tls else None
