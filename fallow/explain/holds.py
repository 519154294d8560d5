"""Why the reaper will change nothing, whatever is due."""

from typing import Literal

Hold = Literal["paused", "dry_run"]

# To follow a sentence that has a due time.
HOLD_NOTES: dict[Hold | None, str] = {None: "", "dry_run": " (dry run)", "paused": " (the reaper is paused)"}


def hold_of(namespace: str, why_paused: str | None, *, is_dry_run: bool) -> tuple[Hold | None, str]:
    """With its sentence. A dry run comes first, since it would outlast a resume."""
    if is_dry_run:
        words = f"The reaper is not switched on for {namespace}, so it will change nothing."
        return "dry_run", f"This is a dry run. {words}"
    return ("paused", f"Nothing is done for now: {why_paused}.") if why_paused else (None, "")
