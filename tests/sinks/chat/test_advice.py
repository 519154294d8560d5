"""The weekly digest of advice, and dismissing an item from it. The world starts on a Thursday at noon."""

from slack_sdk.models.blocks import Block

from schemas.records.control import Dismissed
from tests.support.advice import item, message, pool_item

_TO_MONDAY_MINUTES = 4 * 24 * 60 - 3 * 60
_WEEK_MINUTES = 7 * 24 * 60


async def tell(world, verb, *items):
    await world.bus.send([message(world.topics, world.clock.now_ms(), verb, each) for each in items])


async def digest_of(world, *items):
    await tell(world, "opened", *items)
    await world.run()
    await world.later(_TO_MONDAY_MINUTES)


async def dismiss(world, posted, label, user, reason):
    await world.push(world.slack.entry_of(posted, label, user, reason))


async def test_each_channel_hears_its_own_items_once_a_week_through_restarts(world):
    items = [item("web", "100.5", team="vision"), item("api", "2000", team="vision"), pool_item("general")]
    await tell(world, "opened", *items, item("probe", None, "research-1"), gone := item("gone"))
    await world.run()
    await world.later(_TO_MONDAY_MINUTES - 5)
    await tell(world, "closed", gone | {"reason": "taken"})
    assert world.slack.messages == []

    world.slack.fail("chat.postMessage", "lose_answer")
    await world.later(5)
    for lose_state in False, True, False:
        await world.stop(lose_state=lose_state)
        await world.later(60)
        await world.later(1)
    texts = {each.channel: each.text for each in world.slack.messages}
    assert (sorted(texts), len(world.slack.messages)) == (["CRESEARCH", "CSRE", "CVISION"], 3)
    assert texts["CVISION"].splitlines()[:6] == [
        "Weekly advice for GPUs in lab",
        "1. shop/api has done no work for 2 days: stop it.",
        "It frees 2 GPUs, priced at 2,000 USD a month. Risk: low. It can be started again.",
        "# Stop it.",
        "kubectl -n shop scale deployment/api --replicas=0",
        "2. shop/web has done no work for 2 days: stop it.",
    ]
    assert "It frees 2 GPUs. Risk" in texts["CRESEARCH"]
    assert "It takes 1,460 USD a month off the bill." in texts["CSRE"]

    await tell(world, "updated", items[0])  # the others are not sent again, so the fold has lost them
    await world.run()
    await world.later(_WEEK_MINUTES)
    (second,) = world.slack.messages[3:]
    assert "1. shop/web" in second.text
    assert "shop/api" not in second.text


async def test_only_who_owns_an_item_dismisses_it(world):
    world.configure(sre_channel=None, teams={}, namespaces={"*": {"members": ["UANY"]}})
    await digest_of(world, pool_item("general"), item("web", person="owner"), item("api", "5"))
    (posted,) = world.slack.messages
    for block in posted.body["blocks"]:
        Block.parse(block).validate_json()

    await dismiss(world, posted, "Dismiss 3, shop/api", "UOWNER", "not mine")
    await dismiss(world, posted, "Dismiss 1, the pool general", "UANY", "not mine")
    await dismiss(world, posted, "Dismiss 2, shop/web", "UOWNER", "  ")
    assert [text.split()[0] for _, _, text in world.slack.whispers] == ["Only", "Only", "Give"]
    assert await world.control(Dismissed) == []

    late = world.slack.entry_of(posted, "Dismiss 2, shop/web", "UADMIN", "again")
    await dismiss(world, posted, "Dismiss 2, shop/web", "UOWNER", " for <!channel>'s launch ")
    await dismiss(world, posted, "Dismiss 1, the pool general", "UADMIN", "reserved")
    await world.push(late)
    assert "out of date" in world.slack.whispers[-1][2]
    assert [(each.item, each.reason) for each in await world.control(Dismissed)] == [
        ("reclaim/shop/Deployment/web", "for <!channel>'s launch"),
        ("remove_nodes/general", "reserved"),
    ]
    await world.run()
    assert (len(world.slack.messages), list(posted.fields)) == (1, ["Dismiss 3, shop/api"])
    assert "Dismissed by uowner (Slack UOWNER): for " in posted.text
    assert "<" not in posted.text


async def test_a_long_list_is_cut_and_no_command_is(world):
    world.configure(buttons=False)
    odd = [
        item("long", "900", change="kubectl delete pod " + "x" * 750),
        item("odd", "800", change="cat <<E"),
    ]
    await digest_of(world, *odd, *(item(f"web-{number}") for number in range(10)))
    (posted,) = world.slack.messages
    assert posted.text.count("The dashboard and fallow advise have the command.") == 2
    assert "7 more items.\nTo dismiss 1: fallow dismiss reclaim/shop/Deployment/long --reason" in posted.text
    assert posted.fields == {}
