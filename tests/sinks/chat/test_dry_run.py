"""A dry run that sends everything to one channel."""

import pytest

from schemas.records.control import Delivered


@pytest.fixture(autouse=True)
def dry_run(world):
    world.slack.channels.add("CDRY")
    world.configure(switched_on=[], dry_run_channel="CDRY")


async def receipts(world):
    return [each.spell for each in await world.control(Delivered)]


async def tell_of_all_kinds(world):
    await world.warn(person="owner")
    await world.warn("told", action="notify", due=None, team="vision")
    await world.emit("idle.opened", world.finding("held"))
    await world.emit("action.withheld", world.action("held", reason="gitops", person="owner"))
    await world.emit("idle.opened", world.finding("hung", finding="stalled", team="vision"))
    await world.run(12)


async def test_people_hear_nothing_until_it_is_switched_on_and_then_all_of_it(world):
    await tell_of_all_kinds(world)
    await world.later(24 * 60)  # for the digest
    assert [each.channel for each in world.slack.messages] == ["CDRY"] * 5
    assert "conversations.open" not in world.slack.calls
    assert world.slack.messages[0].text.endswith("this would go to owner, or else CDEFAULT.")
    assert await receipts(world) == ["spell-web/dry-run", "spell-told/dry-run"]

    await world.stop()
    world.configure(dry_run_channel="CDRY")
    await world.run(12)
    assert sorted(each.channel for each in world.slack.messages[5:]) == ["CVISION", "DUOWNER", "DUOWNER"]
    assert sorted((await receipts(world))[2:]) == ["spell-told", "spell-web"]


async def test_only_the_namespaces_that_are_switched_on_hear_for_themselves(world):
    selector = {"namespace_selector": {"match_labels": {"reclaim": "on"}}}
    world.configure(switched_on=["named"], reaper=selector, dry_run_channel="CDRY")
    for namespace in ("named", "labelled", "other"):
        await world.warn(namespace, namespace=namespace, person="owner", selected=namespace == "labelled")
        await world.emit(
            "idle.opened", world.finding(f"h-{namespace}", namespace=namespace, finding="stalled")
        )
    await world.run(12)
    assert [len(world.slack.in_channel(each)) for each in ("DUOWNER", "CDEFAULT", "CDRY")] == [2, 2, 2]
    assert sorted(await receipts(world)) == ["spell-labelled", "spell-named", "spell-other/dry-run"]


async def test_an_owner_who_was_really_warned_hears_that_it_is_taken_back(world):
    world.configure(dry_run_channel="CDRY")
    await world.warn(person="owner")
    await world.run()
    await world.stop()
    world.configure(switched_on=[], dry_run_channel="CDRY")
    await world.run()
    assert [each.channel for each in world.slack.messages] == ["DUOWNER"] * 2
    assert await receipts(world) == ["spell-web", "spell-web/dry-run"]
