"""The `chat` section of the config."""

from schemas.sections import Section


class ChatSettings(Section):
    """Present only where notices are wanted."""
