"""Targets for the parsers of lines and single values. Each returns whether its input was wholly accepted."""

import json
from functools import partial

import msgspec

from common.times import LATEST_MS, SECOND_MS, Duration, Instant, format_time, parse_time
from connectors.dcgm.answers import Answer, parse_answer
from connectors.dcgm.exposition import parse_exposition
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.layout import ExporterParser
from connectors.dcgm.limits import ScrapeError
from connectors.dcgm.samples import Samples
from connectors.karpenter.container_log import _split_stamp
from connectors.karpenter.inbox import LineBuffer
from connectors.karpenter.instances import add_instances
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.records import Records
from fallow.options import parse_selector
from schemas.records.karpenter import KarpenterLine
from schemas.records.lifecycle import LifecycleRecord, Pod
from schemas.records.objects import ObjectRecord
from schemas.records.quantities import to_resources
from schemas.records.samples import Scrape
from schemas.records.scheduling import Resources, Selector, selects
from tests.fuzz import cluster
from tests.support import stacks

FIELDS = fields_by_name()


def check_survives_the_bus(value, kind):
    assert msgspec.json.decode(msgspec.json.encode(value), type=kind) == value


def _scrapes(parse):
    letters = []
    parse(samples := Samples("fuzz", letters.append))
    scrapes = samples.scrapes(lambda *_: "ash", cluster.PERIOD.start_ms)
    for scrape in scrapes:
        check_survives_the_bus(scrape, Scrape)
        # Reading leaves out a value that is out of range, so packing again shows whether a parser let one by.
        assert Scrape.of(scrape.time_ms, scrape.node, scrape.readings()) == scrape, "a value is out of range"
    return _spelled_out(scrapes), letters, samples.counts


def _spelled_out(scrapes):
    found = [(each.time_ms, sorted(each.readings(), key=lambda reading: reading.device)) for each in scrapes]
    return sorted(found, key=lambda pair: pair[0])


def exposition(mutator, _):
    """Whatever an exporter's parser has learnt from earlier scrapes, it agrees with a plain parse."""
    parser, body = ExporterParser(FIELDS), cluster.scrape().encode()
    changed, is_accepted = mutator.data(body.decode(), 2), True
    for each in (body, changed, changed, mutator.data(changed.decode(errors="replace"), 1), body):
        lines = each.decode(errors="replace").split("\n")
        scrapes, letters, counts = _scrapes(partial(parse_exposition, lines, FIELDS))
        try:
            direct = parser.scrape(each, "ash", cluster.PERIOD.start_ms)
            cached, _, cached_counts = _scrapes(partial(parser.parse, each))
        except ScrapeError:  # past a limit
            return False
        assert (cached, cached_counts) == (scrapes, counts), "the layout gives other values"
        assert direct is None or _spelled_out([direct]) == scrapes, "the layout gives another record"
        is_accepted &= not letters
    return is_accepted


def prometheus_answers(mutator, _):
    try:
        answer = msgspec.json.decode(json.dumps(mutator.document(cluster.answer())), type=Answer)
        _, letters, _ = _scrapes(partial(parse_answer, answer, FIELDS))
    except ValueError as error:
        assert "at `$[" not in str(error), error
        return False
    return not letters


def karpenter_log(mutator, _):
    """As the kubelet gives it: JSON or console lines, after a stamp and perhaps another tool's prefix."""
    entry, rng = mutator.rng.choice(cluster.cluster().log), mutator.rng
    fields = {key: value for key, value in entry.items() if key not in ("time", "message")}
    console = f"{entry['time']}\tINFO\tcontroller\t{entry['message']}\t{json.dumps(fields)}"
    stamp = "2026-09-17T14:59:00.123456789Z " + rng.choice(["", "stdout F ", "karpenter-5d controller "])
    if rng.random() < 0.5:
        line = (stamp + json.dumps(mutator.document(entry))).encode()
    else:
        line = mutator.data(stamp + rng.choice([json.dumps(entry), console]))
    letters = []
    inbox = LineBuffer(0, letters.append, None)
    inbox.add("fuzz", None, _split_stamp(line)[1])
    for record in inbox.take_until(LATEST_MS):
        check_survives_the_bus(add_instances(record, cluster.cluster().settings), KarpenterLine)
    return not letters


def sharing_annotations(mutator, _):
    """Whatever a node's register and a pod's annotations say, their records are valid."""
    form = mutator.rng.choice(["json", "seven", "nine", "volcano"])
    asked = {"gpu-fraction": "0.25", "gpu-memory": "2000", "gpu-fraction-num-devices": "2"}
    documents = [
        stacks.layered_node("oak", 2, form),
        stacks.reservation("oak", 0)[1],
        stacks.layered_pod("lab/layered", "oak", [0, 1], 3000, 25, volcano=form == "volcano"),
        stacks.sharer("lab/sharer", "oak", [0, 1], dict(mutator.rng.sample(sorted(asked.items()), 2))),
    ]
    said = mutator.rng.choice(documents)["metadata"]["annotations"]
    said |= {key: mutator.data(text, 2).decode(errors="replace") for key, text in said.items()}
    records = Records(cluster.cluster().settings)
    for number, document in enumerate(documents):
        document["metadata"]["uid"] = str(number)
        records.see(Observation(parse_object(document), cluster.PERIOD.start_ms))
    lifecycle, objects = records.drain()
    check_survives_the_bus(lifecycle, list[LifecycleRecord])
    check_survives_the_bus(objects, list[ObjectRecord])
    return [len(each.devices) for each in lifecycle if isinstance(each, Pod)] == [2, 2]


def _parsed(mutator, parse, *examples):
    """None if it is refused in Fallow's words, which quote the text. Python's own do not."""
    text = mutator.data(mutator.rng.choice(examples), 2).decode(errors="replace")
    try:
        return parse(text)
    except ValueError as error:
        assert "such as" in str(error) or " is not " in str(error), error
        return None


def quantities(mutator, _):
    resource = mutator.rng.choice(["cpu", "memory"])
    found = _parsed(mutator, lambda text: to_resources({resource: text}), "500m", "1.5Gi", "12e6", "8")
    check_survives_the_bus(found, Resources | None)
    return found is not None


def selectors(mutator, _):
    selector = _parsed(
        mutator, parse_selector, "a.io/b=c,!d", "zone in (a, b),tier notin (x)", "cards>4,e!=f"
    )
    check_survives_the_bus(selector, Selector | None)
    selects(selector or (), {"cards": "8", "zone": "a"})
    return selector is not None


def durations(mutator, _):
    duration = _parsed(mutator, Duration.parse, "30s", "1h30m", "1.5d", "7d 12h")
    if duration and duration.ms < LATEST_MS:
        assert Duration.parse(str(duration)).ms == duration.ms // SECOND_MS * SECOND_MS
    return duration is not None


def times(mutator, _):
    time_ms = _parsed(mutator, parse_time, "2026-09-17T14:00:00.250Z", "2026-09-17 16:00+02:00", "2026-09-17")
    check_survives_the_bus(time_ms, Instant | None)
    assert time_ms is None or parse_time(format_time(time_ms)) == time_ms
    return time_ms is not None
