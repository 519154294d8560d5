"""Prints each team's GPU cost and its idle part, as CSV. It needs only `pip install pandas pyarrow`.

fallow ledger export september.parquet --month 2026-09
python cost_by_team.py september.parquet
"""

import argparse
import sys
from decimal import Decimal

import pandas as pd


def cost_by_team(path):
    columns = ["billing_month", "team", "state", "gpu_seconds", "cost", "currency"]
    # Arrow's types keep money as exact decimals. Floats would not add up to the ledger's total.
    entries = pd.read_parquet(path, columns=columns, dtype_backend="pyarrow")
    # Free GPUs have no team, and unpriced time has no currency. A group of nulls would be dropped.
    entries["team"] = entries.team.fillna("").replace("", "(no team)")
    entries["currency"] = entries.currency.fillna("(unpriced)")
    entries["idle_cost"] = entries.cost.where(entries.state == "idle", Decimal(0)).where(entries.cost.notna())
    # A correction reverses an entry with a negative one, so all rows are summed.
    groups = entries.groupby(["billing_month", "team", "currency"])
    return groups[["gpu_seconds", "cost", "idle_cost"]].sum(min_count=1)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parquet")
    table = cost_by_team(options.parse_args().parquet)
    table.map(lambda amount: f"{amount:f}", na_action="ignore").to_csv(sys.stdout)
