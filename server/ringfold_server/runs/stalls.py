"""Says who a stalled call waits for, well before it times out."""

import logging

from ringfold_protos.protocol.messages import Stall
from ringfold_protos.protocol.plan import Member, Plan
from ringfold_protos.text import listed, printable
from ringfold_server.runs.steps import Step
from ringfold_server.verdicts.presence import Presence
from ringfold_server.verdicts.records import RunRecord

_WARNING_SECONDS = 30.0


def late_members(plan: Plan, presence: Presence, call: int) -> list[Member]:
    """The members that are not known to have entered `call`."""
    heard = presence.connected
    return [m for m in plan.members if m.id not in heard or heard[m.id].progress.entered < call]


class StallWarnings:
    def __init__(self) -> None:
        self._warned_call: int | None = None

    def tick(self, record: RunRecord, presence: Presence, step: Step) -> None:
        warn_after_seconds = min(_WARNING_SECONDS, record.timeout_seconds / 2)
        stalled = presence.stalled_calls()
        call = next((each for each in stalled if each.stalled_seconds >= warn_after_seconds), None)
        if call is None or call.entered == self._warned_call:
            return
        if late := late_members(record.plan, presence, call.entered):
            self._warned_call = call.entered
            text = (
                f"call {call.entered} ({printable(call.label)}) has waited "
                f"{call.stalled_seconds:.0f} s for {listed(member.name for member in late)}"
            )
            step.send(presence.connected, Stall(text))
            step.log(record.plan.job, text, logging.WARNING)
