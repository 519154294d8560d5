"""Targets for the files that people hand to Fallow. A FallowError is a clear refusal."""

import asyncio
import csv
import gzip
import json
from datetime import date
from functools import cache
from io import BytesIO, StringIO
from zipfile import ZipFile

import msgspec
import pyarrow.parquet
import yaml
from msgspec.structs import replace
from openpyxl import Workbook
from rich.progress import Progress

from connectors.bills.bill import read_parts
from connectors.fabric.importing import read_files
from connectors.prices import price_of
from fallow.config import load_settings
from fallow.offline.replay import Replay, replay
from fallow.rehearse.jobs import read_jobs
from fallow.rehearse.nodes import read_nodes
from schemas.records.objects import Fabric, NodeInfo
from schemas.records.prices import Price
from schemas.records.scheduling import PodSet
from tests.connectors.bills import simulated
from tests.connectors.fabric import output
from tests.fuzz.cluster import CONFIG, PERIOD, answer, cluster, json_lines
from tests.fuzz.pipeline import fold_all, read, write
from tests.fuzz.text_targets import check_survives_the_bus
from tests.streams.folds.consolidation.pools import TYPE

# No command is run with these, so nothing is ever sent to an address in them.
SINKS = """\
dcgm: {interval: 30s, prometheus: {url: "http://127.0.0.1:9090"}}
reaper: {namespaces: [lab]}
dashboard: {listen: "127.0.0.1:8080"}
ledger: {time_zone: Europe/Berlin}
chat:
  slack: {bot_token: xoxb-simulated}
  default_channel: CDEFAULT
  teams: {vision: {channel: CVISION, members: [UMATE]}}
"""
CARDS = (
    "GPU rates 2026\nInstance type;GPU model;Purchase;Price per hour;Unit;Valid from\n"
    "g5.xlarge;;on-demand;0,93 €;node;01.01.2026\n*;H100;owned;1,40 €;GPU;14.08.2026\n",
    "Machine type,label:fleet,USD/h,Spot $/GPU-hr,Valid from,Valid until\n"
    "g5.xlarge,a,$1.006,0.38,2026-01-01,2026-12-31\ng6.xlarge,b,0.80,0.3,2026-02-01T12:00,\n",
)
NODES = "name,count,gpus,cpu,memory,model,rack\na,2,8,96,512Gi,H100,r1\nb,1,4,500m,64 GB,A10G,r2\n"
JOBS = (
    "name,arrival,duration,pods,gpus,cpu,memory,within,models\n"
    "x,0,1h30m,2,8,4,16Gi,rack,H100|A10G\ny,90,1:30:00,1,0.5,0.5,1Gi,node,\n",
    "name,num_gpu,gpu_milli,cpu_milli,memory_mib,creation_time,scheduled_time,deletion_time\n"
    "z,1,460,6000,12288,2026-09-17T14:00,427061,12902960\n",
)


def config(mutator, folder):
    """Whatever is accepted must also run."""
    runs = mutator.rng.random() < 0.3
    text = CONFIG if runs else CONFIG.replace("ledger:", "# ledger:") + SINKS
    if mutator.rng.random() < 0.5:
        data = json.dumps(mutator.document(_as_document(text), 2)).encode()
    else:
        data = mutator.data(text, 2)
    settings = load_settings(*write(folder, {"fallow.yaml": data}), {})
    if runs:
        settings = replace(settings, kafka=cluster().settings.kafka)
        fold_all(read(folder, cluster().files(), settings)[0], settings)
    return True


@cache
def _as_document(text):
    return yaml.load(text, yaml.BaseLoader)


def price_with(folder, data):
    (card,) = write(folder, {"card": data})
    settings = replace(cluster().settings, prices=[], rate_cards=[str(card)])
    for labels in ({TYPE: "g5.xlarge", "fleet": "a"}, {"nvidia.com/gpu.product": "NVIDIA-H100"}):
        check_survives_the_bus(price_of(labels, 8, PERIOD.start_ms, settings), Price | None)
    return True


def rate_card_csv(mutator, folder):
    return price_with(folder, mutator.data(mutator.rng.choice(CARDS), 2))


def rate_card_xlsx(mutator, folder):
    parts = dict(workbook_parts())
    name = mutator.rng.choice(["xl/worksheets/sheet1.xml"] * 20 + sorted(parts))
    parts[name] = mutator.data(parts[name].decode(), 1)
    with ZipFile(data := BytesIO(), "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return price_with(folder, data.getvalue())


@cache
def workbook_parts():
    book = Workbook()
    book.active.append(["Instance type", "Purchase", "Price per hour", "Valid from"])
    book.active.append(["g5.xlarge", "on-demand", 1.006, date(2026, 1, 1)])
    book.active.append([None, "spot", 0.38, date(2026, 1, 1)])
    book.active.merge_cells("A2:A3")
    book.save(data := BytesIO())
    with ZipFile(data) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.startswith("docProps")}


def bills(mutator, folder):
    line = mutator.rng.choice([simulated.cur, simulated.focus, simulated.google])
    rows = [{key: str(value) for key, value in line("1.006", hour).items()} for hour in range(3)]
    if mutator.rng.random() < 0.2:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := BytesIO())
        files = {"bill.parquet": mutator.damage(data.getvalue())}
    else:
        csv.writer(text := StringIO()).writerows([rows[0], *(row.values() for row in rows)])
        files = {"bill.csv": mutator.data(text.getvalue(), 2)}
    for part in read_parts(write(folder, files), {simulated.INSTANCE}):
        sums = part.sums
        charges = (
            each for instance in sums.instances.values() for each in instance.charges + instance.amendments
        )
        kept = sum(each.cost_nanos for each in charges) + sum(
            each.nanos for each in (*sums.fees, *sums.loose)
        )
        assert abs(sums.total_nanos - kept - sum(sums.rest_nanos.values())) <= part.lines, "money is lost"
    return True


def nccl_tests(mutator, folder):
    text = output.run() + output.run(("c", "c", "d", "d"), "alltoall_perf")
    tests, notes = read_files(write(folder, {"nccl.txt": mutator.data(text)}))
    assert tests or notes, "a run is lost"
    check_survives_the_bus(Fabric(time_ms=0, tests=tuple(tests)), Fabric)
    return not notes


def node_and_job_lists(mutator, folder):
    files = {"nodes.csv": NODES, "jobs.csv": mutator.rng.choice(JOBS)}
    name = mutator.rng.choice(sorted(files))
    nodes, jobs = write(folder, files | {name: mutator.data(files[name], 2)})
    check_survives_the_bus(hosts := read_nodes(nodes), list[NodeInfo])
    for job in read_jobs(jobs, hosts, ["rack"]).jobs:
        check_survives_the_bus(job.gang.pod_set, PodSet)
    return True


def recordings(mutator, folder):
    """All of `fallow replay`, the report included."""
    rng, events = mutator.rng, cluster().events
    files = cluster().files() | {"answer.json": json.dumps(answer()), "objects.yaml": _listing()}
    for name in rng.sample(sorted(files), 3):
        if name == "cluster.jsonl":
            files[name] = json_lines(mutator.some_of(events, 6))
        elif rng.random() < 0.2:
            files[f"{name}.gz"] = mutator.damage(gzip.compress(files.pop(name).encode(), mtime=0))
        else:
            files[name] = mutator.data(files[name])
    write(folder, files)
    asyncio.run(replay(Replay(folder, folder / "out", *PERIOD), cluster().settings, Progress(disable=True)))
    letters = (folder / "out" / "dead-letters.jsonl").read_bytes().splitlines()
    assert all(msgspec.json.decode(each)["source"] in files for each in letters), "a worker refuses a record"
    return not letters


@cache
def _listing():
    return yaml.safe_dump({"kind": "List", "items": [event["object"] for event in cluster().events[:4]]})
