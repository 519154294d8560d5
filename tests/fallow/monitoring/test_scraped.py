"""One `fallow run` with every role, on a real API server, scraped by a real Prometheus."""

import asyncio
import json
import re
import threading
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from common import metrics
from connectors.clock import now_ms
from fallow.roles import Role
from tests.fallow.monitoring import history
from tests.fallow.monitoring.compose import ALERTS, DASHBOARD, TARGETS, promtool
from tests.support import objects
from tests.support.command import eventually, running
from tests.support.exporter import run_exporter
from tests.support.monitoring import Monitor
from tests.support.processes import open_url
from tests.support.prometheus import run_prometheus
from tests.support.scene import Scene
from tests.support.slack import APP_TOKEN, BOT_TOKEN, run_slack


@contextmanager
def slack_in_a_thread():
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    slack = loop.run_until_complete(stack.enter_async_context(run_slack(now_ms)))
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield slack
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(stack.aclose())
        loop.close()


@pytest.fixture(scope="module")
def live(control_plane, tmp_path_factory):
    """Its past has a whole hour, for the ledger to book."""
    scene, exporter = Scene(tmp_path_factory.mktemp("scraped")), SimpleNamespace(percent=95)

    def exposition():
        fields = {"DEV_GPU_UTIL": exporter.percent}
        return objects.dcgm_lines(objects.card_labels("gpu-1", 0, "default/training"), fields)

    with ExitStack() as stack:
        stack.callback(control_plane.clear)
        control_plane.create(objects.node("gpu-1", 4))
        control_plane.create(objects.pod("default/training", "gpu-1"))
        port, slack = stack.enter_context(run_exporter(exposition)), stack.enter_context(slack_in_a_thread())
        slack.channels.add("CDEFAULT")
        (karpenter_log := scene.folder / "karpenter.log").touch()
        scene.config |= {
            "kubernetes": {"kubeconfig": str(control_plane.kubeconfig)},
            "dcgm": {"urls": [f"http://127.0.0.1:{port}/metrics"], "interval": "1s"},
            "karpenter": {"file": str(karpenter_log)},
            "policies": [{"reclaim_after": "1d"}],
            "budgets": [{"cluster": "lab", "amount": 1_000_000}],
            "chat": {
                "slack": {"bot_token": BOT_TOKEN, "app_token": APP_TOKEN, "api_url": f"{slack.url}/api/"},
                "default_channel": "CDEFAULT",
            },
        }
        history.add_lab(scene, *(period := history.last_minutes(121)))
        config, _ = history.send(scene, *period)
        log = scene.folder / "run.log"
        stack.enter_context(running(log, "--log-format", "json", "--verbose", "run", "-c", config))
        monitor = Monitor.of(log)
        target, job = monitor.url.removeprefix("http://"), {"job": "fallow"}
        prometheus = stack.enter_context(run_prometheus(scene.folder, None, [target], target_labels=job))
        eventually(monitor.is_ready, "readiness")
        names = {metric.name for metric in metrics.ALL}
        eventually(lambda: names <= {sample.name for sample in monitor.samples()}, "every metric")
        since = time.time()
        at = eventually(lambda: good_scrapes(prometheus, since)[1:], "two scrapes, for a rate")[0]
        yield SimpleNamespace(
            monitor=monitor, query=partial(query, prometheus, at), exporter=exporter, log=log
        )


def good_scrapes(prometheus, since):
    """Their times. On a busy machine some time out."""
    found = query(prometheus, time.time(), "up[1m]")
    return [at for series in found for at, is_up in series["values"] if at > since and is_up == "1"]


def query(prometheus, at, expression):
    """With the dashboard's variables filled in."""
    filled = expression.replace("$cluster", "lab").replace("$__rate_interval", "1m")
    with open_url(f"{prometheus.url}/api/v1/query?{urlencode({'query': filled, 'time': at})}") as response:
        return json.load(response)["data"]["result"]


def selectors(expression):
    """Each series that it names. One with a choice of values is given once for each."""
    unquoted = re.sub(r'job=~"[^"]*"', 'job="fallow"', expression)
    for name, matchers in re.findall(r"\b(up|(?:fallow|process)_\w+)(\{[^}]*\})?", unquoted):
        choice = re.search(r'=~"([^"]*)"', matchers)
        for value in choice[1].split("|") if choice else [""]:
            yield name + (matchers.replace(choice[0], f'="{value}"') if choice else matchers)


def test_promtool_finds_no_fault_with_the_metrics(live):
    promtool("check", "metrics", text=live.monitor.get("/metrics")[1])


def test_prometheus_has_every_metric_and_every_role(live):
    found = {series["metric"]["__name__"] for series in live.query('{__name__=~"fallow_.+"}')}
    assert found == {metric.name for metric in metrics.ALL}
    assert {series["metric"]["role"] for series in live.query("fallow_role_info")} == set(Role)


def test_every_series_that_an_alert_or_a_panel_names_is_there(live):
    expressions = [alert["expr"] for alert in ALERTS] + [target["expr"] for _, target in TARGETS]
    expressions += [variable["query"] for variable in DASHBOARD["templating"]["list"][1:]]
    for expression in expressions:
        named = list(selectors(expression))
        assert named, expression
        assert [each for each in named if not live.query(each)] == []


def test_every_panel_has_something_to_show_and_the_labels_for_its_legend(live):
    for title, target in TARGETS:
        found = live.query(target["expr"])
        assert found, title
        labels = {label for series in found for label in series["metric"]}
        assert set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))) <= labels, title


def test_no_critical_alert_s_condition_holds_while_all_is_well(live):
    critical = [alert for alert in ALERTS if alert["labels"]["severity"] == "critical"]
    assert [alert["alert"] for alert in critical if live.query(alert["expr"])] == []


def test_it_is_not_ready_while_no_exporter_gives_samples(live):
    live.exporter.percent = None
    assert "no exporter gives samples" in eventually(lambda: live.monitor.trouble("dcgm"), "the outage")
    assert live.monitor.sums("fallow_exporters", "state") == {"failing": 1}
    assert not live.monitor.is_ready()
    live.exporter.percent = 95
    eventually(live.monitor.is_ready, "the recovery")


def test_an_unusable_sample_is_counted(live):
    assert live.monitor.sums("fallow_dead_letters_total", "source") == {}
    live.exporter.percent = "most"
    assert eventually(lambda: live.monitor.sums("fallow_dead_letters_total", "source"), "it").keys() == {
        "dcgm"
    }
    live.exporter.percent = 95


def test_it_is_healthy_but_not_ready_while_the_api_server_is_away(live, control_plane):
    control_plane.stop_api()
    try:
        assert "pods" in eventually(lambda: live.monitor.trouble("kubernetes"), "the watches to fail")
        assert control_plane.url in eventually(
            lambda: live.monitor.trouble("api-server"), "the probe to fail"
        )
        statuses = [live.monitor.get(path)[0] for path in ("/healthz", "/readyz", "/readyz/dashboard")]
        assert statuses == [200, 503, 200]
    finally:
        control_plane.start_api()
    eventually(live.monitor.is_ready, "the recovery")


def test_every_line_of_its_log_is_json_and_holds_no_secret(live):
    text = live.log.read_text().rpartition("\n")[0]
    lines = [json.loads(line) for line in text.splitlines()]
    assert {(line["cluster"], line["role"]) for line in lines} == {("lab", ",".join(Role))}
    assert BOT_TOKEN not in text and APP_TOKEN not in text
