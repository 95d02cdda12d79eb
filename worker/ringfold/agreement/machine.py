"""The worker's state machine. Events are calls of its methods, and messages leave by its stream.

`states` has the states, their table and the theory of operation. Healthy calls do not come here:
native code runs and counts them, up to `last_unwatched_call`, and `catch_up` tells the machine of
them before its next event.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from ringfold.agreement import membership
from ringfold.agreement.deadlines import Deadlines, Stream
from ringfold.agreement.membership import Outcome, Signed
from ringfold.agreement.states import TRANSITIONS, Event, State
from ringfold.agreement.watch import Alarm, Waits
from ringfold.process.settings import Settings
from ringfold_protos.limits import MAX_DESCRIPTION_BYTES
from ringfold_protos.protocol.messages import (
    STALE_SIGNATURE,
    Cause,
    Dismissal,
    Failure,
    FailureKind,
    Hint,
    Join,
    Kept,
    Leave,
    Notice,
    Report,
    Verdict,
    Welcome,
)
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.timing import Timing

_LONGEST_LINE = 500

Input = Welcome | Verdict | Notice | Hint | Dismissal | Alarm


@dataclass
class _Epoch:
    """What a verdict clears."""

    report: Report | None = None
    describes: bool = False
    """Whether the report gives the call's details, which can be long."""
    last_whole_call: int = sys.maxsize
    """The last that every member makes, once one has left."""
    joiner_waits: bool = False


class Agreement:
    """One worker's view of which calls have which outcome. It is not thread-safe.

    `kept` gives a call's result, if that call ended in this epoch without a closing barrier.
    """

    def __init__(
        self,
        settings: Settings,
        stream: Stream,
        waits: Waits,
        attach_seconds: float,
        kept: Callable[[int], Kept | None],
    ) -> None:
        self.state = State.ATTACHING
        self.is_enrolled = False
        """Whether the coordinator has given this worker a place."""
        self.plan: Plan | None = None
        self.timeout = settings.timeout
        """The run's, from its first verdict on."""
        self.timing = Timing(workers=settings.shared.founders)
        self.entered = -1
        self.finished = -1
        self.call: Signed | None = None
        """Call `entered`, while its outcome is open."""
        self.ending: Failure | None = None
        """What every call raises, once those that were settled before it are through."""
        self._settings = settings
        self._stream = stream
        self._waits = waits
        self._kept = kept
        self._deadlines = Deadlines(settings, stream, attach_seconds)
        self._epoch = _Epoch()
        self._held = -1
        self._runs_without_data = False
        self._settled: dict[int, Outcome] = {}
        self._change = ""

    @property
    def is_attempting(self) -> bool:
        """Whether the current attempt may go on sending, and may return."""
        return self.state is State.RUNNING or self.state is State.HOLDING

    @property
    def joiner_waits(self) -> bool:
        return self._epoch.joiner_waits

    @property
    def sync_needs_verdict(self) -> bool:
        assert self.plan is not None
        return self.joiner_waits or membership.is_short(self.plan, self._settings.shared)

    @property
    def last_unwatched_call(self) -> int:
        """Up to this number, calls that are not stale may run without the machine."""
        return self._epoch.last_whole_call if self.state is State.IDLE and not self._settled else -1

    def is_stale(self, call: Signed) -> bool:
        assert self.plan is not None
        return membership.is_stale(call, self.plan, self._settings.shared)

    # The caller's events.

    def catch_up(self, finished: int) -> None:
        """The calls up to `finished` have completed. Nothing else has happened meanwhile."""
        if finished > self.finished:
            self.entered = self.finished = self._held = finished

    def apply(self, sync: Signed) -> None:
        """A late joiner has reached its `sync`."""
        self._move(Event.APPLY)
        self._stream.send(Join(sync.signature, _within_limit(sync.description)))

    def enter(self, call: Signed) -> None:
        self.entered += 1
        if self.entered not in self._settled and self.state is not State.ENDED:
            self.call = call
            self._move(Event.ENTER)
            if self.state is State.AWAITING_VERDICT or self.entered > self._epoch.last_whole_call:
                self.freeze(Cause.NOTICE)

    def begin(self) -> bytes:
        """Starts an attempt, and returns the signature that it carries."""
        assert self.call is not None
        self._move(Event.BEGIN)
        self._runs_without_data = self.is_stale(self.call)
        return STALE_SIGNATURE if self._runs_without_data else self.call.signature

    def hold(self) -> None:
        """The signatures have matched and the output is complete."""
        if self.state is State.RUNNING:
            self._move(Event.HOLD)
            self._held = self.entered

    def complete(self) -> Outcome:
        """Every member holds the call, as its closing barrier has shown, or this one keeps it."""
        self.hold()
        self._move(Event.COMPLETE)
        self.call, self.finished = None, self.entered
        return self._committed()

    def take_outcome(self) -> Outcome:
        """The outcome of call `entered`, once a verdict or the run's end has closed it."""
        if outcome := self._settled.pop(self.entered, None):
            self.finished = self.entered
            return outcome
        assert self.ending is not None
        return Outcome(self.entered, self.plan, self.ending)

    def freeze(self, cause: Cause, unreachable: Collection[int] = (), problem: str = "") -> None:
        """Reports, or brings the epoch's report up to date."""
        assert self.plan is not None
        epoch = self._epoch
        report = earlier = epoch.report
        if report is None:
            self._move(Event.FREEZE)
            report = Report(
                self.plan.epoch,
                cause,
                self._held,
                self.entered,
                unreachable=tuple(sorted(unreachable)),
                away_seconds=self._waits.away_seconds,
                problem="".join(_within_limit([problem])),
                kept=self._kept(self.finished),
            )
        epoch.describes |= report.cause in (Cause.MISMATCH, Cause.JOIN)
        if call := self.call:
            report = replace(
                report,
                entered=self.entered,
                signature=STALE_SIGNATURE if self.is_stale(call) else call.signature,
                description=_within_limit(call.description[: None if epoch.describes else 1]),
                in_sync=call.is_sync,
            )
        if report != earlier:
            epoch.report = report
            self._stream.send(report)

    def goodbye(self, reason: str) -> Leave:
        """The others may yet meet a fault in the last call, so the coordinator gets its result."""
        return Leave(self.finished, reason, self._kept(self.finished))

    def end(self, failure: Failure) -> None:
        if self.state is not State.ENDED:
            self._move(Event.END)
            self.ending, self.call = failure, None

    def tick(self, now: float) -> None:
        """For whoever waits for the coordinator. Giving up harms only this worker, so its own
        timeout counts if that is longer than the run's."""
        timeout = max(self._settings.timeout, self.timeout)
        if failure := self._deadlines.overdue(self.state, timeout, self.timing, now):
            self.end(failure)

    # Events from the coordinator and the watch.

    def receive(self, message: Input) -> None:
        epoch = self.plan.epoch if self.plan else None
        if self.state is State.ENDED:
            return
        match message:
            case Dismissal(failure):
                self.end(failure)
            case Welcome(joins_run, present):
                self.is_enrolled, self._deadlines.present = True, present
                if joins_run and self.state is State.ATTACHING:
                    self._move(Event.WELCOME_JOINER)
            case Verdict():
                if epoch in (None, message.closes):  # Otherwise it is a repeat, after a reconnect.
                    self._follow(message)
            case _ if message.epoch != epoch:
                pass
            case Alarm(_, call, cause, unreachable):
                if self.is_attempting and call == self.entered:
                    self.freeze(cause, unreachable)
            case Hint():
                self._epoch.joiner_waits = True
            case Notice(_, None, describe):
                self._epoch.describes |= describe
                self.freeze(Cause.NOTICE)
            case Notice(_, int(after_call)):
                self._epoch.last_whole_call = min(self._epoch.last_whole_call, after_call)
                if self.call is not None and self.entered > after_call:
                    self.freeze(Cause.NOTICE)

    def _follow(self, verdict: Verdict) -> None:
        if self.plan is None:
            self.entered = self.finished = verdict.committed
        if self.call is not None and self.entered <= verdict.committed:
            kept = verdict.kept if self._held < self.entered else None
            self._settled[self.entered] = self._committed()._replace(handed_on=kept)
        self._held = verdict.committed
        self._change = verdict.reason or self._change
        if verdict.plan is None:
            self.end(verdict.failure or Failure(FailureKind.CLOSED, "the run has ended"))
            return
        self.plan, self._epoch, self.is_enrolled = verdict.plan, _Epoch(), True
        self._adopt_times(verdict)
        if verdict.failure is not None:
            self._held += 1
            self._settled[self._held] = Outcome(self._held, self.plan, verdict.failure)
        if self.call is not None and self.entered in self._settled:
            self.call = None
            self._move(Event.SETTLING_VERDICT)
        else:
            self._move(Event.VERDICT)

    def _adopt_times(self, verdict: Verdict) -> None:
        """A run has one timeout, or its most impatient worker could have all the others evicted."""
        workers = len(verdict.plan.members) if verdict.plan else 1
        self.timeout = verdict.timeout_seconds
        self.timing = Timing(verdict.dead_after_seconds, workers)

    def _committed(self) -> Outcome:
        assert self.plan is not None
        if not self._runs_without_data:
            return Outcome(self.entered, self.plan)
        failure = membership.stale_failure(self.plan, self._settings.shared, self._change)
        return Outcome(self.entered, self.plan, failure)

    def _move(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state, event]
        self._deadlines.restart()


def _within_limit(description: Sequence[str]) -> tuple[str, ...]:
    lines, room = [], MAX_DESCRIPTION_BYTES
    for line in description:
        encoded = line[:_LONGEST_LINE].encode(errors="backslashreplace")
        if (room := room - len(encoded) - 4) < 0:
            break
        lines.append(encoded.decode())
    return tuple(lines)
