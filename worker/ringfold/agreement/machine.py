"""The worker's state machine. It does no I/O: events are calls, and messages leave by `send`.

Healthy calls do not come here. Native code runs and counts them, up to `last_unwatched_call`, and
`catch_up` tells the machine of them before its next event. Any other call goes through it:

    healthy:  enter -> begin -> (the data moves) -> hold -> (the closing barrier) -> complete
    a fault:  freeze -> (a verdict) -> take_outcome, or else begin again under the new plan

docs/architecture.md gives the rules, and why they are enough.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ringfold_protos.errors import RingfoldError
from ringfold_protos.limits import MAX_DESCRIPTION_BYTES
from ringfold_protos.protocol.messages import (
    STALE_SIGNATURE,
    Cause,
    Dismissal,
    Failure,
    FailureKind,
    Hint,
    JobSettings,
    Join,
    Notice,
    Report,
    Verdict,
    WorkerMessage,
)
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import listed

ANY_MEMBERSHIP = 0
"""For the calls that do not care who is in them: `sync`, and the barrier that ends `attach`."""
_LONGEST_LINE = 500


class Signed(Protocol):
    """What the machine needs to know of a call."""

    signature: bytes
    membership: int
    """The membership that its caller had acknowledged when making it."""

    @property
    def by_rank(self) -> bool: ...

    @property
    def is_sync(self) -> bool: ...

    @property
    def description(self) -> tuple[str, ...]: ...


class Outcome(NamedTuple):
    call: int
    plan: Plan | None
    """Its members took part in the call. Only a worker that never entered the run has none."""
    failure: Failure | None = None

    def error(self, label: str) -> RingfoldError:
        assert self.failure is not None
        return self.failure.error(f"call {self.call} ({label})" if self.plan else label)


class Agreement:
    """One worker's view of which calls have which outcome. It is not thread-safe."""

    def __init__(self, settings: JobSettings, send: Callable[[WorkerMessage], None]) -> None:
        self._settings = settings
        self._send = send
        self.plan: Plan | None = None
        self.entered = -1
        self.finished = -1
        self.call: Signed | None = None
        """Call `entered`, while its outcome is open."""
        self.is_running = False
        """Whether the current attempt may go on sending, and may return."""
        self.ending: Failure | None = None
        """What every call raises, once those that were settled before it are through."""
        self._held = -1
        self._runs_without_data = False
        self._settled: dict[int, Outcome] = {}
        self._change = ""
        # These last one epoch.
        self._report: Report | None = None
        self._describes = False
        self._last_whole_call = sys.maxsize
        self._joiner_waits = False
        self._is_short = False

    @property
    def is_frozen(self) -> bool:
        return self._report is not None

    @property
    def sync_needs_verdict(self) -> bool:
        return self._joiner_waits or self._is_short

    @property
    def last_unwatched_call(self) -> int:
        """Up to this number, calls that are not stale may run without the machine."""
        if self.plan is None or self.ending or self._report or self._settled:
            return -1
        return self._last_whole_call

    # The caller's events.

    def catch_up(self, finished: int) -> None:
        """The calls up to `finished` have completed. Nothing else has happened meanwhile."""
        if finished > self.finished:
            self.entered = self.finished = self._held = finished

    def ask_to_join(self, sync: Signed) -> None:
        self._send(Join(sync.signature, _within_limit(sync.description)))

    def enter(self, call: Signed) -> None:
        self.entered += 1
        if self.entered not in self._settled and self.ending is None:
            self.call = call
            if self._report is not None:
                self.freeze(Cause.NOTICE)

    def begin(self) -> bytes | None:
        """Starts an attempt if one may start, and returns the signature that it carries."""
        if self.call is None or self._report is not None:
            return None
        if self.entered > self._last_whole_call:
            self.freeze(Cause.NOTICE)
            return None
        self.is_running = True
        self._runs_without_data = self.is_stale(self.call)
        return STALE_SIGNATURE if self._runs_without_data else self.call.signature

    def hold(self) -> None:
        """The signatures have matched and the output is complete."""
        if self.is_running:
            self._held = self.entered

    def complete(self) -> Outcome:
        """The closing barrier has shown that every member holds the call."""
        self.is_running, self.call = False, None
        self.finished = self._held = self.entered
        return Outcome(self.entered, self.plan, self._stale() if self._runs_without_data else None)

    def take_outcome(self) -> Outcome | None:
        """The outcome of call `entered`, if a verdict or the run's end has given it one."""
        if outcome := self._settled.pop(self.entered, None):
            self.finished = self.entered
            return outcome
        return Outcome(self.entered, self.plan, self.ending) if self.ending else None

    def freeze(self, cause: Cause, unreachable: Collection[int] = ()) -> None:
        """Sends and returns nothing more in this epoch. Calling it again adds to the report."""
        if self.plan is None or self.ending is not None:
            return
        self.is_running = False
        earlier = self._report
        if earlier is not None:
            cause, unreachable = earlier.cause, {*earlier.unreachable, *unreachable}
        self._describes |= cause in (Cause.MISMATCH, Cause.JOIN)
        report = Report(self.plan.epoch, cause, self._held, self.entered)
        if call := self.call:
            report = replace(
                report,
                signature=STALE_SIGNATURE if self.is_stale(call) else call.signature,
                description=_within_limit(call.description[: None if self._describes else 1]),
                in_sync=call.is_sync,
            )
        self._report = replace(report, unreachable=tuple(sorted(unreachable)))
        if self._report != earlier:
            self._send(self._report)

    def end(self, failure: Failure) -> None:
        self.ending = self.ending or failure
        self.is_running, self.call = False, None

    # The coordinator's events.

    def receive(self, message: Verdict | Notice | Hint | Dismissal) -> None:
        epoch = self.plan.epoch if self.plan else None
        if isinstance(message, Dismissal):
            self.end(message.failure)
        elif self.ending is not None:
            return
        elif isinstance(message, Verdict):
            if epoch in (None, message.closes):  # Otherwise it is a repeat, after a reconnect.
                self._apply(message)
        elif message.epoch != epoch:
            return
        elif isinstance(message, Hint):
            self._joiner_waits = True
        elif message.after_call is None:
            self._describes |= message.describe
            self.freeze(Cause.NOTICE)
        else:
            self._last_whole_call = min(self._last_whole_call, message.after_call)
            if self.call is not None and self.entered > self._last_whole_call:
                self.freeze(Cause.NOTICE)

    def _apply(self, verdict: Verdict) -> None:
        if self.plan is None:
            self.entered = self.finished = verdict.committed
        if self.call is not None and self.entered <= verdict.committed:
            failure = self._stale() if self._runs_without_data else None
            self._settled[self.entered] = Outcome(self.entered, self.plan, failure)
        self._held = verdict.committed
        self._change = verdict.reason or self._change
        self.plan = verdict.plan or self.plan
        if verdict.plan is None:
            self.end(verdict.failure or Failure(FailureKind.CLOSED, "the run has ended"))
            return
        if verdict.failure is not None:
            self._held += 1
            self._settled[self._held] = Outcome(self._held, self.plan, verdict.failure)
        if self.entered in self._settled:
            self.call = None

        self._report = None
        self._describes = self._joiner_waits = False
        self._last_whole_call = sys.maxsize
        self._is_short = len(verdict.plan.members) < (self._settings.min_workers or 0)

    # Calls whose caller's idea of the members is out of date.

    def is_stale(self, call: Signed) -> bool:
        """A stale call runs without data, so that it fails alike on every worker."""
        assert self.plan is not None
        if call.membership == ANY_MEMBERSHIP:
            return False
        needs_its_members = call.by_rank or self._settings.raise_on_loss
        return self._is_short or (needs_its_members and call.membership != self.plan.membership)

    def _stale(self) -> Failure:
        assert self.plan is not None
        advice = "Read group.rank and group.size, and make the call again"
        if self._is_short:
            advice = f"That is below min_workers={self._settings.min_workers}: sync waits for more"
        message = f"{self._change}, and the members are now {listed(self.plan.names)}. {advice}"
        return Failure(FailureKind.MEMBERSHIP, message)


def _within_limit(description: Sequence[str]) -> tuple[str, ...]:
    lines, room = [], MAX_DESCRIPTION_BYTES
    for line in description:
        encoded = line[:_LONGEST_LINE].encode(errors="backslashreplace")
        if (room := room - len(encoded) - 4) < 0:
            break
        lines.append(encoded.decode())
    return tuple(lines)
