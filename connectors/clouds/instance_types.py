"""The instance types that come with a fixed set of cards."""

import csv
import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from typing import NamedTuple

# SageMaker HyperPod's `ml.p5.48xlarge` is EC2's `p5.48xlarge`.
HYPERPOD_PREFIX = "ml."


class InstanceType(NamedTuple):
    name: str  # as its cloud spells it
    cloud: str  # aws, gcp or azure
    cards: int  # a size that has part of a card shows it as one device, and so has 1
    vendor: str  # nvidia or amd
    model: str  # with the memory or the form where the cards of one name differ in it: `A100-40GB`
    vcpus: int


def known_instance_type(name: str) -> InstanceType | None:
    """In any letter case. None also where the buyer chooses the cards, as on GCP's n1 machines."""
    return _table().get(name.lower().removeprefix(HYPERPOD_PREFIX))


def types_like(cloud: str, model: str, cards: int, vcpus: int) -> list[InstanceType]:
    """Those that a machine may be, the most usual first. The exporter gives `model`, and may miss a card."""
    words = model_words(model)
    return [
        each
        for each in _table().values()
        if (each.cloud, each.vcpus) == (cloud, vcpus)
        and each.cards >= cards
        and model_words(each.model) <= words
    ]


def model_words(model: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", model.lower()))


def bundled_rows(file_name: str) -> Iterator[dict[str, str]]:
    return csv.DictReader(files(__package__).joinpath(file_name).read_text("utf-8").splitlines())


@cache
def _table() -> dict[str, InstanceType]:
    return {
        row["name"].lower(): InstanceType(
            row["name"], row["cloud"], int(row["cards"]), row["vendor"], row["model"], int(row["vcpus"])
        )
        for row in bundled_rows("instance_types.csv")
    }
