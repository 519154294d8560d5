"""The chat role beside a bench's reaper: on its bus and its clock, with the stand-in for Slack."""

from tests.sinks.chat.world import CHAT, SetClock, World
from tests.support.slack import APP_TOKEN, BOT_TOKEN


class BenchClock(SetClock):
    def __init__(self, bench):
        self._bench = bench

    @property
    def time_ms(self):
        return self._bench.clock()

    @time_ms.setter
    def time_ms(self, time_ms):
        self._bench.ahead_ms += max(0, time_ms - self._bench.clock())


class Beside(World):
    def __init__(self, bench, slack):
        self._bench = bench
        super().__init__(bench.folder, BenchClock(bench), bench.bus, slack)

    def configure(self, reaper=None, chat=(), **more):
        slack = {"bot_token": BOT_TOKEN, "app_token": APP_TOKEN, "api_url": f"{self.slack.url}/api/"}
        self._bench.configure(
            reaper, chat={"slack": slack, "digest_at": "never", **CHAT, **dict(chat)}, **more
        )
        self.settings, self.topics = self._bench.settings, self._bench.topics

    async def switch(self, namespaces, **chat):
        """Both roles start again, with these namespaces switched on."""
        await self.stop()
        self.configure({"namespaces": namespaces}, chat)
