"""Which channel hears of a workload, and who may answer for it."""

from fnmatch import fnmatchcase

from schemas.chat_settings import ChatSettings, Route
from sinks.chat.notice import Audience


def channel_of(audience: Audience, chat: ChatSettings) -> str | None:
    """For when there is no person to tell."""
    channels = (audience.channel, *(route.channel for route in _routes(audience, chat)), chat.default_channel)
    return next(filter(None, channels), None)


def members_of(audience: Audience, chat: ChatSettings) -> list[str]:
    """The Slack users and user groups that may press a button, besides the owner."""
    owning = next((route.members for route in _routes(audience, chat) if route.members), [])
    return [*owning, *chat.admins]


def _routes(audience: Audience, chat: ChatSettings) -> list[Route]:
    """The team's, then the namespace's by name, then by wildcard."""
    routes = [chat.teams.get(audience.team or ""), chat.namespaces.get(audience.namespace)]
    routes += [route for name, route in chat.namespaces.items() if fnmatchcase(audience.namespace, name)]
    return [route for route in routes if route]
