"""Headless Chromium, from the PATH, and a tab that notices whatever goes wrong in it."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.support.fetch import require

_PATIENCE_MS = 60_000  # only a failing test waits this long
# Without these Chromium calls on its makers' servers.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_NO_PLOTLY = {"content_type": "text/javascript", "body": "var Plotly = { react() {}, purge() {} };"}
# A page gives up on a refresh after some seconds, which a loaded machine may take.
_PATIENT_FETCHES = f"AbortSignal.timeout = AbortSignal.timeout.bind(AbortSignal, {2 * _PATIENCE_MS})"
_IS_SETTLED = """(withCharts) => !document.getElementById("main").ariaBusy
    && !(withCharts && document.querySelector("[data-chart]:not(:has(.legendtext))"))"""


@asynccontextmanager
async def run_chromium():
    # The shell is the same engine without the windows' own pages, and takes half the CPU.
    program = shutil.which("chromium-headless-shell") or "chromium"
    require(program)
    expect.set_options(timeout=_PATIENCE_MS)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=shutil.which(program), args=_FLAGS) as browser,
    ):
        yield browser


@asynccontextmanager
async def open_tab(browser, url):
    """It fails at its end if the console showed an error, or if anything was asked of another origin."""
    async with await browser.new_context(base_url=url) as context:
        context.set_default_timeout(_PATIENCE_MS)
        await context.add_init_script(_PATIENT_FETCHES)
        tab = Tab(await context.new_page(), url)
        yield tab
    assert tab.problems == []


class Tab:
    def __init__(self, page, url):
        self.page, self.problems, self._with_charts = page, [], True
        page.on("console", lambda line: line.type in ("error", "warning") and self.problems.append(line.text))
        page.on("pageerror", lambda error: self.problems.append(str(error)))
        page.on("request", lambda sent: sent.url.startswith(f"{url}/") or self.problems.append(sent.url))

    def expect_problem(self, text):
        """There must be one, and it is then forgiven."""
        assert any(text in each for each in self.problems), self.problems
        self.problems[:] = [each for each in self.problems if text not in each]

    async def skip_charts(self):
        """For a test that looks at none, since plotly.js takes a new tab seconds to load."""
        self._with_charts = False
        await self.page.route("**/plotly-*.js", lambda route: route.fulfill(**_NO_PLOTLY))

    async def visit(self, path):
        """Gives the status."""
        response = await self.page.goto(path)
        await self.settle()
        return response.status

    async def settle(self):
        """Waits until no refresh is under way and every chart is drawn."""
        await self.page.wait_for_function(_IS_SETTLED, arg=self._with_charts, polling=50)

    async def follow(self, name, within="body"):
        await self.page.locator(within).get_by_role("link", name=name, exact=True).first.click()
        await self.page.wait_for_load_state()
        await self.settle()

    async def text(self, selector):
        return _squeezed(await self.page.locator(selector).inner_text())

    async def texts(self, selector):
        return [_squeezed(each) for each in await self.page.locator(selector).all_text_contents()]

    async def figures(self, selector):
        """A list of definitions, as a dict."""
        return dict(zip(await self.texts(f"{selector} dt"), await self.texts(f"{selector} dd"), strict=True))

    async def rows(self, selector):
        """A table's body and foot, each row as its cells joined by bars."""
        cells = await self.page.locator(f"{selector} :is(tbody, tfoot) tr").evaluate_all(
            "rows => rows.map((row) => [...row.cells].map((cell) => cell.innerText))"
        )
        return [" | ".join(map(_squeezed, row)).rstrip(" |") for row in cells]

    async def series(self, selector):
        """What plotly has drawn: the values of each name in its legend."""
        chart = self.page.locator(selector)
        values = await chart.evaluate(
            "chart => chart.data.filter((each) => each.visible).map((each) => each.y)"
        )
        assert await chart.locator(".cartesianlayer .trace path").count() >= len(values)
        return dict(zip(await self.texts(f"{selector} .legendtext"), values, strict=True))

    async def colours(self, selector):
        """Of each series that is drawn."""
        return await self.page.locator(selector).evaluate(
            """chart => Object.fromEntries(
                chart.data.filter((it) => it.visible).map((it) => [it.name, (it.line ?? it.marker).color])
            )"""
        )


def _squeezed(text):
    return " ".join(text.split())
