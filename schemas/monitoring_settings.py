"""The `monitoring` section of the config."""

from schemas.sections import Section, split_address
from schemas.times import MINUTE_MS, Duration

DEFAULT_LISTEN = "127.0.0.1:8471"


class MonitoringSettings(Section):
    enabled: bool = True
    """Whether `fallow run` serves `/metrics`, `/healthz` and `/readyz`."""
    listen: str | None = None  # None is DEFAULT_LISTEN, which may be taken without harm
    """Where. Port 0 is any free one. `--monitoring` sets it too. By default, `127.0.0.1:8471`."""
    max_stall: Duration = Duration(5 * MINUTE_MS)
    """How long the event loop may be blocked before `/healthz` fails; `10s` to `1h`."""

    def __post_init__(self) -> None:
        self.address()
        self._check_range("max_stall", "10s", "1h")

    def address(self) -> tuple[str, int]:
        return split_address(self.listen or DEFAULT_LISTEN, example=DEFAULT_LISTEN)
