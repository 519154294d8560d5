"""What a process loads. Each test has an interpreter of its own."""

import sys

from tests.install.installing import ROOT, run_in


def python(folder, code):
    return run_in(folder, sys.executable, "-c", code, python_path=ROOT)


def test_the_kubernetes_library_is_whole_after_fallow_has_used_it(tmp_path, cluster):
    code = f"""
import asyncio, sys
from connectors.kubernetes.api.client import connect
from schemas.settings.config import KubernetesSettings

async def main():
    async with connect(KubernetesSettings(kubeconfig="{cluster.kubeconfig}")) as api:
        await api.get("/api")
    print("kubernetes_asyncio.client.api" in sys.modules)
    from kubernetes_asyncio import client, config
    async with await config.new_client_from_config("{cluster.kubeconfig}") as api:
        print((await client.CoreV1Api(api).read_namespace("default")).status.phase)

asyncio.run(main())
"""
    assert python(tmp_path, code) == "False\nActive\n"


def test_no_role_loads_the_kubernetes_library_before_it_connects(tmp_path):
    code = """
import sys
import fallow.cli, fallow.dashboard.app, fallow.run, fallow.sources, sinks.chat.sink, sinks.reaper.sink

fallow.cli.app(["demo"], standalone_mode=False)
print("kubernetes_asyncio" in sys.modules)
"""
    assert python(tmp_path, code).endswith("\nFalse\n")


def test_only_the_pandas_extra_needs_pyarrow(tmp_path):
    """The tests' environment has it, and polars would use it without a word."""
    code = """
import sys
sys.modules["pyarrow"] = sys.modules["pandas"] = None
import polars as pl
import fallow.offline.audit
from connectors.bills.bill import read_parts
from pathlib import Path
from sinks.ledger.exports.batch import Batch
from sinks.ledger.exports.tabular import write_parquet
from tests.connectors.bills.simulated import focus

lines = pl.DataFrame([focus("1.5")])
with open("bill.parquet", "wb") as file:
    write_parquet(iter([Batch(lines, [], lines.columns)]), file)
print(read_parts([Path("bill.parquet")], ())[0].billed_nanos)
"""
    assert python(tmp_path, code) == "1500000000\n"
