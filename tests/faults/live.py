"""Every role in real time on Kafka, and beside them the single process, both watching one small cluster."""

import asyncio
import json
import signal
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import partial

import aiohttp

from connectors.clock import now_ms
from fallow.config import load_settings
from tests.faults import recovery, truth
from tests.faults.accelerated import probe_kafka, without_connectors
from tests.faults.check import each_once, gather_evidence
from tests.faults.faults import SESSION_SECONDS
from tests.faults.lab import NAMESPACE, Lab
from tests.faults.probe import Probe, watermark_ms
from tests.faults.run import until
from tests.faults.supervisor import Supervised
from tests.support.command import write_config
from tests.support.kafka import run_kafka_cluster
from tests.support.slack import BOT_TOKEN, run_slack

_CLUSTER, _CHANNEL, _TOKEN = "live", "CGPUS", "a-token-that-only-tests-use"
_ROLES = "kubernetes", "dcgm", "karpenter", "worker", "ledger", "reaper", "chat", "dashboard"
_IDLE_PODS_A_MINUTE, _IDLE_MINUTES = 3, 3


class Live:
    """A fault is a coroutine that takes this. It returns once what it struck is at work again."""

    def __init__(self, run, lab, slack, broker):
        self.run, self.lab, self.slack, self.broker = run, lab, slack, broker
        self.roles = {}  # by name, with the single process as "single"
        self.outages = defaultdict(list)  # by the same names: when each was surely not running
        self.snoozes = []  # the ids of those that the dashboard has accepted
        self.all_reclaimed = asyncio.Event()
        self.probe = self.single_probe = None

    async def start(self):
        run, lab = self.run, self.lab
        shared = {
            "cluster": _CLUSTER,
            "window": "1m",
            "max_sample_gap": f"{truth.MAX_SAMPLE_GAP_MS // 1000}s",
            "prices": [{"gpu_hour": "1.37"}],
            "kubernetes": {"kubeconfig": lab.plane.kubeconfig},
            "karpenter": {"file": lab.log_file},
            "ledger": {"provisional_every": "1m"},
        }
        interval = f"{truth.SCRAPE_EVERY_MS // 1000}s"
        consents = dict.fromkeys(["evict_bare_pods", "skip_cpu_check", "apply_to_running"], True)
        self.slack.channels.add(_CHANNEL)
        on_kafka = dict(
            **shared,
            dcgm={"urls": [lab.exporter("dcgm")], "interval": interval},
            kafka={
                "brokers": self.broker.brokers,
                "partitions": 2,
                "checkpoint_every": "10s",
                "session_timeout": f"{SESSION_SECONDS}s",
            },
            state_dir=run.folder / "state",
            policies=[{"reclaim_after": "2m", **consents}],
            reaper={
                "namespaces": [NAMESPACE],
                **dict.fromkeys(["actions_per_hour", "actions_per_namespace_hour", "breaker_min_pods"], 100),
            },
            chat={
                "slack": {"bot_token": BOT_TOKEN, "api_url": f"{self.slack.url}/api/"},
                "default_channel": _CHANNEL,
                "digest_at": "never",
            },
            dashboard={"tokens": {"ops": {"role": "admin", "token": _TOKEN}}},
        )
        self.probe = await probe_kafka(run, self._config("probe", on_kafka), [self.broker])
        for name in _ROLES:
            self.roles[name] = Supervised(run, name, self._config(name, on_kafka), "--role", name)

        dcgm = {"urls": [lab.exporter("single")], "interval": interval}
        config = self._config("single", shared | {"dcgm": dcgm, "state_dir": run.folder / "single"})
        self.single_probe = Probe(run, load_settings(config, {}))
        self.roles["single"] = Supervised(run, "single", config)
        for role in self.roles.values():
            role.variables["no_proxy"] = "*"
            await role.start()
        await self.until_written()

    def adapt(self, _name, config):
        return config

    def _config(self, name, config):
        (folder := self.run.folder / name).mkdir(exist_ok=True)
        return write_config(folder, **self.adapt(name, config))

    @contextmanager
    def outage(self, name):
        began_ms = now_ms()
        yield
        self.outages[name].append((began_ms, now_ms()))

    async def kill(self, name, *, in_flight, meanwhile=None):
        role = self.roles[name]
        await role.stop()
        with self.outage(name), recovery.held():
            await (meanwhile or self.run.pause(2))
        await role.start()
        self.run.count(
            f"kill -9 of {'the single process' if name == 'single' else name}", in_flight=in_flight
        )

    async def until_written(self, *names):
        """Until each of these connectors, or all, has a watermark from after now."""
        topics, time_ms = self.probe.topics, now_ms()
        own = {"kubernetes": topics.objects, "dcgm": topics.samples, "karpenter": topics.karpenter}
        places = {name: (self.probe, topic) for name, topic in own.items()}
        places["single"] = self.single_probe, topics.objects
        places["single samples"] = self.single_probe, topics.samples
        for name in names or places:
            probe, topic = places[name]

            async def has_passed(probe=probe, topic=topic):
                return (last := await probe.last(topic)) and watermark_ms(last) > time_ms

            await until(has_passed, f"{name} to write", 1)

    async def flash_and_end(self):
        """What is hardest on a connector that is away: one pod ends, one begins, and one does both."""
        brief, older = await self.lab.add_pod("brief", 90), self.lab.named("shift")[-1]
        await self.lab.end_pod(older)
        await self.lab.add_pod("shift", 90)
        await asyncio.sleep(truth.TOLERANCE_MS / 1000 + 1)
        await self.lab.end_pod(brief)

    async def has_open_plans(self):
        events, _ = each_once(await self.probe.read(self.probe.topics.action_events))
        planned, applied = (truth.pods_of(events, kind) for kind in ("planned", "applied"))
        return any(life.name in planned - applied for life in self.lab.named("idle"))

    async def until_or_done(self, look):
        """There is no more to wait for once the last idle pod has gone."""
        while not (found := look()) and not self.all_reclaimed.is_set():
            await asyncio.sleep(0.02)
        return bool(found)


async def kill_kubernetes(live):
    """A new pod is still in its memory, unless a write falls in that very instant."""
    life = await live.lab.add_pod("brief", 90)
    await live.run.pause(0.3)
    is_unsent = life.name.encode() not in await live.probe.last(live.probe.topics.objects)
    await live.kill("kubernetes", in_flight=is_unsent, meanwhile=live.flash_and_end())
    await live.lab.end_pod(life)
    await live.until_written("kubernetes")


async def kill_dcgm(live):
    """In a scrape. The first time it stays away for longer than a sample stands, which ends every finding."""
    is_long = not live.outages["dcgm"]
    await until(lambda: "dcgm" in live.lab.scraping, "a scrape", 0.01)
    away = asyncio.sleep(truth.MAX_SAMPLE_GAP_MS / 1000 + 10) if is_long else None
    await live.kill("dcgm", in_flight=True, meanwhile=away)
    await live.until_written("dcgm")


async def kill_karpenter(live):
    await live.run.pause(5)
    sent = await live.probe.last(live.probe.topics.karpenter)
    await live.kill("karpenter", in_flight=f'"{live.lab.logged[-1]}"'.encode() not in sent)
    await live.until_written("karpenter")


async def kill_single_process(live):
    await until(lambda: "single" in live.lab.scraping, "a scrape", 0.01)
    await live.kill("single", in_flight=True, meanwhile=live.flash_and_end())
    await live.until_written("single")


async def restart_api_server(live):
    async with live.lab.changing:
        with recovery.held():
            live.lab.plane.stop_api()
            await asyncio.to_thread(live.lab.plane.start_api)
    await live.flash_and_end()  # while the watches still back off
    live.run.count("kill -9 of the API server", in_flight=True)
    await live.until_written("kubernetes", "single")


async def compact_history(live):
    """The watchers are frozen meanwhile, so that the cluster has surely changed before they list it again."""
    plane, watchers = live.lab.plane, [live.roles["kubernetes"], live.roles["single"]]
    has_lost_history = watchers[0].listener("watch of pods .*HTTP 410")
    async with live.lab.changing:
        with recovery.held():
            plane.stop_api()
            for watcher in watchers:
                watcher.send(signal.SIGSTOP)
            await asyncio.to_thread(plane.compact)
            await asyncio.to_thread(plane.start_api)
    await live.flash_and_end()
    for watcher in watchers:
        watcher.send(signal.SIGCONT)
    await live.until_written("kubernetes", "single")
    assert has_lost_history(), "the watch went on, so the fault did not happen"
    live.run.count("the API server's history compacted", in_flight=True)


async def restart_broker(live):
    await until(lambda: "dcgm" in live.lab.scraping, "a scrape", 0.01)
    with recovery.held():
        live.broker.server.stop()
        await asyncio.to_thread(live.broker.server.start)
    live.run.count("kill -9 of the only broker", in_flight=True)
    await live.until_written()


async def kill_reaper(live):
    """As it tells of an eviction, with more to come, and then once more while it finds its place."""
    await live.until_or_done(live.roles["reaper"].listener("Fallow evicted"))
    await live.run.pause(0.05)
    for _ in range(2):
        await live.roles["reaper"].stop()
        await live.kill("reaper", in_flight=await live.has_open_plans())
        await until(live.roles["reaper"].listener("the reaper acts in"), "the reaper to start")
        await live.run.pause(2)
    await until(partial(live.roles["reaper"].is_ready, "reaper"), "the reaper to be ready", 1)


async def kill_chat(live):
    """Slack has just taken a post or an edit, of which the role may not yet have a note."""

    def writes():
        return sum(method.startswith("chat.") for method in live.slack.calls)

    before = writes()
    await live.kill("chat", in_flight=await live.until_or_done(lambda: writes() > before))
    await until(partial(live.roles["chat"].is_ready, "chat"), "chat to be ready", 1)


async def kill_dashboard(live):
    """With requests under way. Each that it has accepted must be on the control topic."""
    role = live.roles["dashboard"]
    body = {"namespace": NAMESPACE, "kind": "Pod", "name": live.lab.named("steady")[0].name, "seconds": 60}
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {_TOKEN}"}) as http:

        async def snooze():
            try:
                url = f"{role.address('the dashboard is at')}/api/v1/actions/snooze"
                async with http.post(url, json=body) as answer:
                    if answer.status == 202:
                        live.snoozes.append((await answer.json())["id"])
                    return answer.status == 202
            except aiohttp.ClientError:
                return False

        async def keep_snoozing():
            while await snooze():
                pass

        await until(snooze, "the dashboard to know the cluster", 1)
        asking = asyncio.create_task(keep_snoozing())
        await live.run.pause(0.1)
        await live.kill("dashboard", in_flight=not asking.done())
        await asking
        await until(snooze, "the dashboard to be back", 1)


async def real_time(run, _days, lanes):
    (broker,) = await run.enter(run_kafka_cluster(run.folder, 1))
    lab, slack = await Lab.start(run), await run.stack.enter_async_context(run_slack(now_ms))
    live = Live(run, lab, slack, broker)
    await live.start()
    await suffer(live, lanes)


async def suffer(live, lanes):
    """The faults of one lane come one after another, and the lanes overlap. The first two disturb samples."""
    run, lab, ending = live.run, live.lab, asyncio.Event()
    await lab.add_pod("shift", 90)

    async def follow_lane(plan):
        for fault in plan:
            run.note(fault.__name__)
            with recovery.timed(run), suppress(recovery.Missed):
                await fault(live)

    async def sit_idle():
        for _ in range(_IDLE_MINUTES):
            for _ in range(_IDLE_PODS_A_MINUTE):
                await lab.add_pod("idle", 0)
            await asyncio.sleep(60)
        await asyncio.gather(
            *running[:2]
        )  # while samples keep failing, no pod counts as idle for long enough
        for life in lab.named("idle"):

            async def is_gone(life=life):
                return life.name not in await lab.present()

            await until(is_gone, f"{life.name} to be reclaimed", 2)
        live.all_reclaimed.set()

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(lab.run_jobs(ending))
        tasks.create_task(lab.write_log(ending))
        running = [tasks.create_task(follow_lane(run.shuffled(lane))) for lane in lanes]
        await asyncio.gather(tasks.create_task(sit_idle()), *running)
        ending.set()
    await _finish(live)


async def _finish(live):
    run, lab, ended_ms = live.run, live.lab, now_ms()
    run.note("waiting for the last minute")
    await asyncio.sleep(62 - ended_ms / 1000 % 60)
    await live.until_written()

    async def is_answered():
        return not await live.has_open_plans()

    await until(is_answered, "the reaper to tell of every eviction", 2)
    for name in ("kubernetes", "dcgm", "karpenter", "reaper", "chat", "dashboard", "single"):
        assert await live.roles[name].stop(signal.SIGTERM) == 0, f"{name} did not end cleanly"
    folder = run.folder / "single"
    await Supervised(run, "single", without_connectors(run, folder, _CLUSTER, folder)).start()

    on_kafka = await gather_evidence(live.probe, run.folder / "replay")
    alone = await gather_evidence(live.single_probe, folder / "replay")
    run.evidence += [on_kafka, alone]
    outages = live.outages
    truth.check_connectors(run, lab, on_kafka, outages["kubernetes"], outages["dcgm"])
    truth.check_connectors(run, lab, alone, outages["single"], outages["single"])
    truth.check_reclaims(run, lab, on_kafka, await lab.present(), live.slack)
    control = {json.loads(value)["id"] for value in on_kafka.found.messages[live.probe.topics.control, 0]}
    run.expect(control.issuperset(live.snoozes), "the dashboard accepted a request, and lost it")
    run.compared["accepted requests found on the control topic"] = len(live.snoozes)
