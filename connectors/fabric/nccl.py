"""Reads the text that nccl-tests prints.

Launchers and log collectors put all sorts of prefixes before a line, so nothing is matched at a line's start.
The columns have changed over the years, so they are taken from each run's own header.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

_COLLECTIVE = re.compile(r"Collective test starting:\s+(\S+)")
_SETTINGS = re.compile(r"nThread\s+\d+\s+nGpus\s+\d+")
_RANK = re.compile(r"Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+device\s")
_HEADER = re.compile(
    r"\b(?:size|bytes)\s+(?:count|N)\s+type\s+(?:(?:redop|op)\s+)?(root\s+)?((?:cpu)?time\s.*)"
)
_ROW = re.compile(
    r"(?<!\d)(\d{1,18})\s+\d+\s+(?:u?int\d*|char|half|float|double|bfloat16|fp?8\w*)\b(?:\s+[a-z]+\b)?(.*)"
)
_VERDICT = re.compile(r"Out of bounds values\s*:\s*(\d{1,18})\s+(?:OK|FAILED)")
_VALUE = re.compile(r"-?\d{1,18}(?:\.\d+)?(?:e[-+]?\d\d)?|N/A|-?inf|-?nan")

_MPI_TAG = re.compile(r"\[\d+,\d+\]<std(?:out|err)>:")  # Open MPI tags every write, also within a line
_NCCL_LOG = re.compile(r":\d+:\d+ \[\d+\] (?:\S+ ){0,2}NCCL ")  # follows the name of a host
_LEAST_VALUES = 4  # a row is written in pieces, each with at least a time, two bandwidths and a check
_LACKS_RANKS = "it lacks some of the `Rank` lines that name its hosts"
_MIXED = "its lines are mixed with another run's, as when nccl-tests is built without MPI=1"


class Peak(NamedTuple):
    bus_gb_per_second: float = 0
    message_bytes: int = 0


@dataclass
class Run:
    line: int  # where it starts
    collective: str = ""
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    peak: Peak = field(default_factory=Peak)
    fault: str = ""  # why it is no evidence

    def spoil(self, fault: str) -> None:
        self.fault = self.fault or fault


def read_runs(lines: Iterable[str]) -> list[Run]:
    reader = _Reader()
    for number, line in enumerate(lines, 1):
        reader.read(number, line)
    reader.abandon()
    return reader.runs


def collective_in(program: str) -> str:
    """all_reduce, for all_reduce_perf and all_reduce_perf_mpi alike."""
    return program.rpartition("/")[2].lower().partition("_perf")[0]


@dataclass
class _Table:
    has_root: bool
    columns: list[str]  # from the first time on
    row_line: int = 0  # of the row that is not yet whole; 0 if there is none
    row_bytes: int = 0
    row: list[str] = field(default_factory=list)


class _Reader:
    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._run: Run | None = None
        self._table: _Table | None = None
        self._groups: set[str] = set()
        self._awaits_settings = False

    def read(self, number: int, line: str) -> None:
        line = self._without_logging(line)
        if match := _COLLECTIVE.search(line):
            self._begin(number).collective = collective_in(match[1])
            self._awaits_settings = True
        elif _SETTINGS.search(line):
            if not self._awaits_settings:
                self._begin(number)
            self._awaits_settings = False
        elif match := _RANK.search(line):
            self._add_rank(self._run or self._begin(number), int(match[1]), match[2] or "0", match[3])
        elif (match := _HEADER.search(line)) and "busbw" in match[2].split():
            run = self._run or self._begin(number)
            if self._table:
                run.spoil(_MIXED)
            self._table = _Table(bool(match[1]), [name for name in match[2].split() if name != "timestamp"])
        elif match := _VERDICT.search(line):
            self._conclude(int(match[1]))
        elif self._run and self._table:
            self._read_row(self._run, self._table, number, line)

    def abandon(self) -> None:
        if self._run:
            self._run.spoil("it is cut off before the line `Out of bounds values`")

    def _begin(self, number: int) -> Run:
        self.abandon()
        self._run, self._table, self._groups = Run(number), None, set()
        self.runs.append(self._run)
        return self._run

    def _without_logging(self, line: str) -> str:
        """NCCL may log in the middle of a row, with no space between a number and the name of its host."""
        line = _MPI_TAG.sub(" ", line)
        if not (match := _NCCL_LOG.search(line)):
            return line
        if row := _ROW.search(line, match.end()):  # or a row may start in the middle of what NCCL logs
            return row[0]
        start, _, glued = line[: match.start()].rpartition(" ")
        hosts = self._run.hosts.values() if self._run and self._table and start.strip() else ()
        return f"{start} {glued.removesuffix(max(filter(glued.endswith, hosts), key=len, default=glued))}"

    def _add_rank(self, run: Run, rank: int, group: str, host: str) -> None:
        if rank in run.hosts:
            run.spoil(_MIXED)
        run.hosts[rank] = host
        self._groups.add(group)
        self._awaits_settings = False

    def _read_row(self, run: Run, table: _Table, number: int, line: str) -> None:
        if match := _ROW.search(line):
            self._check_whole(run, table)
            table.row_line, table.row_bytes, table.row = number, int(match[1]), _values(match[2])
        elif table.row_line and len(values := _values(line)) >= _LEAST_VALUES:
            table.row += values
        if table.row_line and len(values := table.row[table.has_root :]) == len(table.columns):
            _measure(run, table.row_bytes, list(zip(table.columns, values, strict=True)))
            table.row_line = 0

    def _check_whole(self, run: Run, table: _Table) -> None:
        if table.row_line:
            run.spoil(f"the row on line {table.row_line} does not match the header")

    def _conclude(self, wrong: int) -> None:
        run, self._run = self._run, None
        if run is None:
            if self.runs:
                self.runs[-1].spoil(_MIXED)
            return
        if self._table:
            self._check_whole(run, self._table)
        if wrong:
            run.spoil("it computed wrong values")
        if not run.hosts or max(run.hosts) >= len(run.hosts):
            run.spoil(_LACKS_RANKS)
        if len(self._groups) > 1:
            run.spoil(f"it was split into {len(self._groups)} groups, and its figures are of only one")
        if len(run.hosts) == 1:
            run.spoil("it had one rank, so nothing was sent")
        if not run.peak.bus_gb_per_second:
            run.spoil("it has no row with a bus bandwidth above zero")
        self._table = None


def _values(text: str) -> list[str]:
    """The longest stretch of numbers, which leaves out a prefix and a timestamp."""
    stretches = groupby(text.split(), lambda word: _VALUE.fullmatch(word) is not None)
    return max((list(words) for numeric, words in stretches if numeric), key=len, default=[])


def _measure(run: Run, message_bytes: int, cells: list[tuple[str, str]]) -> None:
    """Out-of-place and in-place results both count."""
    algorithm_gb_per_second = 0.0
    for column, text in cells:
        if column == "#wrong" and text not in ("0", "N/A"):
            run.spoil("it computed wrong values")
        elif column in ("algbw", "busbw") and not text[0].isdigit():
            run.spoil(f"it gives {text} as a bandwidth")
        elif column == "algbw":
            algorithm_gb_per_second = float(text)
        elif column == "busbw":
            if float(text) > run.peak.bus_gb_per_second:
                run.peak = Peak(float(text), message_bytes)
            if float(text) > algorithm_gb_per_second:  # no other collective moves more than its message
                run.collective = run.collective or "all_reduce"
            # That one moves 2(n-1)/n times as much, which gives away a list of ranks that was shortened.
            most = max(1, 2 - 2 / (len(run.hosts) or 1)) * algorithm_gb_per_second
            if float(text) > most * 1.001 + 0.02:  # allowing for the rounding of both
                run.spoil(_LACKS_RANKS)
