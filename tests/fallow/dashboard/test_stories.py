"""A workload's page through its life, on the real folds, with answers from the reaper's publisher."""

import asyncio
import re
from html import unescape

import msgspec
import pytest

from fallow import tail
from fallow.dashboard.model import Model
from fallow.dashboard.queries import evidence
from fallow.explain.sources import Target, from_topics
from schemas.events.actions import ActionPlanned
from schemas.records.control import Delivered, Paused, ReclaimNow, Restore, Snoozed
from schemas.records.ownership import Owner, Patched
from sinks.reaper.publisher import Publisher
from sinks.reaper.state import ReaperState
from tests.fallow.dashboard.visits import TOKENS, bearer, configured, visiting
from tests.support.objects import GPU, kube, node, pod
from tests.support.queues import waiting_pod
from tests.support.scene import at, ms

RULE = {"name": "lab", "window": "2m", "reclaim_after": "10m", "evict_bare_pods": True}
OWNERS = {name: {"role": "owner", "person": name, "token": f"{name}-token-" * 4} for name in ("ada", "bo")}
API, BARE = Owner("StatefulSet", "api"), Owner("Pod", "bare")


class Lab:
    """The StatefulSets api and api-v2, and the pod bare, are idle from the start and warned at minute 5."""

    def __init__(self, pipeline, visitor, model):
        self.pipeline, self.visitor, self.model, self.settings = pipeline, visitor, model, pipeline.settings
        memory = ReaperState(pipeline.bus, self.settings.topics())
        self.reaper = Publisher(self.settings, pipeline.bus, memory, lambda: ms(pipeline.minute))

    async def run_to(self, minute):
        await self.pipeline.run_to(minute)
        await self.pipeline.events()
        await self.model.catch_up()

    async def send(self, kind, **fields):
        minute = self.pipeline.minute
        record = kind(id=f"{kind.__name__}-{minute}-{fields}", sent_ms=ms(minute), by="ada", **fields)
        await self.reaper.record(record)
        await self.model.catch_up()

    async def planned(self, owner):
        events = reversed(await self.pipeline.events())
        return next(
            it.data for it in events if isinstance(it, ActionPlanned) and it.data.owner.name == owner.name
        )

    async def get(self, path):
        status, answer = await self.visitor.get(path)
        assert status == 200, answer
        return answer

    async def workload(self, owner):
        return await self.get(f"/workloads/lab/{owner.kind}/{owner.name}")

    async def log(self, owner):
        answer = await self.get(f"/actions?namespace=lab&kind={owner.kind}&name={owner.name}")
        return answer["actions"]["rows"][::-1]

    async def html(self, address):
        async with self.visitor.http.get(address) as response:
            assert response.status == 200, address
            return await response.text()

    async def text(self, address):
        return " ".join(re.sub(r"<[^>]*>", " ", await self.html(address)).split())


@pytest.fixture
async def lab(pipeline, request):
    settings = configured([RULE], edit_policies=True, tokens=TOKENS | OWNERS)
    settings.reaper.namespaces = getattr(request, "param", ["lab"])
    await pipeline.start(settings)
    for name in "api", "api-v2":
        owner = kube("apps/v1", "StatefulSet", f"lab/{name}", spec={})
        owner["metadata"]["uid"] = name
        marks = {"labels": {"team": "vision"}, "annotations": {"fallow/owner": "ada"}}
        pipeline.add_pod(f"{name}-0", owner=pipeline.add(owner), **marks)
    pipeline.add_pod("bare")
    model = Model(settings, pipeline.bus, simulated=True)
    async with visiting(settings, pipeline.bus, model) as visitor:
        lab = Lab(pipeline, visitor, model)
        await lab.run_to(6)
        yield lab


def page_of(owner):
    return f"/workload?namespace=lab&kind={owner.kind}&name={owner.name}"


async def test_the_pages_and_the_command_tell_one_story(lab):
    for path, address, target in [
        ("/workloads/lab/StatefulSet/api", page_of(API), "lab/api"),
        ("/pods/lab/api-0", "/pod?namespace=lab&name=api-0", "lab/api-0"),
    ]:
        answer = await lab.get(path)
        told = await from_topics(lab.pipeline.bus, lab.settings, Target.parse(target))
        assert answer["story"] == msgspec.json.decode(msgspec.json.encode(told))
        assert answer["workload"]["next"] == answer["story"]["outlook"]
        assert (told.outlook.kind, told.outlook.due, told.outlook.hold) == ("scheduled", at(10), None)
        text = await lab.text(address)
        for words in (
            "stops in 4m",
            "measured for 2 min, and no work",
            "GPU-0: measured for the last 2",
            "Rule lab:",
        ):
            assert words in text
        assert "api-v2" not in text
    assert [row["name"] for row in await lab.log(API)] == ["api"]


async def test_a_page_does_not_wait_for_its_evidence(lab, monkeypatch):
    read_nodes, may_answer = evidence.read_nodes, asyncio.Event()

    async def slowly(*arguments):
        await may_answer.wait()
        return await read_nodes(*arguments)

    monkeypatch.setattr(evidence, "read_nodes", slowly)
    monkeypatch.setattr(evidence, "PATIENCE_SECONDS", 0)
    assert "the 2 min that its finding rests on" in (await lab.workload(API))["story"]["evidence"][0]
    monkeypatch.setattr(evidence, "PATIENCE_SECONDS", 60)
    may_answer.set()
    assert "for the last 2 min" in (await lab.workload(API))["story"]["evidence"][0]


@pytest.mark.parametrize(
    ("lab", "hold", "words"), [(["lab"], "paused", "paused"), ([], "dry_run", "dry run")], indirect=["lab"]
)
async def test_a_hold_shows_wherever_a_due_time_does(lab, hold, words, monkeypatch, tmp_path):
    await lab.send(Paused, paused=True, reason="an upgrade")
    assert {row["next"]["hold"] for row in (await lab.get("/workloads"))["workloads"]["rows"]} == {hold}
    assert [row["hold"] for row in await lab.log(API)] == [hold]
    for address in "/control", "/actions", page_of(API), "/pod?namespace=lab&name=bare":
        assert re.search(f'class="tag accent">(reaper )?{words}<', await lab.html(address)), address
    told = await from_topics(lab.pipeline.bus, lab.settings, Target("lab", "api"))
    assert words in told.next[0] and words in told.history[-1]
    lab.model.simulated = False
    _, answer = await lab.visitor.post(
        "/actions/reclaim", {"namespace": "lab", "kind": "Pod", "name": "bare"}
    )
    assert words in answer["message"]

    monkeypatch.setattr(tail, "now_ms", lambda: ms(6))
    lab.settings.state_dir, lines = str(tmp_path), []
    wanted = tail.Filter({"fallow.action.warned"}, [], [])
    await tail.tail(lab.settings, wanted, lines.append, as_json=False, from_start=True, follow=False)
    assert len(lines) == 3 and all(line.endswith(f"{words})") for line in lines)

    await lab.send(Paused, paused=False)
    assert (await lab.workload(API))["workload"]["next"]["hold"] == (None if hold == "paused" else hold)


async def test_a_past_due_time_shows_the_refusal_or_that_there_is_no_answer(lab):
    await lab.run_to(10)
    assert (await lab.workload(API))["workload"]["next"]["kind"] == "due"
    await lab.reaper.refused(await lab.planned(API), "cpu_busy", "its CPUs are busy", will_retry=True)
    await lab.run_to(14)
    outlook = (await lab.workload(API))["workload"]["next"]
    assert (outlook["kind"], outlook["due"], outlook["reason"]) == ("refused", at(10), "cpu_busy")
    assert outlook["summary"].endswith(f"held back at {at(10)}: its CPUs are busy. It will try again.")
    assert "held back: CPU busy was due" in await lab.text("/control")
    assert "The reaper has not answered" in await lab.text(page_of(BARE))


async def test_a_late_warning_puts_off_the_time_that_is_shown(lab):
    await lab.run_to(9)
    warning = next(each.data for each in await lab.pipeline.events() if each.data.owner.name == "api")
    await lab.send(Delivered, spell=warning.spell)
    await lab.run_to(11)
    outlook = (await lab.workload(API))["workload"]["next"]
    assert (outlook["kind"], outlook["due"]) == ("scheduled", at(14))


async def test_a_warning_that_has_not_arrived_is_said_to_hold_the_step_up(lab):
    await lab.run_to(8)
    outlook = (await lab.workload(API))["workload"]["next"]
    assert outlook["reason"] == "not_warned" and "no warning has reached its owner" in outlook["summary"]
    assert "owner not warned for now" in await lab.text("/control")


@pytest.mark.parametrize("lab", [[]], indirect=True)
async def test_the_reclaim_dialog_knows_of_a_dry_run_though_no_step_is_due(lab):
    rule = {"name": "lab", "window": "2m", "warn_after": "1h", "evict_bare_pods": True}
    await lab.pipeline.start(configured([rule]))
    await lab.run_to(9)
    assert (await lab.workload(API))["workload"]["next"]["kind"] == "reported"
    async with lab.visitor.http.get(page_of(API), headers=bearer(TOKENS["ops"]["token"])) as response:
        assert '"is_dry_run":true' in unescape(await response.text())


async def test_a_name_that_somebody_else_takes_brings_neither_rights_nor_history(lab):
    async def read(person):
        return await lab.visitor.get("/workloads/lab/Pod/shared", bearer(OWNERS[person]["token"]))

    async def snooze(person):
        body = {"namespace": "lab", "kind": "Pod", "name": "shared", "seconds": 60, "reason": f"of {person}"}
        return (await lab.visitor.post("/actions/snooze", body, bearer(OWNERS[person]["token"])))[0]

    def add(person, obj=None):
        obj = obj or pod("lab/shared", "n-shared", annotations={"fallow/owner": person})
        obj["metadata"]["uid"] = person
        lab.pipeline.add(obj)

    lab.pipeline.add(node("n-shared"))
    add("ada")
    lab.pipeline.set_activity("shared", 0.0)
    await lab.run_to(13)
    assert (await read("bo"))[0] == 403
    lab.pipeline.delete_pod("shared")
    await lab.run_to(15)
    await lab.send(Snoozed, namespace="lab", owner=Owner("Pod", "shared"), until_ms=ms(16), reason="of ada")
    assert ((await read("ada"))[0], await snooze("ada")) == (200, 404)

    add("nobody", waiting_pod("lab/shared", {GPU: 8}))
    await lab.run_to(17)
    assert ((await read("ada"))[0], await snooze("ada")) == (403, 403)

    lab.pipeline.delete_pod("shared")
    add("bo")
    await lab.run_to(19)
    assert ((await read("ada"))[0], await snooze("ada"), await snooze("bo")) == (403, 403, 202)
    await lab.model.catch_up()
    (line,) = (await read("bo"))[1]["story"]["history"]
    assert "of bo" in line
    assert len((await lab.workload(Owner("Pod", "shared")))["story"]["history"]) == 4  # to a viewer


async def test_a_deleted_workload_is_not_said_to_have_been_restored(lab):
    await lab.run_to(10)
    await lab.reaper.applied(action := await lab.planned(API), "scaled it to zero", ms(10))
    lab.pipeline.delete_pod("api-0")
    await lab.run_to(12)
    await lab.reaper.undone(action, "deleted", ms(12))
    await lab.send(Restore, namespace="lab", owner=API)  # chat's button is still there
    assert (await lab.workload(API))["workload"]["next"]["summary"].endswith("the reaper has yet to answer.")


async def test_a_workload_keeps_its_page_and_rule_from_its_reclaim_to_its_return(lab):
    async def row():
        own = (await lab.workload(API))["workload"]
        return tuple(own[key] for key in ("status", "rule", "team", "person", "can_reclaim"))

    await lab.send(ReclaimNow, namespace="lab", owner=API)
    assert (await lab.workload(API))["workload"]["next"]["kind"] == "requested"
    await lab.run_to(7)
    await lab.reaper.applied(action := await lab.planned(API), "scaled it to zero", ms(7))
    await lab.model.catch_up()
    assert (await lab.workload(API))["workload"]["next"]["kind"] == "stopped"  # before the fold knows
    lab.pipeline.delete_pod("api-0")
    await lab.run_to(9)
    assert await row() == ("reclaimed", "lab", "vision", "ada", False)
    assert "only reported" not in await lab.text(page_of(API))
    assert sum(each.type_name().endswith("closed") for each in await lab.pipeline.events()) == 2
    assert [each["type"] for each in await lab.log(API)] == [
        "warned",
        "reclaim_requested",
        "planned",
        "applied",
    ]

    await lab.send(Restore, namespace="lab", owner=API)
    assert await row() == ("restoring", "lab", "vision", "ada", False)
    await lab.reaper.undone(action, "restored", ms(9), "ada")
    await lab.model.catch_up()
    assert await row() == ("restoring", "lab", "vision", "ada", False)
    assert (await lab.get("/workloads?status=restoring"))["workloads"]["total"] == 1

    await lab.run_to(15)  # and its pods never come
    assert await row() == ("ended", "lab", "vision", "ada", False)
    assert (await lab.get("/workloads?search=lab/StatefulSet/api"))["workloads"]["rows"][0][
        "name"
    ] == "api-v2"
    assert "lab/api-0 has ended" in await lab.text("/pod?namespace=lab&name=api-0")


async def test_an_evicted_pod_keeps_its_pages(lab):
    assert "the pod itself" in (await lab.workload(BARE))["workload"]["losses"][-1]
    await lab.run_to(10)
    await lab.reaper.applied(await lab.planned(BARE), "evicted the pod bare", ms(10))
    lab.pipeline.delete_pod("bare")
    await lab.run_to(12)
    links = set(re.findall(r'href="(/(?:workload|pod)\?[^"]*)"', await lab.html("/actions")))
    assert len(links) == 3
    for link in links:
        await lab.html(link.replace("&amp;", "&"))
    for address in page_of(BARE), "/pod?namespace=lab&name=bare":
        assert "Fallow evicted it. It had no controller, so it cannot be restored." in await lab.text(address)
    answer = await lab.get("/pods/lab/bare")
    assert (answer["pod"], answer["workload"]["status"]) == (None, "reclaimed")
    assert (await lab.visitor.get("/pods/lab/typo"))[0] == 404


@pytest.mark.parametrize(
    ("owner", "facts", "words"),
    [
        (BARE, {"spawner": "JupyterHub"}, "open JupyterHub's home page and press Start My Server"),
        (BARE, {}, "create the pod again from its manifest"),
        (API, {"patched": Patched("StatefulSet", "api", replicas=1)}, "scale it back up"),
    ],
)
async def test_a_stopped_workloads_pages_say_how_to_start_it_again(lab, owner, facts, words):
    pod_name = "bare" if owner is BARE else "api-0"
    await lab.run_to(10)
    assert "To start it again" not in await lab.text(page_of(owner))
    action = msgspec.structs.replace(await lab.planned(owner), **facts)
    await lab.reaper.applied(action, "stopped it", ms(10))
    lab.pipeline.delete_pod(pod_name)
    await lab.run_to(12)
    for address in page_of(owner), f"/pod?namespace=lab&name={pod_name}":
        assert f"To start it again, {words}" in unescape(await lab.text(address))


async def test_every_request_gets_an_outcome(lab):
    lab.pipeline.set_activity("api-0", 0.9)
    lab.pipeline.delete_pod("bare")
    for owner in API, BARE:
        await lab.send(ReclaimNow, namespace="lab", owner=owner)
    await lab.run_to(8)
    answer = (await lab.log(API))[-1]
    assert (answer["type"], answer["reason"], answer["by"]) == ("withheld", "not_idle", None)
    await lab.run_to(21)
    assert (await lab.log(API))[-1] == answer
    assert (await lab.log(BARE))[-1]["summary"].startswith(
        "Nothing came of the request to reclaim Pod lab/bare"
    )


async def test_a_request_after_a_final_refusal_is_decided_anew(lab):
    await lab.send(ReclaimNow, namespace="lab", owner=API)
    await lab.run_to(7)
    await lab.reaper.refused(first := await lab.planned(API), "unsafe", "it is unsafe", will_retry=False)
    await lab.send(ReclaimNow, namespace="lab", owner=API)
    await lab.run_to(8)
    assert (await lab.planned(API)).spell != first.spell


async def test_a_raised_threshold_is_told_as_a_change_of_rule(lab):
    await lab.visitor.edit("lab", idle_threshold_seconds=600)
    await lab.run_to(9)
    closed = (await lab.log(API))[-1]
    assert (closed["reason"], closed["summary"].rpartition(": ")[2]) == ("policy", "its rule has changed.")
    stored = await lab.pipeline.bus.fetch(lab.settings.topics().idle_events, 0, 0)
    assert b"its rule now asks for a longer window" in stored[-1].value


async def test_a_snooze_is_logged_as_what_it_came_to_and_takes_reclaim_away(lab):
    async def snooze(until, **more):
        await lab.run_to(lab.pipeline.minute + 0.5)
        await lab.send(Snoozed, namespace="lab", owner=API, until_ms=ms(until), **more)
        row = (await lab.workload(API))["workload"]
        said = [each["summary"] for each in await lab.log(API) if each["by"]][-1]
        return said.replace("StatefulSet lab/api", "it"), row["next"]["due"], row["can_reclaim"]

    assert await snooze(60) == (f"ada snoozed it until {at(60)}.", at(65), False)
    stays = f"ada asked to snooze it until {at(30)}, but it stays snoozed until {at(60)}."
    assert await snooze(30) == (stays, at(65), False)
    assert await snooze(20, replaces=True) == (
        f"ada snoozed it until {at(20)}, in place of {at(60)}.",
        at(25),
        False,
    )
    assert await snooze(8, replaces=True) == ("ada lifted the snooze of it.", at(14), True)
    await lab.run_to(14)
    assert (await lab.planned(API)).due == at(14)
