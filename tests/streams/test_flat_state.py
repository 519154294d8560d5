"""A process that runs for months must keep nothing of pods that went long ago."""

import asyncio

from msgspec.structs import replace

from benchmarks.fleet import Fleet
from benchmarks.week import reachable, running, size_bytes
from common.times import MINUTE_MS
from schemas.settings.config import Settings


async def states(folder):
    """After each hour: the names and UIDs of the pods, and each part's text and size."""
    fleet = Fleet(24, churn=0.04, waiting=1, karpenter=True, namespaces=2)

    def present():
        return {place.pod["metadata"][key] for place in fleet.places for key in ("name", "uid")}

    looks = []
    async with running(fleet, folder) as pipeline:
        for _ in range(4):
            await pipeline.run_an_hour()
            parts = {name: reachable(part) for name, part in pipeline.parts().items()}
            texts = {
                name: " ".join(each for each in own if isinstance(each, str)) for name, own in parts.items()
            }
            looks.append((present(), texts, {name: size_bytes(own) for name, own in parts.items()}))
    return looks


def test_no_part_keeps_anything_of_pods_that_have_gone(tmp_path, monkeypatch):
    """Advice remembers them for its period, which is cut short here."""
    rules = Settings.fleet_rules
    monkeypatch.setattr(
        Settings, "fleet_rules", lambda *given: replace(rules(*given), advice_period_ms=MINUTE_MS)
    )
    (first, first_texts, _), (_, _, early), (later, _, _), (_, texts, late) = asyncio.run(states(tmp_path))
    gone = first - later
    assert len(gone) > 40
    for part, text in texts.items():
        assert any(name in first_texts[part] for name in gone), part
        assert not [name for name in gone if name in text], part
        assert late[part] < 1.3 * early[part], part
