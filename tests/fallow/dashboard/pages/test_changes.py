"""An admin's buttons, from the click to the control topic and back onto the page."""

import pytest
from playwright.async_api import expect

from common.times import HOUR_MS
from schemas.records.control import Edited, ReclaimNow, Restore, SignedIn, Snoozed
from schemas.records.ownership import Owner
from schemas.settings.policies import Tuning
from tests.fallow.dashboard.visits import ADMIN, TOKENS, VIEWER, control_records
from tests.streams.folds.fleet.reclaim.cast import BARE, running
from tests.support.browser import open_tab
from tests.support.scene import at

pytestmark = pytest.mark.asyncio(loop_scope="module")

NOTEBOOK = "StatefulSet speech/notebook"


async def requests(lab):
    records = (await control_records(lab.settings, lab.bus))[1:]  # the first is the reaper's
    return [each for each in records if not isinstance(each, SignedIn)]


async def press(tab, name):
    await tab.page.get_by_role("button", name=name, exact=True).first.click()


async def confirm(tab, name):
    """Gives what the page then tells."""
    await tab.page.get_by_role("dialog").get_by_role("button", name=name).click()
    await expect(tab.page.get_by_role("dialog")).to_have_count(0)
    await tab.settle()
    return await tab.text("#feedback p")


async def sign_in(tab, token):
    await tab.page.get_by_label("Token").fill(token)
    async with tab.page.expect_navigation():
        await press(tab, "Sign in")
    await tab.settle()


async def test_an_admin_signs_in_edits_a_policy_and_resets_it(own_lab):
    lab, tab = await own_lab(tokens=TOKENS, anonymous="none", edit_policies=True)
    await tab.visit("/control?range=6h")
    await sign_in(tab, "wrong")
    assert await tab.text("[role=alert]") == "That token is not known."
    await sign_in(tab, ADMIN)
    assert tab.page.url == f"{lab.url}/control?range=6h"

    await press(tab, "Edit rule notebooks")
    priority, threshold = tab.page.get_by_label("Priority"), tab.page.get_by_label("Idle threshold")
    assert [await priority.input_value(), await threshold.input_value()] == ["8000", "10"]
    await priority.fill("7999")
    await press(tab, "Save")
    assert await priority.evaluate("field => field.validity.rangeUnderflow")
    await priority.fill("9500")
    await threshold.fill("20")
    assert (await confirm(tab, "Save")).startswith("Rule notebooks is to have priority 9500")

    (edit,) = await requests(lab)
    assert (type(edit), edit.by, edit.tuning) == (Edited, "ops (dashboard token)", Tuning(9500, 20))
    assert (await tab.rows("#rules"))[0].startswith("notebooks | 9500 | 20m | ops (dashboard token)")
    assert (await tab.rows("#frameworks"))[0].endswith(
        "notebooks edited 1 running pod still at 8000 and 10m | 9500 | 20m | Edit"
    )

    await press(tab, "Reset rule notebooks")
    assert "priority 8000 and an idle threshold of 10m" in await tab.text("#reset")
    await confirm(tab, "Reset")
    assert (await tab.rows("#rules"))[0] == "notebooks | 8000 | 10m | the config | Edit"

    await press(tab, "Sign out")
    await sign_in(tab, VIEWER)
    await tab.visit("/control")
    await expect(tab.page.get_by_text("Only an admin may change a rule")).to_be_visible()
    await expect(tab.page.locator("main button")).to_have_count(0)


async def test_an_edit_does_not_overwrite_one_that_its_maker_has_not_seen(own_lab, browser):
    lab, slow = await own_lab(anonymous="admin", edit_policies=True)
    await slow.skip_charts()
    await slow.visit("/control")
    await press(slow, "Edit rule servers")
    async with open_tab(browser, lab.url) as quick:
        await quick.skip_charts()
        await quick.visit("/control")
        await press(quick, "Edit rule servers")
        await quick.page.get_by_label("Priority").fill("9100")
        await confirm(quick, "Save")

    await slow.page.get_by_label("Idle threshold").fill("45")
    await press(slow, "Save")
    await expect(slow.page.get_by_role("dialog").get_by_role("alert")).to_contain_text(
        "It now has priority 9100"
    )
    slow.expect_problem("status of 409")
    assert len(await requests(lab)) == 1

    await expect(slow.page.get_by_label("Priority")).to_have_value("9100")  # which this person left alone
    await confirm(slow, "Save")
    assert (await requests(lab))[-1].tuning == Tuning(9100, 45)


async def test_editing_is_off_by_default_and_buttons_fit_each_workload(own_lab):
    def bare_pods(scene):
        scene.config["policies"].append({"match": {"namespace": "x"}, "reclaim_after": "3h"} | BARE)
        running(scene, "x/bare")
        running(scene, "x/snoozed", annotations={"fallow/snooze-until": at(600)})

    _, tab = await own_lab(anonymous="admin", more=bare_pods)
    await tab.skip_charts()
    await tab.visit("/control")
    assert await tab.page.locator("main button").evaluate_all("all => all.map((each) => each.ariaLabel)") == [
        f"Reclaim {NOTEBOOK}",
        f"Snooze {NOTEBOOK}",
        "Snooze StatefulSet vision/dark",
        "Reclaim Pod x/bare",
        "Snooze Pod x/bare",
        "Snooze Pod x/snoozed",
        "Restore StatefulSet speech/server",
    ]
    assert "Editing is off" in await tab.text("#rules")
    for about, is_final in ("Pod x/bare", True), (NOTEBOOK, False):
        await press(tab, f"Reclaim {about}")
        words = await tab.text("#reclaim")
        assert ("This is final" in words, "Restore starts them again" in words) == (is_final, not is_final)
        await tab.page.keyboard.press("Escape")


async def test_a_snooze_by_keyboard_alone(own_lab):
    lab, tab = await own_lab(anonymous="admin")
    await tab.skip_charts()
    await tab.visit("/workload?namespace=speech&kind=StatefulSet&name=notebook")
    keys, button = tab.page.keyboard, tab.page.get_by_role("button", name=f"Snooze {NOTEBOOK}")
    for key in ("Tab", "Enter", "Tab", "Tab"):  # the link that skips to the content, and then Reclaim
        await keys.press(key)
    await expect(button).to_be_focused()
    for key in ("Enter", "Escape"):
        await keys.press(key)
    await expect(button).to_be_focused()
    assert await requests(lab) == []

    for key in ("Enter", "ArrowDown", "Tab"):
        await keys.press(key)
    await keys.type("a long preprocessing step\n")
    await expect(tab.page.locator("#feedback")).to_contain_text(f"Asked to snooze {NOTEBOOK}")
    await tab.settle()
    await expect(button).to_be_focused()

    (snooze,) = await requests(lab)
    assert (type(snooze), snooze.owner) == (Snoozed, Owner("StatefulSet", "notebook"))
    assert snooze.until_ms - snooze.sent_ms == 12 * HOUR_MS
    await lab.model.catch_up()
    await press(tab, "Refresh")
    await expect(tab.page.locator("#details")).to_contain_text("a long preprocessing step")

    await press(tab, f"Lift snooze of {NOTEBOOK}")
    await confirm(tab, "Lift snooze")
    await expect(tab.page.locator("#feedback")).to_contain_text("Asked to lift the snooze")
    lift = (await requests(lab))[-1]
    assert (lift.until_ms, lift.replaces) == (lift.sent_ms, True)


async def test_reclaim_and_restore_ask_first_and_are_logged(own_lab):
    lab, tab = await own_lab(anonymous="admin")
    await tab.skip_charts()
    await tab.visit("/control")
    await press(tab, f"Reclaim {NOTEBOOK}")
    await tab.page.keyboard.press("Enter")  # a second press must land on Cancel
    await expect(tab.page.get_by_role("dialog")).to_have_count(0)
    assert await requests(lab) == []

    await press(tab, f"Reclaim {NOTEBOOK}")
    assert (await confirm(tab, "Reclaim now")).startswith(f"Asked to reclaim {NOTEBOOK}.")
    await press(tab, "Restore StatefulSet speech/server")
    await confirm(tab, "Restore")
    sent = [(type(each), each.owner.name) for each in await requests(lab)]
    assert sent == [(ReclaimNow, "notebook"), (Restore, "server")]

    await lab.model.catch_up()
    await tab.follow("Actions")
    assert sorted(await tab.texts("#actions td:nth-child(2) .tag")) == [
        "reclaim requested",
        "restore requested",
        "warned",
    ]
    assert (await tab.texts("#actions td:nth-child(5)")).count("anonymous (dashboard)") == 2
