"""Simulated dcgm-exporters, one for each node of a fleet, each at a loopback address of its own.

Like the real one they answer chunked and uncompressed, and drop a connection after 10 idle seconds.
An answer is joined from lines that were formatted beforehand, so that serving costs far less than scraping.
"""

import asyncio
import random
import re
import socket
import time
from collections import Counter
from ipaddress import IPv4Address

from benchmarks.fleet import CARDS

_FIRST_ADDRESS = IPv4Address("127.1.0.1")
_LISTENERS = 32  # so that a whole round of connections fits in their queues
_IDLE_SECONDS = 10
_ROWS = 20_000  # enough that a message seldom holds one twice, which would flatter its compression
_ENERGY = "DEV_TOTAL_ENERGY_CONSUMPTION"
_SCRAPER = re.compile(rb"\?for=(\S+)")
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n"


def _values(load, noise):
    """The 21 fields of a default exporter."""
    used_mib = round(30_000 + 20_000 * load)
    return {
        "DEV_SM_CLOCK": 1980 if load else 345,
        "DEV_MEM_CLOCK": 2619,
        "DEV_MEMORY_TEMP": round(35 + 35 * load + 3 * noise()),
        "DEV_GPU_TEMP": round(30 + 40 * load + 3 * noise()),
        "DEV_POWER_USAGE": round(70 + 600 * load + 5 * noise(), 3),
        _ENERGY: 0,
        "DEV_PCIE_REPLAY_COUNTER": 0,
        "DEV_GPU_UTIL": round(100 * load),
        "DEV_MEM_COPY_UTIL": round(40 * load),
        "DEV_ENC_UTIL": 0,
        "DEV_DEC_UTIL": 0,
        "DEV_XID_ERRORS": 0,
        "DEV_FB_FREE": 81_000 - used_mib,
        "DEV_FB_USED": used_mib,
        "DEV_NVLINK_BANDWIDTH_TOTAL": round(9000 * load * noise()),
        "DEV_VGPU_LICENSE_STATUS": 0,
        "PROF_GR_ENGINE_ACTIVE": 0.95 * load,
        "PROF_PIPE_TENSOR_ACTIVE": 0.5 * load,
        "PROF_DRAM_ACTIVE": 0.4 * load,
        "PROF_PCIE_TX_BYTES": round(1e9 * load * noise()),
        "PROF_PCIE_RX_BYTES": round(1e9 * load * noise()),
    }


def _line_ends(values):
    return [(b"} %f\n" if isinstance(value, float) else b"} %d\n") % value for value in values.values()]


class Exporters:
    def __init__(self, fleet):
        self.scrapes = Counter()  # by the `for` of the URL, or else "fallow"
        self._fleet, self._chance = fleet, random.Random(1)
        self._sockets = [_loopback_listener() for _ in range(_LISTENERS)]
        self.addresses = {
            node: (str(_FIRST_ADDRESS + number), self._sockets[number % _LISTENERS].getsockname()[1])
            for number, node in enumerate(fleet.nodes)
        }
        self._nodes = {
            host: (number, node) for number, (node, (host, _)) in enumerate(self.addresses.items())
        }
        self._labels = {}  # by node: who held its cards, and each card's labels then

        noise = self._chance.random
        self._rows = {
            works: [_line_ends(_values((0.3 + 0.7 * noise()) * works, noise)) for _ in range(_ROWS)]
            for works in (False, True)
        }
        fields = list(_values(0.0, noise))
        self._energy_index = fields.index(_ENERGY)
        # Three parts to a line: its name, its labels, and its value.
        self._parts = []
        for field in fields:
            comments = f"# HELP DCGM_FI_{field} A simulated field.\n# TYPE DCGM_FI_{field} gauge\n"
            for card in range(CARDS):
                self._parts += [f"{'' if card else comments}DCGM_FI_{field}{{".encode(), b"", b""]

    async def start(self):
        for each in self._sockets:
            await asyncio.get_running_loop().create_server(lambda: _Connection(self), sock=each, backlog=4096)

    def body(self, host):
        number, node = self._nodes[host]
        places = [place for place in self._fleet.nodes[node] for _ in range(place.cards)]
        holders = [place.holders for place in places]
        if node not in self._labels or self._labels[node][0] != holders:
            self._labels[node] = holders, [_labels(number, node, *each) for each in enumerate(holders)]
        parts, elapsed_ms = self._parts, time.time() * 1000 - self._fleet.start_ms
        parts[1::3] = self._labels[node][1] * (len(parts) // (3 * CARDS))
        for card, place in enumerate(places):
            ends = self._rows[place.works][int(self._chance.random() * _ROWS)]
            ends[self._energy_index] = b"} %d\n" % (1e9 + elapsed_ms * (300 + card + number / 1000))
            parts[3 * card + 2 :: 3 * CARDS] = ends
        return b"".join(parts)


def _labels(number, node, card, holders):
    held = "".join(f',container="main",namespace="{each.namespace}",pod="{each.pod}"' for each in holders)
    return (
        f'gpu="{card}",UUID="GPU-{random.Random(number * CARDS + card).getrandbits(32):08x}-69c4-b61d-e0bc-'
        f'{number * CARDS + card:012x}",pci_bus_id="00000000:5{card}:00.0",device="nvidia{card}",'
        f'modelName="NVIDIA H100 80GB HBM3",Hostname="{node}",DCGM_FI_DRIVER_VERSION="580.105.08"{held}'
    ).encode()


def _loopback_listener():
    """It answers at every address of the loopback device, and on no other device."""
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    listener.bind(("", 0))
    return listener


class _Connection(asyncio.Protocol):
    def __init__(self, exporters):
        self._exporters, self._request, self._closing = exporters, b"", None

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._request += data
        if not self._request.endswith(b"\r\n\r\n"):
            return
        request, self._request = self._request.lower(), b""
        body = self._exporters.body(self._transport.get_extra_info("sockname")[0])
        self._transport.write(b"%b%x\r\n%b\r\n0\r\n\r\n" % (_HEAD, len(body), body))
        scraper = _SCRAPER.search(request)
        self._exporters.scrapes[scraper[1].decode() if scraper else "fallow"] += 1
        if self._closing:
            self._closing.cancel()
        if b"connection: close" in request:
            self._transport.close()
        else:
            self._closing = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._transport.close)
