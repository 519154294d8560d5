import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.times import parse_time
from connectors.karpenter.fields import Fields
from connectors.karpenter.parse import parse_line
from schemas.records.karpenter import KarpenterLine, Replacement

TIME = "2026-09-17T09:30:00.250Z"
SENTENCE = "disrupting nodeclaim(s) via replace, terminating 1 nodes (4 pods) ash/p4d.24xlarge/spot"


def logged(message, **fields):
    fields = {key.replace("_", "-"): value for key, value in fields.items()}
    return json.dumps({"level": "INFO", "time": TIME, "logger": "controller", "message": message} | fields)


def disrupted(name):
    return {
        "Node": {"name": name},
        "NodeClaim": {"name": f"{name}-claim"},
        "instance-type": "g5.xlarge",
        "capacity-type": "spot",
    }


DELETED = logged("deleted node", Node={"name": "ash"})


def test_the_example_lines_of_every_version(test_data):
    examples = [json.loads(row) for row in (test_data / "karpenter-lines.jsonl").read_text().splitlines()]
    assert examples
    for example in examples:
        text, expected = example["line"], example["expect"]
        if example["karpenter"].startswith("v0.16."):
            with pytest.raises(ValueError, match=r"before v0\.20"):
                parse_line(text)
        elif expected["kind"] == "other":
            assert parse_line(text) is None, text
        else:
            if expected.get("savings_per_hour") is not None:
                expected["savings_per_hour"] = f"{expected['savings_per_hour']:.2f}"
            line = parse_line(text)
            assert {key: msgspec.to_builtins(getattr(line, key)) for key in expected} == expected, text


def test_a_decision_in_fields():
    line = parse_line(
        logged(
            "disrupting node(s)",
            reconcileID="r-1",
            command="Drifted/c-1: replace: nodepools=[a,b]: [ash, elm] -> [1 replacement] (savings: $-2.50)",
            decision="replace",
            pod_count=7,
            disrupted_nodes=[disrupted("ash"), disrupted("elm")],
            replacement_nodes=[{"capacity-type": "reserved", "instance-types": "x, y and 9 other(s)"}],
        )
    )
    assert line == KarpenterLine(
        time_ms=parse_time(TIME),
        logged_ms=parse_time(TIME),
        id=line.id,
        kind="disruption",
        nodes=["ash", "elm"],
        nodeclaims=["ash-claim", "elm-claim"],
        instance_types=["g5.xlarge", "g5.xlarge"],
        capacity_types=["spot", "spot"],
        nodepools=["a", "b"],
        decision="replace",
        reason="drifted",
        raw_reason="Drifted",
        command_id="c-1",
        reconcile_id="r-1",
        pod_count=7,
        pod_count_reliable=False,
        replacement=Replacement(1, ["reserved"], ["x", "y"], 9),
        savings_per_hour="-2.50",
    )


@pytest.mark.parametrize(
    ("words", "replacement"),
    [
        ("node from types x", Replacement(1, None, ["x"], 0)),
        ("on-demand node from types x, y and 2 other(s)", Replacement(1, ["on-demand"], ["x", "y"], 2)),
        ("3 spot and 0 on-demand, from types x", Replacement(3, ["spot"], ["x"], 0)),
        ("3 spot and 1 on-demand, from types x", Replacement(None, ["spot", "on-demand"], ["x"], 0)),
    ],
)
def test_a_decision_in_a_sentence(words, replacement):
    line = parse_line(logged(f"{SENTENCE} and replacing with {words}", reason="underutilized"))
    assert (line.kind, line.decision, line.reason) == ("disruption", "replace", "underutilized")
    assert (line.nodes, line.instance_types, line.capacity_types) == (["ash"], ["p4d.24xlarge"], ["spot"])
    assert (line.pod_count, line.pod_count_reliable, line.replacement) == (4, True, replacement)


def test_a_failed_command_is_not_a_decision():
    message = "failed terminating nodes while executing a disruption command"
    line = parse_line(logged(message, decision="delete", disrupted_nodes=[disrupted("ash")], error="timeout"))
    assert (line.kind, line.nodes, line.error) == ("command_failed", ["ash"], "timeout")


def test_a_claim_that_never_had_a_node_names_none():
    line = parse_line(logged("deleted nodeclaim", Node={"name": ""}, NodeClaim={"name": "ash-claim"}))
    assert (line.nodes, line.nodeclaims) == (None, ["ash-claim"])


@pytest.mark.parametrize("gap", ["\t", "    "])
def test_the_console_encoding(gap):
    line = parse_line(
        gap.join([TIME, "INFO", "controller.termination", "deleted node", '{"node": "ash"}\r\n'])
    )
    assert (line.kind, line.nodes, line.logged_ms) == ("node_deleted", ["ash"], parse_time(TIME))


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
@pytest.mark.parametrize(
    "prefix",
    [
        "2026-09-17T09:30:01.000000007Z ",
        "2026-09-17T09:30:01.000000007Z\t",
        "2026-09-17T11:30:01.000000007+02:00 stderr F ",
        "karpenter-0 controller ",
        "[pod/karpenter-0/controller] 2026-09-17T09:30:01.000000007Z ",
    ],
)
def test_prefixes_and_line_endings_change_nothing(prefix, ending):
    assert parse_line(prefix + DELETED + ending) == parse_line(DELETED)


@pytest.mark.parametrize("prefix", ["{}\t", "{} ", "{} stdout F ", "[pod/karpenter-0/controller] {} "])
def test_a_line_may_have_its_time_only_in_the_prefix(prefix):
    entry = json.loads(DELETED)
    assert (
        parse_line(prefix.format(entry.pop("time")) + json.dumps(entry)).logged_ms
        == parse_line(DELETED).logged_ms
    )


def test_different_lines_have_different_ids():
    lines = [DELETED, DELETED.replace("ash", "elm"), DELETED.replace(".250Z", ".251Z")]
    assert len({parse_line(line).id for line in lines}) == 3


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \r\n",
        logged("Starting workers"),
        logged("computed new nodeclaim(s) to fit pod(s)", nodes=3),
        logged("deleted node and more"),
        f'{TIME}\tERROR\tcontroller\tcould not schedule, overhead={{"cpu":"1"}}\t{{"pod": "a/b"}}',
    ],
)
def test_lines_of_no_interest(text):
    assert parse_line(text) is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("panic: runtime error", "not a line of Karpenter's log"),
        ("[1, 2]", "not a line of Karpenter's log"),
        (DELETED[:-9], "not valid JSON"),
        (DELETED + DELETED, "not valid JSON"),
        ('{"a":' * 100_000, "not valid JSON"),
        ('{"message": 7}', "`message` is missing or is not a string"),
        ('{"message": "deleted node"}', "time"),
        (logged("deleted node", time="noon"), "'noon' is not a time"),
        (logged("deleted node", Node=["ash"]), r"\$\.Node"),
        (logged("launched nodeclaim", allocatable={"nvidia.com/gpu": "many"}), "nvidia.com/gpu"),
        (logged("disrupting node(s)", disrupted_nodes=[disrupted("ash")], pod_count=-1), "pod-count"),
        (logged("disrupting node(s)"), "names no nodes"),
        (logged(SENTENCE.removesuffix("/spot")), "name/instance-type/capacity-type"),
        (logged("Consolidating via Replace, terminating 1 nodes ash/p3.2xlarge"), r"before v0\.20"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_malformed_line_gives_its_reason(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse_line(text)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.sampled_from(["name", "Node", "NodeClaim"]), values),
    max_leaves=4,
)


@given(
    message=st.sampled_from([SENTENCE, "disrupting node(s)", "created nodeclaim", "command succeeded"]),
    key=st.sampled_from(Fields.__struct_encode_fields__),
    value=JSON_VALUES,
)
def test_any_value_of_a_field_gives_a_valid_record_or_a_value_error(message, key, value):
    entry = json.loads(logged(message, disrupted_nodes=[disrupted("ash")]))
    try:
        line = parse_line(json.dumps(entry | {key: value}))
    except ValueError:
        return
    assert msgspec.json.decode(msgspec.json.encode(line), type=KarpenterLine | None) == line


@pytest.mark.parametrize("filler", [" ", "\t", "1", "a", "via a", "nodepools=[", "(savings: $1", f"{TIME} "])
def test_a_very_long_line_is_read(filler):
    """A pattern that backtracks would take hours over these."""
    long = filler * 500_000
    for text in (
        logged("command succeeded", command=long),
        logged(f"failed to disrupt nodes {long}"),
        logged("created nodeclaim", instance_types=long),
        f"{long}{DELETED}",
        f"{TIME}\tINFO\tcontroller\tfailed to disrupt nodes {long}",
    ):
        assert parse_line(text).logged_ms == parse_time(TIME)


@pytest.mark.parametrize(
    ("text", "decision"),
    [
        (logged("disrupting node(s)", disrupted_nodes=[disrupted("ash")], decision="no-op"), None),
        (logged("disrupting node(s)", command="Re-pack/c-1: no-op: [ash]"), None),
        (logged(SENTENCE.replace("via replace", "via no-op")), None),
        (logged(f"{SENTENCE} and replacing with a fleet of 2"), "replace"),
    ],
)
def test_a_command_in_new_words_still_names_its_nodes(text, decision):
    line = parse_line(text)
    assert (line.kind, line.nodes, line.decision) == ("disruption", ["ash"], decision)


def test_gpus_are_a_quantity():
    assert parse_line(logged("launched nodeclaim", allocatable={"nvidia.com/gpu": "1k"})).gpus == 1000
