"""Every command that lists something does so as JSON too, with nothing else on stdout."""

import asyncio
import json
import os
import shutil
from contextlib import closing

import pytest
import typer
from typer.testing import CliRunner

from common.bus import Message
from connectors.bus.sqlite import SqliteBus
from fallow.cli import app
from fallow.config import load_settings
from fallow.storage import topic_specs, topics_file
from tests.connectors.bills import simulated
from tests.connectors.fabric import output as nccl
from tests.support.scene import Scene

# These act or write files. What they print is a receipt.
NOT_LISTINGS = {
    *("demo", "audit", "replay", "record", "run", "simulate", "snooze", "restore", "pause", "resume"),
    *("dismiss", "ledger export", "ledger import", "ledger rebuild", "ledger undo"),
}
DRY = "--month 2026-09 --reason test --dry-run"
# With their arguments, and words that the answer must hold.
LISTINGS = {
    "doctor": ("", "kubernetes"),
    "tail": ("--no-follow", "fallow.idle.opened"),
    "topics": ("", "fallow.lab.samples"),
    "explain": ("lab/a recording", "lab/a"),
    "advise": ("recording", "lab"),
    "backtest": ("recording", "lab"),
    "fit": ("recording --gpus 1", "n1"),
    "jobs": ("", "shape"),
    "nodes": ("recording", "n1"),
    "prices": ("", "USD"),
    "rehearse": ("--nodes nodes.csv --jobs jobs.csv", "pack"),
    "ledger report": ("", "vision"),
    "ledger savings": ("", "totals"),
    "ledger budgets": ("", "team vision"),
    "ledger verify": ("", "gaps"),
    "ledger reprice": (DRY, "corrected_node_hours"),
    "ledger reattribute": (f"{DRY} --team vision --to-team speech", "2026-09"),
    "ledger reconcile": (f"bill.csv {DRY}", "USD"),
    "ledger charge": (f"--amount -5 {DRY}", "USD"),
    "ledger close": ("2026-09 --retired lab --accept gaps", "2026-09"),
    "ledger history": ("", "moved"),
    "fabric import": ("nccl.txt", "all_reduce"),
    "fabric list": ("", "all_reduce"),
}


def commands(command, *path):
    if not hasattr(command, "commands"):
        return {" ".join(path): command}
    return {
        name: leaf
        for key, each in command.commands.items()
        for name, leaf in commands(each, *path, key).items()
    }


def invoke(words):
    unset = {name: None for name in os.environ if name.startswith("FALLOW_")}
    variables = unset | {"KUBECONFIG": os.devnull, "FALLOW_CONFIG": "fallow.yaml"}
    return CliRunner().invoke(app, words.split(), env=variables, catch_exceptions=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has something for each listing to list."""
    scene = Scene(tmp_path_factory.mktemp("listings"))
    scene.config["policies"] = [{"reclaim_after": "30m"}]
    scene.config["budgets"] = [{"team": "vision", "amount": 100}]
    scene.node("n1", 2, spec={"providerID": f"aws:///us-east-2a/{simulated.INSTANCE}"})
    scene.pod("lab/a", "n1", labels={"team": "vision"})
    scene.pod("lab/b", "n1", start=5, end=10)
    scene.gpu("n1", 0, "lab/a", 0, end=61)
    result = scene.replay()
    simulated.write(scene.folder / "bill.csv", [simulated.cur(3, hour=14)])
    (scene.folder / "nccl.txt").write_text(nccl.run())
    (scene.folder / "nodes.csv").write_text("name,gpus\nn1,4\n")
    (scene.folder / "jobs.csv").write_text("name,arrival,duration,gpus\ntrain,0,1h,2\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(scene.folder)
        invoke("ledger import recording")
        invoke("ledger reattribute --month 2026-09 --namespace lab --to-cost-centre c1 --reason moved")
        invoke("fabric import nccl.txt")
        settings = load_settings(scene.folder / "fallow.yaml", {})
        topics, idle = (
            settings.topics(),
            next(it for it in result.events if it["type"] == "fallow.idle.opened"),
        )
        events = [(topics.idle_events, idle), *((topics.jobs, job) for job in result.jobs)]
        with closing(SqliteBus(topics_file(settings), topic_specs(settings))) as bus:
            asyncio.run(bus.send([Message(topic, 0, None, json.dumps(it).encode()) for topic, it in events]))
    return scene.folder


def test_each_command_is_a_listing_or_is_known_not_to_be():
    found = commands(typer.main.get_command(app))
    assert set(found) == NOT_LISTINGS | set(LISTINGS)
    for name in LISTINGS:
        assert ["--output", "-o"] in [list(each.opts) for each in found[name].params], name


@pytest.mark.parametrize("name", LISTINGS)
def test_stdout_is_json_alone(folder, tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    arguments, value = LISTINGS[name]
    done = invoke(f"{name} {arguments} -o json")
    assert done.exit_code == (name == "doctor"), done.stderr  # which has no cluster here
    assert value in json.dumps(json.loads(done.stdout))
