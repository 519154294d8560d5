"""The config, and the files that it names."""

from collections.abc import Collection
from pathlib import Path

from common.errors import FallowError
from common.words import counted
from connectors.fabric.store import read_tests
from connectors.prices import price_book
from fallow.dashboard.access import read_keys
from fallow.doctor.checks import Check, ok, sentence
from fallow.roles import Role
from schemas.settings.config import Settings
from sinks.reaper.gates import warns_by_event


async def check_config(settings: Settings, roles: Collection[Role]) -> list[Check]:
    checks = [ok("config", f"It is valid, for cluster {settings.cluster}.")]
    if Role.KUBERNETES in roles or Role.KARPENTER in roles:
        checks += _rates(settings)
    if Role.KUBERNETES in roles:
        try:
            read_tests(Path(settings.fabric_path()))
        except FallowError as error:
            remedy = "Delete the file, and import the tests again with `fallow fabric import`."
            checks.append(Check("config.fabric", "warning", sentence(error), remedy))
    if Role.DASHBOARD in roles:
        try:
            read_keys(settings)
        except FallowError as error:
            checks.append(Check("config.dashboard", "fault", sentence(error), "Correct dashboard.tokens."))
    if (
        Role.REAPER in roles
        and settings.reaper.is_switched_on
        and not (settings.chat or warns_by_event(settings))
    ):
        checks.append(
            Check(
                "config.reaper",
                "fault",
                "The reaper is switched on, but nobody can be warned, so it will never act.",
                "Add a chat section to the config, or let a Kubernetes Event count as the warning:",
                "reaper:\n  warn_by_event: true",
            )
        )
    return checks


def _rates(settings: Settings) -> list[Check]:
    try:
        book = price_book(settings)
    except FallowError as error:
        remedy = "Correct it. `fallow prices` then shows what was understood."
        return [Check("config.rates", "fault", sentence(error), remedy)]
    if book.notes:
        remedy = "See with `fallow prices` that the rows were understood as they are meant."
        return [Check("config.rates", "warning", " ".join(book.notes), remedy)]
    found = f"{counted(len(book.rules), 'price rule')} and {counted(len(book.rows), 'rate card row')}"
    return [ok("config.rates", f"{found} were read.")] if book.rules or book.rows else []
