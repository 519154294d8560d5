"""A bad exporter costs its own node's samples and nothing else, and its cause is told."""

import asyncio
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

from common.times import DAY_MS, HOUR_MS
from connectors.clock import now_ms
from connectors.dcgm import download, limits
from connectors.dcgm.download import Downloader
from connectors.dcgm.limits import MIB
from tests.connectors.dcgm.faults import OK, OK_GZIP, bomb, drip, flood, hang
from tests.connectors.dcgm.reading import directory_of
from tests.connectors.dcgm.scraping import NODES, TOPICS, card, exporter_pod, nodes_in, scraping, url
from tests.support.objects import node
from tests.support.processes import free_ports

LINE = card("n4")[0].encode() + b"\n"


def devices(count, labels=""):
    return "".join(f'DCGM_FI_DEV_GPU_UTIL{{UUID="{each:036}"{labels}}} 0\n' for each in range(count)).encode()


def dated(offset_ms):
    return card("n4", now_ms() + offset_ms)[0].encode() + b"\n"


BAD = {
    "hangs at once": ("timeout", "no answer in time", [hang]),
    "hangs in the head": ("timeout", "no answer in time", [OK[:-2], hang]),
    "hangs in the body": ("timeout", "no answer in time", [OK, LINE, hang]),
    "drips": ("timeout", "no answer in time", [OK, LINE, drip]),
    "hangs up": ("connection", "", []),
    "cut short": ("connection", "", [b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n", LINE[:-2]]),
    "no last chunk": (
        "connection",
        "",
        [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(LINE), LINE)],
    ),
    "not HTTP": ("malformed", "", [b"\x00\xff not HTTP\r\n\r\n"]),
    "an error": ("status", "HTTP 500", [b"HTTP/1.1 500 Oops\r\n\r\n", LINE]),
    "empty": ("malformed", "no GPU field", [OK]),
    "a page": ("malformed", "no GPU field", [OK, b"<p>\xff\n" * 50]),
    "garbage": ("malformed", "more than 100 lines", [OK, LINE, b"<p>\xff\n" * 90_000]),
    "a bomb": ("malformed", "compressed", [OK_GZIP, bomb()[:100_000]]),
    "endless": ("size", "larger than 16 MiB", [OK, LINE, flood]),
    "many lines": ("size", "longer than 100,000 lines", [OK, LINE, b"\n" * 100_000]),
    "many series": ("series", "more than 2,048 label sets", [OK, devices(20_000)]),
    "long labels": ("series", "characters", [OK, devices(20, f',a="{"x" * 60_000}"')]),
    "too large a record": ("series", "256 KiB", [OK, devices(10, f',pod="{"x" * 60_000}"')]),
    "an hour ago": ("timestamps", "from now", [OK, dated(-HOUR_MS)]),
    "next year": ("timestamps", "from now", [OK, LINE, dated(365 * DAY_MS)]),
}


async def test_each_is_refused_with_its_cause_and_holds_up_nothing(
    tmp_path, serve, serve_raw, caplog, failures
):
    bad = {await serve_raw(*parts): (cause, words) for cause, words, parts in BAD.values()}
    redirect = f"HTTP/1.1 302 Found\r\nLocation: {url(serve(lambda: card('n4')))}\r\n\r\n"
    bad[await serve_raw(redirect.encode())] = ("status", "HTTP 302")
    good = serve(lambda: ["oops", *card("n1")])
    bad[free_ports(1)[0]] = ("connection", "")
    pods = [exporter_pod(f"gpu/dcgm-exporter-{port}", "n4", port) for port in bad]
    directory = directory_of(*pods, exporter_pod("gpu/dcgm-exporter", "n1", good))

    def untold():
        # On a busy machine any of them may first be too slow, so a later round has its true cause.
        return [
            (port, cause)
            for port, (cause, words) in bad.items()
            if not any(f"{url(port)}: cannot scrape ({cause})" in m and words in m for m in caplog.messages)
        ]

    async with scraping(tmp_path, directory, interval_ms=3000) as output:
        await output.until(lambda: not untold() and output.records)
        await output.until(lambda: output.watermark_ms > output.records[0].time_ms)

    assert nodes_in(output) == {"n1"}
    assert max(output.watermarks_ms.values()) <= now_ms() + 3000
    for cause, _ in bad.values():
        assert failures["exporter", cause] >= sum(cause == other for other, _ in bad.values())
    lines = {}
    for letter in output.letters:
        lines.setdefault(letter.source, set()).add(letter.line)
    assert lines.pop(url(good)) == {1}
    assert list(map(len, lines.values())) == [10, 10]


async def test_a_trouble_is_logged_when_it_begins_and_ends(tmp_path, serve, caplog, failures):
    caplog.set_level("INFO")
    lines = []
    urls = [url(serve(lambda: lines)).replace("//", "//user:secret@")]
    async with scraping(tmp_path, directory_of(*map(node, NODES)), urls=urls) as output:
        await output.until(lambda: failures.get(("exporter", "malformed"), 0) >= 2)
        lines += card("n1")
        await output.until(lambda: output.records)
    # Only a change of cause, as to a timeout on a busy machine, has it logged again.
    others = sum(failures.values()) - failures["exporter", "malformed"]
    assert 1 <= caplog.text.count("no GPU field") <= 1 + others
    assert "working again" in caplog.text
    assert "secret" not in caplog.text


async def test_samples_are_written_while_another_exporter_hangs(tmp_path, serve, serve_raw):
    released = asyncio.Event()
    slow = await serve_raw(lambda *_: released.wait(), OK, LINE)
    urls = [url(slow), url(serve(lambda: card("n1")))]
    async with scraping(tmp_path, directory_of(*map(node, NODES)), interval_ms=4000, urls=urls) as output:
        # The round is still open, for the watermark has not left it.
        await output.until(lambda: output.records and output.records[-1].time_ms == output.watermark_ms)
        assert nodes_in(output) == {"n1"}
        released.set()
        await output.until(lambda: nodes_in(output) == set(NODES))


async def downloads(urls, each_seconds, all_seconds):
    with closing(Downloader()) as downloader:
        return [each async for ended in downloader.each(urls, each_seconds, all_seconds) for each in ended]


async def test_many_large_answers_share_one_bound(serve_raw, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 8 * MIB)
    endless, good = url(await serve_raw(OK, flood)), url(await serve_raw(OK, LINE))
    tracemalloc.start()
    try:
        ended = dict(await downloads([*(f"{endless}?{each}" for each in range(10)), good], 60, 60))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ended.pop(good) == LINE
    assert {str(error) for error in ended.values()} == {"the largest of answers that pass 8 MiB in all"}
    assert peak_bytes < 40 * MIB  # the servers' own buffers are in it


async def test_hanging_exporters_do_not_take_turns(serve_raw):
    hanging, good = url(await serve_raw(hang)), url(await serve_raw(OK, LINE))
    with closing(Downloader()) as downloader:
        async for ended in downloader.each([*(f"{hanging}?{each}" for each in range(200)), good], 90, 90):
            if ended:
                break
    assert ended == [(good, LINE)]


async def test_few_answers_are_awaited_at_once_until_they_are_overdue(serve_raw, monkeypatch):
    clock, asked = SimpleNamespace(seconds=0), []

    async def note(_reader, _writer):
        asked.append(clock.seconds)

    monkeypatch.setattr(download, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(download, "_MOST_AWAITED", 5)
    hanging = url(await serve_raw(note, hang))
    with closing(Downloader()) as downloader:
        passes = downloader.each([f"{hanging}?{each}" for each in range(12)], 90, 90)
        for clock.seconds, count in enumerate((5, 10, 12)):
            while len(asked) < count:
                await anext(passes)
            await anext(passes), await anext(passes)
    assert asked == [0] * 5 + [1] * 5 + [2] * 2


async def test_a_busy_event_loop_does_not_leave_exporters_unasked(monkeypatch):
    clock = SimpleNamespace(seconds=0)

    async def sleep_behind_a_fold(_seconds):
        clock.seconds += 0.25
        await asyncio.sleep(0)

    monkeypatch.setattr(download, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(download, "asyncio", SimpleNamespace(sleep=sleep_behind_a_fold))
    (port,) = free_ports(1)
    ended = await downloads([f"http://127.0.0.1:{port}/?{each}" for each in range(500)], 2, 2)
    assert "overload" not in {error.cause for _, error in ended} and len(ended) == 500


async def test_with_few_open_files_those_that_work_go_first(
    tmp_path, serve, serve_raw, monkeypatch, failures
):
    monkeypatch.setattr(download, "_allow_open_files", lambda: 4)
    hanging = url(await serve_raw(hang))
    urls = [f"{hanging}?1", f"{hanging}?2", url(serve(lambda: card("n1")))]
    async with scraping(tmp_path, directory_of(*map(node, NODES)), urls=urls) as output:
        await output.until(lambda: len(output.records) >= 2)
    assert failures["exporter", "overload"] >= 1
    assert output.watermarks_ms[TOPICS.partition_of("n4")] >= output.records[-1].time_ms
