"""The notice about one workload: what is idle, what it costs, what happens when, and what would be lost."""

from zoneinfo import ZoneInfo

from common.ids import derive_id
from common.times import SECOND_MS, Duration, parse_time
from common.words import counted, first_few
from connectors.bus.control_reader import REQUEST_LASTS_MS
from schemas.events.actions import Action
from schemas.records.ownership import workload_title
from schemas.settings.chat import ChatSettings
from schemas.settings.config import Settings
from sinks.chat.notice import Audience, Button, Notice, mark
from sinks.chat.state import ChatState, ShownSpell, has_come_back
from sinks.chat.wording import cost, moment
from sinks.deliveries import DRY_RUN, opposite
from sinks.reaper.quiet_hours import lead_ends_ms

_DONE = {"share": "moved to the shared pool", "reclaim": "reclaimed"}
_DECIDED = ("system", "exempt", "standby", "snoozed")  # withheld as somebody wants it, so worth no post


class WorkloadNotices:
    def __init__(self, settings: Settings, chat: ChatSettings, state: ChatState, began_ms: int) -> None:
        """An outcome from before `began_ms`, when the state was made, has been told or is stale."""
        self._settings = settings
        self._chat = chat
        self._state = state
        self._began_ms = began_ms
        self._zone = ZoneInfo(chat.time_zone)

    def id_of(self, key: str) -> str:
        return derive_id(self._settings.cluster, "workload", key)

    def notice(self, key: str, now_ms: int) -> Notice:
        spells = list(self._state.workloads[key].spells.values())
        standing = [spell for spell in spells if self._state.stands(spell)]
        applied = _in_force(spells)
        if applied and applied.action.action == "reclaim":
            standing = []  # the fold closes them once the pods have gone
        shown = (
            standing[-1] if standing else applied or max(reversed(spells), key=lambda each: each.changed_ms)
        )
        action = shown.action
        notice = Notice(
            id=self.id_of(key),
            kind="workload",
            audience=Audience(action.namespace, action.team, action.person),
            title=f"{workload_title(action.namespace, action.owner)} in {self._settings.cluster}",
            lines=[],
            is_open=bool(standing or applied),
        )
        if standing:
            self._tell_standing(notice, key, standing, now_ms)
        if applied:
            self._tell_applied(notice, key, applied, now_ms)
        if not notice.is_open:
            notice.lines.append("It is no longer idle." if shown.stage == "withheld" else action.summary)
        for spell in spells:
            if spell.trouble and spell.stage in ("refused", "closed"):
                self._tell_failed(notice, spell)
        return notice

    def _tell_failed(self, notice: Notice, spell: ShownSpell) -> None:
        """It needs a post of its own: the workload may have been restarted, or still have the change."""
        notice.lines = [line for line in notice.lines if line != spell.trouble]
        notice.lines.append(f"{moment(spell.changed_ms, self._zone)}: {spell.trouble}")
        if spell.changed_ms >= self._began_ms:
            notice.alarms.add(mark(spell.action.spell, "failed"))

    def _tell_standing(self, notice: Notice, key: str, spells: list[ShownSpell], now_ms: int) -> None:
        action = max((spell.action for spell in reversed(spells)), key=lambda each: each.gpus)
        finding = "idle" if all(pod.finding == "idle" for pod in action.pods) else "underused"
        notice.title += f" is {finding}"
        notice.lines += [
            f"{counted(action.gpus, 'GPU')} {finding} since {moment(parse_time(action.since), self._zone)}, "
            f"in {first_few([pod.name for pod in action.pods])}.",
            f"Cost: {cost(action.cost_per_hour, action.currency, list_price=action.list_price)}.",
        ]
        snooze = self._state.snoozes.get(key)
        if snooze and now_ms < snooze.until_ms:
            until = moment(snooze.until_ms, self._zone)
            notice.lines.append(f"Snoozed until {until}{_by(snooze.by)}. Nothing will be done before then.")
            return
        coming = [spell for spell in spells if spell.stage != "withheld"]
        for spell in spells:
            if spell.stage == "withheld":
                self._tell_withheld(notice, spell.action)
            else:
                self._tell_coming(notice, spell, now_ms)
        notice.lines = list(dict.fromkeys(notice.lines))
        if coming:
            notice.buttons += [
                Button("snooze", str(length_ms), f"Snooze {Duration(length_ms)}", action.owner)
                for length_ms in sorted({length.ms for length in self._chat.snoozes})
            ]
            command = f"fallow snooze {action.namespace}/{action.owner.name} --for {self._chat.snoozes[0]}"
            notice.commands.append(f"To keep it: {command}")
            self._offer_reclaim(notice, key, coming, now_ms)

    def _tell_withheld(self, notice: Notice, action: Action) -> None:
        notice.lines += filter(None, [action.summary, action.advice])
        if action.trigger != "request" and action.reason not in _DECIDED:
            notice.alarms.add(mark("withheld", action.reason))  # once, however many spells it has

    def _tell_coming(self, notice: Notice, spell: ShownSpell, now_ms: int) -> None:
        action = spell.action
        is_real = action.action == "notify" or self._is_switched_on(action)
        warning = action.spell if is_real else action.spell + DRY_RUN
        delivered_ms = self._state.delivered_ms.get(warning)
        if action.action == "notify":
            notice.lines.append("This is only a notice. Please release the GPUs if you do not need them.")
        elif not is_real:
            notice.lines.append(
                f"This is a dry run, so nothing happens. It would be {self._step(action, 0)}."
            )
        elif spell.stage == "refused" and (action.reason == "lapsed" or not action.will_retry):
            notice.lines.append(action.summary)
            return
        else:
            lead_ms, quiet = action.lead_seconds * SECOND_MS, self._settings.reaper.quiet_hours
            earliest_ms = lead_ends_ms(delivered_ms or now_ms, lead_ms, quiet)
            notice.lines.append(f"It will be {self._step(action, earliest_ms)}.")
            notice.lines += [action.summary] if spell.stage == "refused" else []
        if action.losses:
            notice.lines.append(f"What would be lost: {'; '.join(action.losses)}.")
        if action.trigger != "request" and delivered_ms is None:
            # It names what it takes back, so that each switch of the namespace brings a new post.
            alarm = mark(warning, self._state.delivered_ms.get(opposite(warning)))
            notice.alarms.add(alarm)
            notice.receipts[alarm] = warning

    def _step(self, action: Action, earliest_ms: int) -> str:
        done = _DONE[action.action]
        if action.trigger == "request":
            return f"{done} now, as requested{_by(action.by)}"
        if job := action.for_job:
            done += f" for the waiting {job.kind} {job.namespace}/{job.name}"
        due_ms = max(earliest_ms, parse_time(action.due or action.since))
        return f"{done} from {moment(due_ms, self._zone)} on, unless it gets back to work"

    def _offer_reclaim(self, notice: Notice, key: str, coming: list[ShownSpell], now_ms: int) -> None:
        """Only with a warning of that step, which is what says what would be lost."""
        actions = [spell.action for spell in coming if spell.action.action == "reclaim"]
        if (
            not actions
            or not self._is_switched_on(actions[0])
            or any(a.trigger == "request" for a in actions)
        ):
            return
        request = self._state.reclaims.get(key)
        if request and now_ms < request.sent_ms + REQUEST_LASTS_MS:
            notice.lines.append(f"Reclaim requested{_by(request.by)}.")
            return
        action = actions[0]
        undoing = "It can be restored." if _is_reversible(action) else "This cannot be undone."
        losses = f" You would lose {'; '.join(action.losses)}." if action.losses else ""
        notice.buttons.append(Button("reclaim", action.spell, "Reclaim now", action.owner, undoing + losses))

    def _tell_applied(self, notice: Notice, key: str, spell: ShownSpell, now_ms: int) -> None:
        action = spell.action
        if not notice.lines:
            notice.title += f" was {_DONE.get(action.action, 'acted on')}"
        notice.lines.append(f"{moment(spell.changed_ms, self._zone)}: {action.summary}")
        notice.lines += filter(None, [spell.trouble, *spell.outcome])
        if spell.changed_ms >= self._began_ms:
            notice.news.add(mark(action.spell, "applied"))
            notice.news |= {mark(action.spell, spell.trouble)} if spell.trouble else set()
            # Its owner has lost it for nothing, and may want it back.
            notice.alarms |= {mark(action.spell, "missed")} if spell.is_missed else set()
        if not _is_reversible(action):
            return
        request, spells = self._state.restores.get(key), self._state.workloads[key].spells.values()
        # A press undoes one action. Once it has, the one before that needs a press of its own.
        last_ms = max(each.changed_ms for each in spells if each.stage in ("applied", "restored"))
        if request and last_ms < request.sent_ms and now_ms < request.sent_ms + REQUEST_LASTS_MS:
            notice.lines.append(f"Restore requested{_by(request.by)}.")
        else:
            notice.buttons.append(Button("restore", action.spell, "Restore", action.owner))
            notice.commands.append(f"To undo it: fallow restore {action.namespace}/{action.owner.name}")

    def _is_switched_on(self, action: Action) -> bool:
        reaper = self._settings.reaper
        return action.reason != "dry_run" and reaper.acts_in(action.namespace, is_selected=action.selected)


def _in_force(spells: list[ShownSpell]) -> ShownSpell | None:
    """The last action, unless it has been undone or the workload has come back from it."""
    applied = next((spell for spell in reversed(spells) if spell.stage == "applied"), None)
    return None if applied is None or has_come_back(applied, spells) else applied


def _is_reversible(action: Action) -> bool:
    return action.owner.kind != "Pod"


def _by(name: str | None) -> str:
    return f" by {name}" if name else ""
