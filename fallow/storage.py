"""Opens the places where a running Fallow keeps things: its topics and its ledger."""

import fcntl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from common.bus import Bus
from common.errors import FallowError
from connectors.bus.sqlite import SqliteBus
from schemas.settings.config import Settings
from schemas.topics import TopicSpec


def topic_specs(settings: Settings) -> list[TopicSpec]:
    return settings.topics().specs(settings.kafka.retention.ms)


def topics_file(settings: Settings) -> Path:
    return Path(settings.state_dir) / "topics.db"


def ledger_location(settings: Settings) -> str | Path:
    """A URL, or the path of a SQLite file."""
    if (url := settings.ledger.url) and "://" not in url:
        raise FallowError(
            "ledger.url must be a URL such as postgresql://HOST/DATABASE. For SQLite, set ledger.file."
        )
    return url or Path(settings.ledger.file or Path(settings.state_dir) / "ledger.db")


async def has_topics(settings: Settings) -> bool:
    """Whether `fallow run` has ever run with these settings."""
    if settings.kafka.brokers:
        from connectors.bus.kafka_topics import topic_exists

        return await topic_exists(settings.kafka, settings.topics().idle_events)
    return topics_file(settings).exists()


async def require_fallow(settings: Settings, otherwise: str = "") -> None:
    if not await has_topics(settings):
        place = settings.kafka.brokers or topics_file(settings)
        raise FallowError(
            f"found no Fallow for cluster {settings.cluster} at {place}. "
            f"Pass the config of `fallow run`{otherwise}."
        )


async def require_topics(settings: Settings) -> None:
    if not await has_topics(settings):
        brokers, advice = (
            settings.kafka.brokers,
            "Start `fallow run` first, and give both commands the same config.",
        )
        if brokers:
            raise FallowError(f"{brokers} has no topic {settings.topics().idle_events}. {advice}")
        raise FallowError(f"there is no {topics_file(settings)}, and no --kafka was given. {advice}")


@asynccontextmanager
async def open_bus(settings: Settings, *, is_patient: bool = False) -> AsyncIterator[Bus]:
    if settings.kafka.brokers:
        from connectors.bus.kafka import kafka_bus

        async with kafka_bus(settings.kafka, is_patient=is_patient) as bus:
            yield bus
    else:
        with closing(SqliteBus(topics_file(settings), topic_specs(settings))) as local:
            yield local


@contextmanager
def sole_use_of_state(settings: Settings) -> Iterator[None]:
    """Keeps a second process out. The system frees the lock however this one ends."""
    folder = Path(settings.state_dir)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FallowError(f"another `fallow run` is using {folder}. Stop it, or set state_dir.") from None
        yield
