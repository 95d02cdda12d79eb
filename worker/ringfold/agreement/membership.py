"""The rule on calls whose caller's idea of the members is out of date.

After the members change, calls that name ranks keep failing until the user has caught
`MembershipChangedError` or called `sync`. Each call carries the membership that its caller had
acknowledged. A stale call still takes its number and runs, without data, so that it fails alike
on every worker.
"""

from typing import NamedTuple, Protocol

from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.messages import Failure, FailureKind, JobSettings, Kept
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import listed

ANY_MEMBERSHIP = 0
"""For the calls that do not care who is in them, such as `sync` and the barrier of `attach`."""


class Signed(Protocol):
    """What the agreement needs to know of a call."""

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
    handed_on: Kept | None = None
    """The result, if another worker returned the call and this one could not finish it."""

    def error(self, label: str) -> RingfoldError:
        assert self.failure is not None
        return self.failure.error(f"call {self.call} ({label})" if self.plan else label)


class KnownMembers:
    """What the user has been shown. It lags behind the machine, which may be calls ahead."""

    def __init__(self) -> None:
        self.seen: Plan | None = None
        """The plan of the last call that a caller saw finish."""
        self.acknowledged: Plan | None = None

    def note(self, outcome: Outcome, *, acknowledges: bool = False) -> None:
        """`acknowledges` says that the call was a `sync`, or the end of `attach`."""
        plan, failure = outcome.plan, outcome.failure
        if plan is None or (self.seen is None and failure is not None):
            return
        if self.seen is None or plan.epoch > self.seen.epoch:
            self.seen = plan
        is_told = acknowledges if failure is None else failure.kind is FailureKind.MEMBERSHIP
        if is_told and (not self.acknowledged or plan.membership > self.acknowledged.membership):
            self.acknowledged = plan


def is_short(plan: Plan, settings: JobSettings) -> bool:
    return plan.size < (settings.min_workers or 0)


def is_stale(call: Signed, plan: Plan, settings: JobSettings) -> bool:
    if call.membership == ANY_MEMBERSHIP:
        return False
    needs_its_members = call.by_rank or settings.raise_on_loss
    return is_short(plan, settings) or (needs_its_members and call.membership != plan.membership)


def stale_failure(plan: Plan, settings: JobSettings, change: str) -> Failure:
    advice = "Read group.rank and group.size, and make the call again"
    if is_short(plan, settings):
        advice = f"That is below min_workers={settings.min_workers}: sync waits for more"
    message = f"{change}, and the members are now {listed(plan.names)}. {advice}"
    return Failure(FailureKind.MEMBERSHIP, message)


def renumbered_failure(plan: Plan) -> Failure:
    """A message takes no call's number, so each worker's first fails by itself."""
    message = f"the members are now {listed(plan.names)}. Find the peer's rank, and call again"
    return Failure(FailureKind.MEMBERSHIP, message)
