import gzip
import json

import pytest

from common.errors import FallowError
from common.times import HOUR_MS, parse_time
from fallow.rehearse import jobs as job_list
from fallow.rehearse.figures import compare
from fallow.rehearse.jobs import read_jobs
from fallow.rehearse.nodes import read_nodes
from schemas.records.scheduling import GPU, HOSTNAME
from streams.placement.layout import Layout
from tests.support.command import fallow

NODES = """\
name,count,gpus,cpu,memory,model,rack
a,2,4,48,512Gi,H100,r1
b,2,4,48,512Gi,H100,r2
"""
JOBS = """\
name,arrival,duration,pods,gpus,cpu,memory,within,models
notebook-1,0,8h,1,1,4,32Gi,,
notebook-2,5m,8h,1,1,4,32Gi,,
tune,10m,3h,1,2,16,128Gi,,H100
train,1h,2h,2,4,32,256Gi,rack,H100
pretrain,2h,24h,4,4,32,256Gi,rack,H100
"""


@pytest.fixture
def read(tmp_path):
    def read(jobs=JOBS, nodes=NODES, save=str.encode, levels=()):
        (tmp_path / "nodes.csv").write_bytes(save(nodes))
        (tmp_path / "jobs.csv").write_bytes(save(jobs))
        hosts = read_nodes(tmp_path / "nodes.csv")
        return hosts, *read_jobs(tmp_path / "jobs.csv", hosts, levels)

    return read


def test_the_lists_become_hosts_and_gangs(read):
    hosts, jobs, notes = read()
    assert [(host.name, host.labels["rack"]) for host in hosts[1:3]] == [("a-2", "r1"), ("b-1", "r2")]
    assert hosts[0].allocatable == {GPU: 4, "cpu": 48_000, "memory": 2**39}
    name, arrival_ms, duration_ms, gang = jobs[3]
    assert (name, arrival_ms, duration_ms, notes) == ("train", HOUR_MS, 2 * HOUR_MS, [])
    assert (gang.pod_set.count, gang.pod_set.required) == (2, "rack")
    assert gang.pod_set.needs.requests == {GPU: 4, "cpu": 32_000, "memory": 2**38}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("sep=;\n" + text.replace(",", ";")).encode(),
        lambda text: text.replace(",", "\t").encode(),
        lambda text: text.replace(",", " , ").replace("\n", ",,\n").encode(),
        lambda text: ("Our plan, for GPUs we need\n\n" + text.replace("\n", "\n,,\n\n")).encode(),
        lambda text: (
            text.replace("gpus", "GPUs").replace("rack", "Rack").replace("H100\n", "h100\n").encode()
        ),
        lambda text: (text + text.partition("\n")[0]).encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(read, save):
    assert read(save=save) == read()


@pytest.mark.parametrize(
    "text", ["5400", "5400.0", "5400,0", "90m", "1h30m", "1,5h", "1:30:00", "0-01:30:00"]
)
def test_lengths_of_time(read, text):
    (job,) = read(f"gpus;arrival;duration\n1;{text};{text}")[1]
    assert job.arrival_ms == job.duration_ms == 1.5 * HOUR_MS


def test_arrivals_may_be_dates(read):
    jobs = read("gpus,arrival\n1,2026-09-17 16:00+02:00\n1,\n1,2026-09-17T15:00")[1]
    assert [(job.arrival_ms - parse_time("2026-09-17")) / HOUR_MS for job in jobs] == [14, 14, 15]


@pytest.mark.parametrize(
    "column, text, resource, amount",
    [
        ("cpu", "500m", "cpu", 500),
        ("cpu", "0.5", "cpu", 500),
        ("cpu_milli", "500", "cpu", 500),
        ("memory", "2 GiB", "memory", 2**31),
        ("memory", "2gb", "memory", 2 * 10**9),
        ("memory", "2147483648", "memory", 2**31),
        ("Memory GiB", "2", "memory", 2**31),
        ("memory_mib", "2048", "memory", 2**31),
    ],
)
def test_amounts(read, column, text, resource, amount):
    (job,) = read(f"gpus,{column}\n0,{text}")[1]
    assert job.gang.pod_set.needs.requests == {resource: amount}


def test_what_is_assumed_or_ignored_is_said(read):
    _, (job,), notes = read("gpus,memory,runtime\n0.25,1Gi,1h", "gpus,ram\n8,1Ti")
    assert (job.gang.pod_set.needs.gpus, job.duration_ms) == (1, None)
    assert notes == [
        "Jobs that ask for part of a GPU, and are given a whole one: 1.",
        "Jobs with no arrival, which come at the start: 1.",
        "Jobs with no duration, which never end: 1.",
        "Columns of the job list that are not used: runtime.",
        "Nodes that give no memory, and so never run out of it: 1.",
        "Columns of the node list that are not used: ram.",
    ]


def test_the_configs_levels_tell_racks_of_one_name_apart(read):
    nodes, jobs = "name,gpus,block,rack\na,4,x,1\nb,4,y,1", "pods,gpus,within\n2,4,rack"
    assert read(jobs, nodes)[1][0].gang.levels == ("rack", HOSTNAME)
    assert read(jobs, nodes, levels=("zone", "Block", "rack"))[1][0].gang.levels == (
        "block",
        "rack",
        HOSTNAME,
    )


@pytest.mark.parametrize(
    "jobs, message",
    [
        ("", "no header with the column gpus"),
        ("gpus\n", "lists no job"),
        ("gpus,num_gpu\n1,1", ":1: two columns give gpus"),
        ("name,gpus\nx,", ":2: gpus is empty"),
        ("gpus\n\n-1", ":3: gpus: '-1' is not a number"),
        ("gpus\n1e99", "up to 1,024"),
        ("gpus,pods\n1,0", "whole number from 1"),
        ("gpus,cpu\n1,0,5", "3 cells, but the header has 2"),
        ("gpus,memory\n1,512", "with its unit"),
        ("gpus,memory\n1,512m", "with its unit"),
        ("gpus,duration\n1,1:30", "such as 1h30m"),
        ("gpus;duration\n1;3.600", "thousands or a fraction"),
        ('gpus,duration\n1,"3,600"', "thousands or a fraction"),
        ("gpus,arrival\n1,01/02/2026", "such as 2026-09-17"),
        ("gpus,arrival\n1,2026-01-02\n1,5", ":3: arrival: give dates in all rows"),
        ("gpus,within\n1,row", "Use one of: node, rack"),
        ("gpus,scheduled_time,deletion_time\n1,5,4", "before scheduled_time"),
        ('name,gpus\n"x,1\ny,1', "not CSV"),
        ("name,gpus\nx,1\nTotal,1", "row of totals"),
    ],
)
def test_a_bad_job_list_says_where_and_why(read, jobs, message):
    with pytest.raises(FallowError, match=message):
        read(jobs)


@pytest.mark.parametrize(
    "nodes, message",
    [
        ("name,gpus\na,0", "no node with a GPU"),
        ("name,gpus\na,1.5", "whole number"),
        ("name,gpus,count\na,1,2\na-2,1,", ":3: there is already a node named a-2"),
        ("gpus,count\n1,1e9", "from 0 to 20,000"),
        ("gpus,count\n1,20000\n1,1", "may have 20,000 nodes"),
        ("name,gpus\nz\xfcrich,1", "not UTF-8"),
    ],
)
def test_a_bad_node_list_says_where_and_why(read, nodes, message):
    with pytest.raises(FallowError, match=message):
        read(nodes=nodes, save=lambda text: text.encode("latin-1"))


def test_too_many_jobs_are_refused(read, monkeypatch):
    monkeypatch.setattr(job_list, "MAX_JOBS", 4)
    with pytest.raises(FallowError, match=":6: a rehearsal may have 4 jobs"):
        read()


@pytest.mark.parametrize(
    "row, reason",
    [
        ("1,1,,,L4", "no node has a model that it accepts"),
        ("5,4,,,", "it asks for 20 GPUs, and its nodes have 16"),
        ("1,8,,,", "one node can give it at most 4 GPUs"),
        ("2,4,,node,", "one node can give it at most 4 GPUs"),
        ("3,4,,rack,", "one rack can give it at most 8 GPUs"),
        ("5,3,,,", "its pods can use at most 12 GPUs, as each must sit on one node"),
        ("1,1,49,,", "too few nodes have enough cpu"),
        ("1,0,49,,", "too few nodes have enough cpu"),
    ],
)
def test_why_a_job_can_never_fit(read, row, reason):
    hosts, jobs, _ = read(f"pods,gpus,cpu,within,models\n{row}")
    (misfit,) = compare(Layout(hosts), jobs, [("pack", "strict")], []).never_fit
    assert misfit.reason == reason


def test_the_command_shows_policies_side_by_side(read, tmp_path):
    read(JOBS.replace("pretrain", "[red]pre\x1btrain"))
    command = ["rehearse", "--nodes", tmp_path / "nodes.csv", "--jobs", tmp_path / "jobs.csv"]
    text = fallow(*command).stdout
    assert text.startswith("SIMULATED") and "[red]pre\\x1btrain" in text
    assert "Stranded GPU-hours 0.0 17.3 0.0" in " ".join(text.split())

    options = ["--policy", "spread", "--policy", "pack", "--queue", "strict", "-o", "json"]
    figures = json.loads(fallow(*command, *options).stdout)
    assert figures["simulated"] and [(run["policy"], run["queue"]) for run in figures["runs"]] == [
        ("spread", "strict"),
        ("pack", "strict"),
    ]
    # From its arrival at 1h until `tune` ends at 3h10m.
    train = figures["runs"][0]["shapes"]["2 x 4 GPUs within rack"]
    assert train["wait_p95_seconds"] == train["wait_seconds"]["fragmentation"] == 7800
    assert train["stranded_gpu_hours"] == pytest.approx(8 * 7800 / 3600)


def test_the_openb_trace_loads_as_it_is(test_data):
    hosts = read_nodes(test_data / "openb/openb_node_list_gpu_node.csv.gz")
    lists = {
        name: read_jobs(test_data / f"openb/openb_pod_list_{name}.csv.gz", hosts, ())
        for name in ("default", "gpuspec33", "multigpu50")
    }
    assert [len(each.jobs) for each in lists.values()] == [8152 - 897, 8152 - 897, 9061]
    figures = compare(Layout(hosts), lists["default"].jobs, [("pack", "backfill")], [])
    assert (figures.nodes, figures.gpus, figures.runs[0].overall.started) == (1213, 6212, 7255)
    assert round(figures.runs[0].held_gpu_hours, 3) == 59_612.211


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        (
            "arrival,duration,gpus\n46282.583333,8h,1\n46283,8h,1\n",
            "jobs.csv:2: arrival: '46282.583333' could",
        ),
        ("arrival;duration;gpus\n46282,58;8h;1\n;8h;1\n", "jobs.csv:2: arrival: '46282,58' could"),
        ("arrival,duration,gpus\n0,1,1\n1h,0.3333333,1\n", "jobs.csv:2: duration: '1' could"),
    ],
)
def test_a_spreadsheets_count_of_days_is_not_taken_for_seconds(read, jobs, message):
    with pytest.raises(FallowError, match=f"{message} be seconds, or a spreadsheet's count of days"):
        read(jobs)


@pytest.mark.parametrize("other", ["0", "46290s"])
def test_seconds_that_only_look_like_a_date_are_read(read, other):
    _, jobs, _ = read(f"arrival,duration,gpus\n46282,8h,1\n{other},8h,1\n")
    assert jobs[0].arrival_ms == 46_282_000
