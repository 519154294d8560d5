"""Asks thousands of exporters at once, in bounded time and memory.

dcgm-exporter drops a connection after 10 idle seconds, so every scrape needs a new one, and that is
half of what a sample costs. libcurl makes it in a quarter of aiohttp's time. It is polled, because a
pass over many connections costs less than a wake-up of the event loop for each.

No compression is asked for or undone. dcgm-exporter has none.

A pod's address says nothing of TLS, so a pod that turns plain HTTP away is asked over TLS. With no CA
given, its certificate is taken on trust, as by the kubelet's probes: that is no weaker than HTTP, and nothing
secret is sent.
"""

import asyncio
import resource
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from itertools import takewhile

import pycurl

from common.errors import FallowError
from connectors.dcgm import limits
from connectors.dcgm.limits import MIB, Cause, ScrapeError

_STARTS_PER_SECOND = 6400  # so that the process's other roles get their turns
# Small passes keep few bodies in memory and in the CPU's cache. But each pass looks at every transfer.
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _PAUSE_SECONDS_A_TRANSFER = 0.005, 0.02, 25e-6
# Answers that are held up come all at once, and each is then in memory. One that is overdue makes room.
_MOST_AWAITED, _OVERDUE_SECONDS = 96, 0.25
_STARTING_SHARE = 0.1  # of a round, in which all are asked even if none answers
_WANTED_FILES = 65_536
_CAUSES: dict[int, Cause] = {
    pycurl.E_FTP_WEIRD_SERVER_REPLY: "malformed",  # of any protocol, despite its name
    pycurl.E_UNSUPPORTED_PROTOCOL: "malformed",  # as it calls an answer with no status line
}
# How a server of TLS ends a plain request, unless it answers 400 as Go's and nginx do.
_TURNED_AWAY = (*_CAUSES, pycurl.E_GOT_NOTHING, pycurl.E_RECV_ERROR)

Downloaded = tuple[str, bytes | ScrapeError]  # a URL, and its body or why there is none


def _allow_open_files() -> int:
    """An exporter that hangs keeps a socket, and the usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


class _Transfer:
    def __init__(self, url: str, deadline: float, plain_error: ScrapeError | None = None) -> None:
        self.url = url
        self.began = time.monotonic()
        self.deadline = deadline
        self.plain_error = plain_error  # of the request that this one repeats over TLS
        self.chunks: list[bytes] = []
        self.size_bytes = 0
        self.error: ScrapeError | None = None


class Downloader:
    def __init__(self, ca_file: str | None = None, *, are_pods: bool = False) -> None:
        """With `are_pods`, each URL is `http://` and a pod's address, whichever way that pod serves."""
        if ca_file:
            try:
                ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise FallowError(f"cannot read dcgm.ca_file: {error}") from error
        self._are_pods = are_pods
        self._only_tls = are_pods and bool(ca_file)
        self._secure: set[str] = set()  # the pods that have answered over TLS
        self._multi = pycurl.CurlMulti()
        self._under_way: dict[pycurl.Curl, _Transfer] = {}
        self._spare: list[pycurl.Curl] = []
        self._held_bytes = 0
        self._most_at_once = _allow_open_files() // 2  # the rest are for the process's other roles
        self._ca_file = ca_file or ssl.get_default_verify_paths().cafile

    def close(self) -> None:
        self._multi.close()
        for handle in (*self._under_way, *self._spare):
            handle.close()

    async def each(
        self, urls: Iterable[str], each_seconds: float, all_seconds: float
    ) -> AsyncIterator[list[Downloaded]]:
        """Asks in the order given. Yields often, with those that have ended meanwhile, and each URL once."""
        waiting, deadline = deque(urls), time.monotonic() + all_seconds
        self._secure.intersection_update(waiting)
        paused_seconds, waves = 0.0, 1 + len(waiting) // _MOST_AWAITED
        overdue_seconds = min(_OVERDUE_SECONDS, _STARTING_SHARE * all_seconds / waves)
        while waiting or self._under_way:
            left_seconds = deadline - time.monotonic()
            if waiting and left_seconds < each_seconds / 10:
                reason = f"not asked in time, with {len(self._under_way):,} others under way"
                yield [(url, ScrapeError("overload", reason)) for url in waiting]
                waiting.clear()
            # By the pause as it was, or a busy event loop would make the passes both few and small.
            starts = round(_within_limits(paused_seconds) * _STARTS_PER_SECOND)
            awaited = self._begun_within(overdue_seconds)
            room = min(self._most_at_once - len(self._under_way), _MOST_AWAITED - awaited)
            for _ in range(min(len(waiting), starts, room)):
                self._start(_Transfer(waiting.popleft(), time.monotonic() + min(each_seconds, left_seconds)))
            yield self._advance()
            paused_seconds = await self._pause(has_more=bool(waiting))

    def _begun_within(self, seconds: float) -> int:
        """How many of the transfers that are under way."""
        since, newest_first = time.monotonic() - seconds, reversed(self._under_way.values())
        return sum(1 for _ in takewhile(lambda each: each.began > since, newest_first))

    async def _pause(self, *, has_more: bool) -> float:
        """Returns how many seconds it took."""
        began, wanted_seconds = time.monotonic(), len(self._under_way) * _PAUSE_SECONDS_A_TRANSFER
        await asyncio.sleep(_within_limits(wanted_seconds) if has_more else _LONGEST_PAUSE_SECONDS)
        return time.monotonic() - began

    def _start(self, transfer: _Transfer) -> None:
        url = transfer.url
        if self._only_tls or url in self._secure:
            url = url.replace("http://", "https://", 1)
        handle = self._spare.pop() if self._spare else self._new_handle()
        handle.setopt(pycurl.URL, url.encode())
        handle.setopt(pycurl.TIMEOUT_MS, max(1, int(1000 * (transfer.deadline - time.monotonic()))))
        self._under_way[handle] = transfer
        self._multi.add_handle(handle)

    def _advance(self) -> list[Downloaded]:
        """Does what can be done without waiting. Returns those that have ended."""
        self._multi.perform()
        _, whole, broken = self._multi.info_read()
        ended = [self._end(handle) for handle in whole] + [self._end(*each) for each in broken]
        return [each for each in ended if each]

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
        if self._are_pods:
            # It would keep each address as if it were a name, and go through them all at each request.
            handle.setopt(pycurl.DNS_CACHE_TIMEOUT, 0)
            handle.setopt(pycurl.SSL_VERIFYHOST, 0)  # no certificate names a pod's address
            handle.setopt(pycurl.SSL_VERIFYPEER, self._only_tls)
        if self._only_tls:
            handle.unsetopt(pycurl.CAPATH)  # or any certificate of a public CA would do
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

    def _end(self, handle: pycurl.Curl, code: int = 0, words: str = "") -> Downloaded | None:
        """None if it is asked again, over TLS."""
        status = handle.getinfo(pycurl.RESPONSE_CODE)
        self._multi.remove_handle(handle)
        self._spare.append(handle)
        transfer = self._under_way.pop(handle)
        self._held_bytes -= transfer.size_bytes
        url, error = transfer.url, transfer.error or (_explained(code, words) if code else None)
        if status not in (0, 200):
            error = ScrapeError("status", f"HTTP {status}")
        if error is None:
            return url, b"".join(transfer.chunks)
        if url in self._secure:
            if not status:  # it may serve no TLS, or another pod may have its address by now
                self._secure.remove(url)
                if first := transfer.plain_error:
                    error = ScrapeError(first.cause, f"{first}; and over TLS: {error}")
        elif (
            self._are_pods and not self._only_tls and (status == 400 or (not status and code in _TURNED_AWAY))
        ):
            self._secure.add(url)
            self._start(_Transfer(url, transfer.deadline, error))
            return None
        return url, error


def _within_limits(pause_seconds: float) -> float:
    return min(max(pause_seconds, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)


def _explained(code: int, words: str) -> ScrapeError:
    if code == pycurl.E_OPERATION_TIMEDOUT:
        return ScrapeError("timeout", "no answer in time")
    return ScrapeError(_CAUSES.get(code, "connection"), words)
