"""How the process logs: text for a person, or a line of JSON for each record."""

import json
import logging
import sys
import threading
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TextIO

_OUR_PACKAGES = ("fallow", "connectors", "streams", "sinks")
_REPEAT_AFTER_SECONDS = 60

# What this process is. Only `fallow run` knows.
_identity: dict[str, str | None] = {"role": None, "cluster": None}


class _JsonHandler(logging.StreamHandler[TextIO]):
    def format(self, record: logging.LogRecord) -> str:
        instant = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps(
            {
                "time": instant.replace("+00:00", "Z"),
                "level": record.levelname.lower(),
                "logger": record.name,
                **_identity,
                "message": record.getMessage(),
                "exception": logging.Formatter().formatException(record.exc_info)
                if record.exc_info
                else None,
            }
        )

    def handleError(self, record: logging.LogRecord) -> None:
        """Python would print it as text, with the record's arguments."""
        if not isinstance(error := sys.exception(), OSError) and record.name != __name__:
            _log_stray(f"a record of {record.name} could not be written: {record.msg}", error)


class _FewerRetries(logging.Filter):
    """While a broker is down, aiokafka logs each failed attempt, many times a second."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_at: dict[tuple[str, int], float] = {}  # by the line of source that logs

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("aiokafka"):
            return True
        place = record.pathname, record.lineno
        if is_due := abs(record.created - self._logged_at.get(place, 0)) >= _REPEAT_AFTER_SECONDS:
            self._logged_at[place] = record.created
        return is_due


def start_logging(*, verbose: bool, as_json: bool = False) -> None:
    logging.Formatter.converter = time.gmtime
    handler = _JsonHandler() if as_json else logging.StreamHandler()
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%SZ",
        level=logging.INFO if verbose else logging.ERROR,
        handlers=[handler],
    )
    if not verbose:
        handler.addFilter(_FewerRetries())
        # It reports as errors the retries that every new consumer group goes through.
        logging.getLogger("aiokafka.consumer.group_coordinator").setLevel(logging.CRITICAL)
    for name in (*_OUR_PACKAGES, "py.warnings"):
        logging.getLogger(name).setLevel(logging.INFO)
    if as_json:  # Python would print these as text
        logging.captureWarnings(True)
        threading.excepthook = lambda crash: _log_stray("a thread has died", crash.exc_value)
        sys.unraisablehook = lambda crash: _log_stray(
            crash.err_msg or "an error was ignored", crash.exc_value
        )


def name_process(roles: Iterable[str], cluster: str) -> None:
    _identity.update(role=",".join(roles), cluster=cluster)


def is_logging_json() -> bool:
    return any(isinstance(handler, _JsonHandler) for handler in logging.getLogger().handlers)


def _log_stray(message: str, error: BaseException | None) -> None:
    logging.getLogger(__name__).error("%s", message, exc_info=error)
