"""SIGTERM, or an operator's `drain`, as a preemption notice."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from ringfold.process import supervision
from ringfold.process.forking import kept_from_children

EXIT_STATUS = 128 + signal.SIGTERM


class Preemption(SystemExit):
    """The other workers' logs give this name as the reason why the worker left."""

    def __init__(self, status: int = EXIT_STATUS) -> None:
        super().__init__(status)

    def __str__(self) -> str:
        return "it was given notice by SIGTERM"


class PreemptionNotice:
    """Whether this worker has been told to leave."""

    has_come = False
    exits_at_once = False
    """For a worker that has no step to finish."""

    @contextlib.contextmanager
    def exiting_at_once(self) -> Iterator[None]:
        self.exits_at_once = True
        try:
            if self.has_come:
                raise Preemption
            yield
        finally:
            self.exits_at_once = False


class SigtermNotice(PreemptionNotice):
    """Python runs signal handlers only for the main thread, so another gets only a `drain`."""

    def __init__(self) -> None:
        self._is_installed = threading.current_thread() is threading.main_thread()
        if self._is_installed:
            self._previous = signal.signal(signal.SIGTERM, self._handle)
            kept_from_children(self)

    def give(self) -> None:
        """From any thread. The signal also wakes a worker that waits with no step to finish."""
        if self._is_installed:
            supervision.give_notice()
        else:
            self.has_come = True

    def close(self) -> None:
        if self._is_installed:
            self._is_installed = False
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    disown = close

    def _handle(self, number: int, frame: object) -> None:
        is_first, self.has_come = not self.has_come, True
        if self.exits_at_once and is_first:
            raise Preemption
