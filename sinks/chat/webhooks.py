"""Posts to Mattermost, to Teams, and to any receiver of Standard Webhooks."""

import base64
import hmac
from typing import Any

import aiohttp
import msgspec

from common.times import SECOND_MS, format_time
from schemas.settings.chat import Webhook
from sinks.chat.notice import Link, Notice
from sinks.chat.send_queues import Failure, retry_after_ms
from sinks.chat.wording import inert, inert_lines

_MOST_TEXT_BYTES = 10_000  # Mattermost splits a post at 16,383 characters, and Teams refuses 28 KB
_BAD_MESSAGE = (400, 413, 422)


async def post_to_webhook(
    session: aiohttp.ClientSession, webhook: Webhook, notice: Notice, post_id: str, cluster: str, now_ms: int
) -> None:
    title = inert(notice.title)
    lines = [*inert_lines(notice.lines, _MOST_TEXT_BYTES), *map(inert, notice.commands)]
    headers = {"Content-Type": "application/json"}
    match webhook.kind:
        case "mattermost":  # where nothing in a code block is a mention or a link
            links = (f"[{each.label}]({each.url})" for each in notice.links)
            body = msgspec.json.encode({"text": "\n".join(["```text", title, *lines, "```", *links])})
        case "teams":
            body = msgspec.json.encode(_adaptive_card(title, lines, notice.links))
        case "generic":
            body = msgspec.json.encode(_generic(notice, title, lines, cluster, now_ms))
            headers |= signed_headers(webhook.signing_key(), post_id, now_ms // SECOND_MS, body)
    try:
        # A redirect may lead to a sign-in page, whose 200 would pass for a delivery.
        async with session.post(webhook.url, data=body, headers=headers, allow_redirects=False) as answer:
            if not 200 <= answer.status < 300:
                raise Failure(
                    f"HTTP {answer.status}",
                    wait_ms=retry_after_ms(answer.headers),
                    own_fault=answer.status in _BAD_MESSAGE,
                )
            # The connectors of Teams report a failure in the text of a 200.
            if webhook.kind == "teams" and b"HTTP error" in await answer.content.read(1024):
                raise Failure("Teams did not take the message")
    except (aiohttp.ClientError, OSError) as error:
        raise Failure(type(error).__name__) from None


def signed_headers(key: bytes, post_id: str, time_seconds: int, body: bytes) -> dict[str, str]:
    signature = hmac.digest(key, f"{post_id}.{time_seconds}.".encode() + body, "sha256")
    return {
        "webhook-id": post_id,
        "webhook-timestamp": str(time_seconds),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


def _adaptive_card(title: str, lines: list[str], links: list[Link]) -> dict[str, Any]:
    # A TextRun is plain, where a TextBlock is Markdown.
    runs = [{"text": title, "weight": "Bolder"}, *({"text": line} for line in lines)]
    body = [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", **run}]} for run in runs]
    card: dict[str, Any] = {"type": "AdaptiveCard", "version": "1.2", "body": body}
    if links:
        card["actions"] = [{"type": "Action.OpenUrl", "title": each.label, "url": each.url} for each in links]
    return {
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
    }


def _generic(notice: Notice, title: str, lines: list[str], cluster: str, now_ms: int) -> dict[str, Any]:
    data = {
        "notice": notice.id,
        "cluster": cluster,
        "open": notice.is_open,
        "title": title,
        "lines": lines,
        "links": notice.links,
        "namespace": notice.audience.namespace or None,
        "team": notice.audience.team,
        "person": notice.audience.person,
    }
    return {"type": f"fallow.notice.{notice.kind}", "timestamp": format_time(now_ms), "data": data}
