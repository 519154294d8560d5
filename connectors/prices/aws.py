"""The bundled list: AWS's GPU instance types, with their on-demand prices."""

import csv
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class InstanceType(NamedTuple):
    cards: int
    usd_per_hour: str  # empty where AWS lists none


@cache
def aws_instances() -> dict[str, InstanceType]:
    rows = csv.DictReader(files("connectors").joinpath("aws_instances.csv").read_text("utf-8").splitlines())
    return {row["instance_type"]: InstanceType(int(row["cards"]), row["usd_per_hour"]) for row in rows}
