"""What is refused of a source of samples, and why. docs/sources.md gives the same limits."""

from typing import Literal

from schemas.records.samples import Scrape

MIB = 1024 * 1024

# One scrape of one exporter.
LONGEST_SCRAPE_SECONDS = 10
MAX_BODY_BYTES = 16 * MIB
MAX_BODY_LINES = 100_000
MAX_BAD_LINES = 100
MAX_SERIES = 2048
MAX_SERIES_CHARS = MIB  # of their labels together, which are slow to take apart
# All scrapes that are under way.
MAX_HELD_BYTES = 256 * MIB

# One answer of Prometheus to the live connector.
LONGEST_QUERY_SECONDS = 60
MAX_ANSWER_BYTES = 64 * MIB
MAX_ANSWER_SERIES = 250_000
MAX_TARGET_SERIES = 10 * MAX_SERIES  # each field is a series there

# One node at one instant, from either. A record cannot be split, and must fit a message of its topic.
MAX_RECORD_BYTES = 256 * 1024

Cause = Literal["connection", "timeout", "status", "size", "series", "malformed", "timestamps", "overload"]


class ScrapeError(ValueError):
    def __init__(self, cause: Cause, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


def check_size(scrape: Scrape) -> None:
    if len(scrape.devices) + len(scrape.values) * 4 // 3 > MAX_RECORD_BYTES:  # as base64
        raise ScrapeError(
            "series", f"{len(scrape.labels()):,} devices of one node take over {MAX_RECORD_BYTES // 1024} KiB"
        )
