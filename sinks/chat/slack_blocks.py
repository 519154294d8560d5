"""A notice as a Slack message. All of it is `plain_text`, in which Slack parses nothing."""

from typing import Any

from sinks.chat.notice import Button, Notice
from sinks.chat.wording import inert, inert_lines, shortened

_HEADER_CHARS, _SECTION_CHARS, _CONFIRMATION_CHARS = 150, 3000, 300  # Slack's limits
_MOST_TEXT_BYTES = 10_000


def message_of(notice: Notice, *, with_buttons: bool) -> dict[str, Any]:
    title = inert(notice.title)
    lines = inert_lines(notice.lines, _MOST_TEXT_BYTES)
    if not with_buttons:
        lines += map(inert, notice.commands)
    if len(title) <= _HEADER_CHARS:
        blocks = [{"type": "header", "text": _plain(title)}, *_sections(lines)]
    else:
        blocks = _sections([title, *lines])
    if with_buttons and notice.buttons:
        blocks.append({"type": "actions", "elements": [_button(button) for button in notice.buttons]})
    return _message(title, blocks)


def plain_message(text: str) -> dict[str, Any]:
    return _message(inert(text), _sections([inert(text)]))


def _message(text: str, blocks: list[dict[str, Any]]) -> dict[str, Any]:
    """With blocks, `text` is only what a notification shows."""
    return {"text": text.replace("&", "&amp;"), "blocks": blocks, "mrkdwn": False, "parse": "none"}


def _sections(lines: list[str]) -> list[dict[str, Any]]:
    texts: list[str] = []
    for line in filter(None, lines):
        if texts and len(texts[-1]) + len(line) < _SECTION_CHARS:
            texts[-1] += f"\n{line}"
        else:
            texts.append(line)
    return [{"type": "section", "text": _plain(text)} for text in texts]


def _button(button: Button) -> dict[str, Any]:
    element = {"type": "button", "action_id": button.id, "text": _plain(button.label)}
    if not button.confirmation:
        return element
    confirm = {
        "title": _plain(f"{button.label}?"),
        "text": _plain(shortened(inert(button.confirmation), _CONFIRMATION_CHARS)),
        "confirm": _plain(button.label),
        "deny": _plain("Cancel"),
        "style": "danger",
    }
    return element | {"style": "danger", "confirm": confirm}


def _plain(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": text, "emoji": False}
