"""Why the reaper does not act."""

from connectors.kubernetes.api.client import REQUEST_ERRORS, ApiError
from schemas.events.actions import NO_EFFECT, STILL_TERMINATING

# From an object of a shape that nobody expected, which must not end the process.
SHAPE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
# These often clear within seconds, so they are told only once they have lasted.
BRIEF = ("pipeline_behind", "not_warned", "lead_time", "conflict", "unmeasured", "api_error", "others_stay")
# These would stop an action on any other workload too, so it is no use to look for another.
FLEET_WIDE = (
    "switched_on",
    "paused",
    "breaker",
    "hourly_cap",
    "pipeline_behind",
    "not_warned",
    "lead_time",
    "api_error",
    "not_needed",
    "others_stay",
)
# These take no request to check, and clear for many at once.
QUEUED = ("pipeline_behind", "paused", "breaker", "hourly_cap", "namespace_cap")
REASONS = (
    *FLEET_WIDE,
    *("namespace_cap", "backing_off", "gone", "owner_changed", "other_pods", "snoozed", "standby", "system"),
    *("no_consent", "unknown_owner", "not_shareable", "unsafe", "already_stopped", "ambiguous", "budget"),
    *("priority", "in_use", "cpu_busy", "no_cpu_metrics", "gpu_busy", "unmeasured", "point_readings"),
    *("forbidden", "rejected", "unreadable"),
    *("conflict", "dry_run", "switched_off", "lapsed", "not_restored", NO_EFFECT, STILL_TERMINATING),
)


class Refusal(Exception):
    """`why` is a clause for a person. A refusal that is not `final` may clear while the spell lasts."""

    def __init__(self, reason: str, why: str, *, final: bool = False) -> None:
        super().__init__(why)
        self.reason = reason
        self.why = why
        self.final = final

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        """For a request that failed, or an answer that could not be read."""
        if isinstance(error, Refusal):
            return error
        said = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, ApiError) and error.status == 403:
            return cls("forbidden", f"the API server does not allow it ({said})")
        if isinstance(error, ApiError) and error.status == 409:
            return cls("conflict", "it keeps changing while it is being checked")
        if isinstance(error, ApiError) and error.status in (400, 422):
            return cls("rejected", f"the API server rejects the change ({said})")
        if not isinstance(error, REQUEST_ERRORS):
            return cls("unreadable", f"an object in its namespace cannot be read ({said})")
        return cls("api_error", f"a request to the API server failed ({said})")
