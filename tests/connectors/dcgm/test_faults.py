"""Xid errors and failed health checks go with a device's labels."""

import msgspec
import pytest

from connectors.dcgm.answers import Answer, parse_answer
from connectors.dcgm.fields import fields_by_name
from connectors.dcgm.layout import ExporterParser
from connectors.dcgm.samples import Samples
from tests.connectors.dcgm.reading import readings
from tests.support.amd import device_labels, device_lines

UTIL = 'DCGM_FI_DEV_GPU_UTIL{UUID="a"} 0'
OFF_THE_BUS = 'err_code="79",err_msg="GPU has fallen off the bus"'
MEMORY = 'health_error_code="DCGM_FR_VOLATILE_DBE_DETECTED",health_watch="MEM"'


@pytest.mark.parametrize(
    ("line", "faults"),
    [
        ('DCGM_FI_DEV_XID_ERRORS{UUID="a"} 48', ("Xid 48",)),
        ('dcgm_xid_errors {uuid="a"} 48.0', ("Xid 48",)),
        (f'DCGM_FI_DEV_XID_ERROR{{UUID="a",{OFF_THE_BUS}}} 79', ("Xid 79 (GPU has fallen off the bus)",)),
        ('DCGM_FI_DEV_XID_ERRORS{UUID="a",err_code="0",err_msg="No Error"} 0', ()),
        ('DCGM_FI_DEV_XID_ERRORS{UUID="a"} 9223372036854775794', ()),
        ('DCGM_FI_DEV_XID_ERRORS{UUID="a"} NaN', ()),
        (
            f'DCGM_EXP_GPU_HEALTH_STATUS{{UUID="a",{MEMORY}}} 20',
            ("failed health check (MEM, DCGM_FR_VOLATILE_DBE_DETECTED)",),
        ),
        ('DCGM_EXP_GPU_HEALTH_STATUS{UUID="a",health_watch="POWER"} 10', ()),
    ],
)
def test_dcgm(line, faults):
    (card,) = readings([UTIL, line])
    assert (card.faults, card.values) == (faults, {"gpu": 0})


def test_amd():
    lines = device_lines(device_labels("n1", 0), 0) + device_lines(device_labels("n1", 1), 0, healthy=0)
    assert [card.faults for card in readings(lines)] == [(), ("failed health check",)]


def test_a_message_is_one_short_line():
    (card,) = readings([f'DCGM_FI_DEV_XID_ERRORS{{UUID="a",err_msg="a\\nb\x1b{"c" * 5000}"}} 13'])
    assert card.faults[0].startswith(r"Xid 13 (a\nb\x1bc") and len(card.faults[0]) <= 160


def test_a_scraper_sees_one_come_and_go_under_the_same_labels():
    parser, seen = ExporterParser(fields_by_name()), []
    for code in (0, 0, 48, 48, 0):
        body = f'{UTIL}\nDCGM_FI_DEV_XID_ERRORS{{UUID="a"}} {code}\n'.encode()
        scrape = direct = parser.scrape(body, "n1", 1)
        if direct is None:
            parser.parse(body, samples := Samples("test", pytest.fail))
            (scrape,) = samples.scrapes(lambda *_: "n1", 1)
        seen.append((scrape.labels()[0].faults, direct is not None))
    assert seen == [((), False), ((), True), (("Xid 48",), False), (("Xid 48",), True), ((), False)]


def test_from_prometheus():
    result = [
        {"metric": {"__name__": name, "UUID": "a"}, "values": [[1.79e9, "0"], [1.79e9 + 30, value]]}
        for name, value in (("DCGM_FI_DEV_XID_ERRORS", "94"), ("DCGM_FI_DEV_GPU_UTIL", "0"))
    ]
    answer = msgspec.convert({"data": {"resultType": "matrix", "result": result}}, Answer)
    parse_answer(answer, fields_by_name(), samples := Samples("test", pytest.fail))
    scrapes = sorted(samples.scrapes(lambda *_: "n1"), key=lambda each: each.time_ms)
    assert [card.faults for scrape in scrapes for card in scrape.readings()] == [(), ("Xid 94",)]
