"""SIGTERM, or an operator's `drain`, as a preemption notice."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator

from ringfold.process import supervision
from ringfold.process.forking import kept_from_children
from ringfold_protos.protocol.messages import PREEMPTION

logger = logging.getLogger("ringfold")

EXIT_STATUS = 128 + signal.SIGTERM


class Preemption(SystemExit):
    """The other workers' logs give this name as the reason why the worker left."""

    def __init__(self, status: int = EXIT_STATUS) -> None:
        super().__init__(status)

    def __str__(self) -> str:
        return PREEMPTION


class PreemptionNotice:
    """Whether this worker has been told to leave."""

    has_come = False
    can_wait = False
    """Whether only an operator has told it, so that its machine is not about to go."""
    exits_at_once = False
    """For a worker that has no step to finish."""
    on_preemption: Callable[[], None] | None = None
    _is_put_off = _drain_waits = False

    @property
    def must_be_woken(self) -> bool:
        """Whether a drain must come as a signal, since nothing else ends this worker's wait."""
        return self.exits_at_once and not self._drain_waits

    @contextlib.contextmanager
    def exiting_at_once(self, *, unless_it_can_wait: bool = False) -> Iterator[None]:
        self.exits_at_once, self._drain_waits = True, unless_it_can_wait
        try:
            if self.has_come and not (self.can_wait and unless_it_can_wait):
                raise Preemption
            yield
        finally:
            self.exits_at_once = self._drain_waits = False

    def drain(self) -> None:
        """From any thread."""
        self.can_wait |= not self.has_come
        self.has_come = True

    def preempt(self) -> None:
        was_told, self.has_come, self.can_wait = self.has_come and not self.can_wait, True, False
        if was_told:
            return
        if self.exits_at_once:
            raise Preemption
        if self.on_preemption is not None:
            self.on_preemption()

    def put_off(self) -> None:
        """Until `take_up`."""
        if self.has_come and self.can_wait:
            self.has_come, self._is_put_off = False, True
            self.has_come |= not self.can_wait  # SIGTERM may have come in between.
            logger.error("this worker was drained, but stays until another can take its state")

    def take_up(self) -> None:
        self.has_come |= self._is_put_off


class SigtermNotice(PreemptionNotice):
    """Python runs signal handlers only for the main thread, so another gets only a `drain`."""

    def __init__(self) -> None:
        self._is_installed = threading.current_thread() is threading.main_thread()
        if self._is_installed:
            self._previous = signal.signal(signal.SIGTERM, lambda *_: self.preempt())
            kept_from_children(self)

    def drain(self) -> None:
        super().drain()
        if self._is_installed and self.must_be_woken:
            supervision.give_notice()

    def close(self) -> None:
        if self._is_installed:
            self._is_installed = False
            signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)

    disown = close
