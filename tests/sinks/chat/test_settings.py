"""The `chat` section of the config."""

import pytest

from common.errors import FallowError
from fallow.config import load_settings
from tests.support.command import write_config

URL = "http://127.0.0.1:1/hooks/hush"
SLACK = {"bot_token": "xoxb-hush", "api_url": "http://127.0.0.1:1/api/"}
OPS = {"kind": "mattermost", "url": URL}


def test_secrets_can_come_from_the_environment(tmp_path):
    config = write_config(tmp_path, chat={"webhooks": {"ops": {"kind": "teams"}}, "sre_channel": "ops"})
    variables = {
        "FALLOW_CHAT__SLACK__BOT_TOKEN": "xoxb-hush\n",
        "FALLOW_CHAT__WEBHOOKS__OPS__URL": f"{URL}\n",
    }
    chat = load_settings(config, variables).chat
    assert (chat.slack.bot_token, chat.webhooks["ops"].url) == ("xoxb-hush", URL)


@pytest.mark.parametrize(
    ("chat", "words"),
    [
        ({"slack": None}, "needs slack or webhooks"),
        ({"slack": SLACK | {"bot_token": "xapp-hush"}}, "starts with xoxb-"),
        ({"slack": SLACK | {"app_token": "xoxb-hush"}}, "starts with xapp-"),
        ({"default_channel": "#gpus"}, "default_channel must be a Slack channel's id"),
        ({"teams": {"ml": {"channel": URL}}}, "teams.ml.channel must be"),
        ({"teams": {"ml": {"members": ["@ml"]}}}, "teams.ml.members must be ids"),
        ({"people": {"owner": "@owner"}}, "people.owner must be"),
        ({"slack": None, "webhooks": {"ops": OPS}}, "no route uses a webhook"),
        ({"slack": None, "webhooks": {"ops": OPS}, "sre_channel": "CSRE"}, "needs slack.bot_token"),
        ({"webhooks": {"ops": OPS | {"url": "hooks/hush"}}}, "webhooks.ops.url must be a URL"),
        ({"webhooks": {"ops": OPS | {"url": "http://[hush]/"}}}, "webhooks.ops.url must be a URL"),
        ({"webhooks": {"ops": OPS | {"kind": "generic"}}}, "needs a secret"),
        ({"webhooks": {"ops": OPS | {"kind": "generic", "secret": "hush"}}}, "at least 24 bytes"),
        ({"snoozes": ["8d"]}, "from 1m to 7d"),
        ({"digest_at": "25:00"}, "a time of day"),
        ({"time_zone": "Europe"}, "such as UTC"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_repeated(tmp_path, chat, words):
    with pytest.raises(FallowError) as caught:
        load_settings(write_config(tmp_path, chat={"slack": SLACK} | chat), {})
    assert words in str(caught.value) and "hush" not in str(caught.value)


def test_a_dry_runs_channel_that_yaml_takes_for_a_comment_is_refused(tmp_path):
    (config := tmp_path / "fallow.yaml").write_text("chat:\n  dry_run_channel: #gpu-trial\n")
    with pytest.raises(FallowError, match=r":2: .*dry_run_channel is empty"):
        load_settings(config, {})
