"""`fallow tail`, called in this process."""

from contextlib import closing

from connectors.bus.sqlite import SqliteBus
from fallow.config import load_settings
from fallow.storage import topics_file
from fallow.tail import Filter, expand_types, tail
from tests.support.advice import item, message


async def test_it_shows_advice_unasked(tmp_path):
    settings, lines = load_settings(None, {"FALLOW_STATE_DIR": str(tmp_path)}), []
    with closing(SqliteBus(topics_file(settings))) as bus:
        await bus.send([message(settings.topics(), 0, "opened", item("web", team="red"))])
    wanted = Filter(expand_types([]), ["shop"], [])
    await tail(settings, wanted, lines.append, as_json=False, from_start=True, follow=False)
    assert [" ".join(line.split()[1:]) for line in lines] == [
        "advice.opened shop/web has done no work for 2 days: stop it. [red]"
    ]
