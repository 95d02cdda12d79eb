"""How long a worker waits for the coordinator in each state, and what it then raises.

A call that is running has its deadline in `watch`, since native code runs it without the machine.
"""

from typing import Protocol

from ringfold.agreement.states import State
from ringfold.process.settings import Settings
from ringfold_protos.protocol.messages import Failure, FailureKind, WorkerMessage
from ringfold_protos.protocol.timing import Timing

# The longest that a coordinator waits before a verdict is about one timeout and two backoffs. A
# restart begins that wait again.
_RESTARTS_OUTLASTED = 2


class Stream(Protocol):
    """The worker's stream to the coordinator."""

    is_connected: bool
    has_connected: bool
    last_error: str

    def send(self, message: WorkerMessage) -> None: ...


class Deadlines:
    """`attach_seconds` is what is left of the timeout for attaching."""

    def __init__(self, settings: Settings, stream: Stream, attach_seconds: float) -> None:
        self.present = 0
        """How many workers wait for the run to start."""
        self._settings = settings
        self._stream = stream
        self._attach_seconds = attach_seconds
        self._since: float | None = None
        self._connected_at = 0.0

    def restart(self) -> None:
        self._since = None

    def overdue(self, state: State, timeout: float, timing: Timing, now: float) -> Failure | None:
        if self._since is None:
            self._since = self._connected_at = now
        if self._stream.is_connected:
            self._connected_at = now
        waited, unheard = now - self._since, now - self._connected_at
        if state is State.ATTACHING and waited >= self._attach_seconds:
            return Failure(FailureKind.REFUSED, self._why_no_start())
        if state is State.APPLYING and waited >= timeout:
            message = f"the run reached no sync within {timeout:g} s. Raise the timeout"
            return Failure(FailureKind.REFUSED, message)
        longest = (1 + _RESTARTS_OUTLASTED) * (timeout + 2 * timing.backoff)
        if state is State.AWAITING_VERDICT and (unheard >= timeout or waited >= longest):
            return self._no_verdict(timeout if unheard >= timeout else longest)
        return None

    def _why_no_start(self) -> str:
        settings, stream = self._settings, self._stream
        if not stream.has_connected and stream.last_error:
            return (
                f"no coordinator answered at {settings.coordinator} within {settings.timeout:g} s "
                f"({stream.last_error})"
            )
        if self.present == settings.shared.workers and settings.shared.measure:
            return (
                f"all {self.present} workers of job {settings.job!r} attached, but had not "
                f"measured their links within {settings.timeout:g} s. Raise the timeout, and check "
                "with `ringfold status` that none is a frozen one of an old launch"
            )
        if self.present == settings.shared.workers:
            return (
                f"all {self.present} workers of job {settings.job!r} attached, but one of them did "
                f"not answer within {settings.timeout:g} s. It may be a frozen one of an old launch"
            )
        if not self.present and settings.shared.elastic and settings.rank is not None:
            return (
                f"job {settings.job!r} did not start within {settings.timeout:g} s, and another of "
                f"its workers may hold this one's rank, {settings.rank}. Give each worker its own"
            )
        return (
            f"only {self.present} of the {settings.shared.workers} workers of job "
            f"{settings.job!r} attached within {settings.timeout:g} s. Start the others with the "
            "same job name and coordinator, or raise the timeout"
        )

    def _no_verdict(self, seconds: float) -> Failure:
        cause = "" if self._stream.is_connected else self._stream.last_error
        message = (
            f"the call met a fault, and the coordinator at {self._settings.coordinator} did not "
            f"settle it within {seconds:g} s{f' ({cause})' if cause else ''}. Its outcome is "
            "unknown, and the group is closed. Bring the coordinator back, and restart the job"
        )
        return Failure(FailureKind.COORDINATOR_LOST, message)
