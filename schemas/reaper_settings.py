"""The `reaper` section of the config."""

from schemas.sections import Section


class ReaperSettings(Section):
    namespaces: list[str] = []  # in which it acts; everywhere else is a dry run
