"""Asks thousands of exporters at once, in bounded time and memory.

dcgm-exporter drops a connection after 10 idle seconds, so every scrape needs a new one, and that is
half of what a sample costs. libcurl makes it in a quarter of aiohttp's time. It is polled, because a
pass over many connections costs less than a wake-up of the event loop for each.

No compression is asked for or undone. dcgm-exporter has none.
"""

import asyncio
import resource
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable

import pycurl

from connectors.dcgm import limits
from connectors.dcgm.limits import MIB, Cause, ScrapeError

_PAUSE_SECONDS = 0.02
_STARTS_PER_PASS = 128  # so that a pass keeps the event loop for some tens of milliseconds
_WANTED_FILES = 65_536
_CAUSES: dict[int, Cause] = {
    pycurl.E_FTP_WEIRD_SERVER_REPLY: "malformed",  # of any protocol, despite its name
    pycurl.E_UNSUPPORTED_PROTOCOL: "malformed",  # as it calls an answer with no status line
}

Downloaded = tuple[str, bytes | ScrapeError]  # a URL, and its body or why there is none


def _allow_open_files() -> int:
    """An exporter that hangs keeps a socket, and the usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


class _Transfer:
    def __init__(self, url: str) -> None:
        self.url = url
        self.chunks: list[bytes] = []
        self.size_bytes = 0
        self.error: ScrapeError | None = None


class Downloader:
    def __init__(self) -> None:
        self._multi = pycurl.CurlMulti()
        self._under_way: dict[pycurl.Curl, _Transfer] = {}
        self._spare: list[pycurl.Curl] = []
        self._held_bytes = 0
        self._most_at_once = _allow_open_files() // 2  # the rest are for the process's other roles
        self._ca_file = ssl.get_default_verify_paths().cafile

    def close(self) -> None:
        self._multi.close()
        for handle in (*self._under_way, *self._spare):
            handle.close()

    async def each(
        self, urls: Iterable[str], each_seconds: float, all_seconds: float
    ) -> AsyncIterator[list[Downloaded]]:
        """Asks in the order given. Yields often, with those that have ended meanwhile, and each URL once."""
        waiting, deadline = deque(urls), time.monotonic() + all_seconds
        while waiting or self._under_way:
            left_seconds = deadline - time.monotonic()
            if waiting and left_seconds < each_seconds / 10:
                reason = f"not asked in time, with {len(self._under_way):,} others under way"
                yield [(url, ScrapeError("overload", reason)) for url in waiting]
                waiting.clear()
            for _ in range(min(len(waiting), _STARTS_PER_PASS, self._most_at_once - len(self._under_way))):
                self._start(waiting.popleft(), min(each_seconds, left_seconds))
            yield self._advance()
            await asyncio.sleep(_PAUSE_SECONDS)

    def _start(self, url: str, seconds: float) -> None:
        handle = self._spare.pop() if self._spare else self._new_handle()
        handle.setopt(pycurl.URL, url.encode())
        handle.setopt(pycurl.TIMEOUT_MS, max(1, int(1000 * seconds)))
        self._under_way[handle] = _Transfer(url)
        self._multi.add_handle(handle)

    def _advance(self) -> list[Downloaded]:
        """Does what can be done without waiting. Returns those that have ended."""
        self._multi.perform()
        _, whole, broken = self._multi.info_read()
        ended = [self._end(handle, None) for handle in whole]
        return ended + [self._end(handle, _explained(code, words)) for handle, code, words in broken]

    def _new_handle(self) -> pycurl.Curl:
        # It follows no redirect. Exporters are found by name, so one could point anywhere.
        handle = pycurl.Curl()
        handle.setopt(pycurl.WRITEFUNCTION, lambda chunk: self._receive(self._under_way[handle], chunk))
        handle.setopt(
            pycurl.HTTPHEADER, ["Accept: text/plain", "Accept-Encoding: identity", "Connection: close"]
        )
        handle.setopt(pycurl.USERAGENT, "fallow")
        handle.setopt(pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1)
        handle.setopt(pycurl.FORBID_REUSE, True)
        handle.setopt(pycurl.BUFFERSIZE, 128 * 1024)
        handle.setopt(pycurl.NOSIGNAL, True)
        handle.setopt(pycurl.PROXY, "")  # one from the environment could not reach a pod's address
        if self._ca_file:
            handle.setopt(pycurl.CAINFO, self._ca_file)
        return handle

    def _receive(self, transfer: _Transfer, chunk: bytes) -> int:
        """libcurl gives up a transfer when this returns less than it was given."""
        if transfer.error:
            return 0
        transfer.chunks.append(chunk)
        transfer.size_bytes += len(chunk)
        self._held_bytes += len(chunk)
        if transfer.size_bytes > limits.MAX_BODY_BYTES:
            self._drop(transfer, f"the answer is larger than {limits.MAX_BODY_BYTES // MIB} MiB")
        elif self._held_bytes > limits.MAX_HELD_BYTES:
            largest = max(self._under_way.values(), key=lambda each: each.size_bytes)
            self._drop(largest, f"the largest of answers that pass {limits.MAX_HELD_BYTES // MIB} MiB in all")
        return 0 if transfer.error else len(chunk)

    def _drop(self, transfer: _Transfer, reason: str) -> None:
        self._held_bytes -= transfer.size_bytes
        transfer.chunks, transfer.size_bytes, transfer.error = [], 0, ScrapeError("size", reason)

    def _end(self, handle: pycurl.Curl, error: ScrapeError | None) -> Downloaded:
        status = handle.getinfo(pycurl.RESPONSE_CODE)
        self._multi.remove_handle(handle)
        self._spare.append(handle)
        transfer = self._under_way.pop(handle)
        self._held_bytes -= transfer.size_bytes
        if status not in (0, 200):
            return transfer.url, ScrapeError("status", f"HTTP {status}")
        return transfer.url, transfer.error or error or b"".join(transfer.chunks)


def _explained(code: int, words: str) -> ScrapeError:
    if code == pycurl.E_OPERATION_TIMEDOUT:
        return ScrapeError("timeout", "no answer in time")
    return ScrapeError(_CAUSES.get(code, "connection"), words)
