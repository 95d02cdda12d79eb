"""Runs programs on a pump, giving it the folds and links that it asks for.

It belongs to whichever thread has the turn in its queue.
"""

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

from ringfold import _native
from ringfold.execution.lowering import Runnable, Site, lower
from ringfold.links.linkset import LinkSet, Unreachable, rank_of
from ringfold_protos.messages import Cause

_MAIN_THREAD = threading.main_thread().ident


class Halt(Exception):
    """This attempt at the call cannot go on."""

    def __init__(self, cause: Cause, unreachable: Collection[int] = ()) -> None:
        self.cause = cause
        self.unreachable = unreachable


class Executor:
    """`attend` is called whenever the pump stops for Python, and raises to end the attempt."""

    def __init__(
        self,
        pump: _native.Pump,
        links: LinkSet,
        site: Site,
        attend: Callable[[], None],
        *,
        always_pauses: bool = False,
    ) -> None:
        self.site = site
        self.links = links
        self._pump = pump
        self._attend = attend
        self._always_pauses = always_pauses
        self._call = -1
        self._signature = b""
        self._greets = False

    def begin(self, call: int, signature: bytes) -> None:
        """The programs that follow belong to this call, and the first of them greets."""
        self._call, self._signature, self._greets = call, signature, True

    def run(self, runnable: Runnable, arrays: list[Any]) -> None:
        pump = self._pump
        # Only the main thread handles signals, and pausing costs the GIL.
        pauses = threading.get_ident() == _MAIN_THREAD or self._always_pauses
        status = pump.start(
            runnable.program, arrays, self._call, self._signature, self._greets, pauses
        )
        while status != _native.DONE:
            if status == _native.NEEDS_FOLD:
                runnable.folds[pump.fold](self._pump_argument)
                status = pump.status()
            elif status in (_native.PAUSED, _native.INTERRUPTED):
                self._attend()
                status = pump.resume()
            elif status == _native.NEEDS_LINKS:
                self._open_links(runnable)
                self.run(runnable, arrays)
                return
            else:
                cause = Cause.MISMATCH if status == _native.MISMATCH else Cause.LINK
                raise Halt(cause, [self.links.members[rank_of(pump.faulty_link)].id])
        self._greets = False

    def close_call(self) -> None:
        """The closing barrier alone, after programs that did not close or none at all."""
        self.run(self._closing, [])

    def _open_links(self, runnable: Runnable) -> None:
        # A peer that is in another call would never open these, so signatures are checked first.
        if self._greets and runnable is not self._opening:
            self.run(self._opening, [])
        try:
            self.links.open(runnable.program.links, self._attend)
        except Unreachable as unreachable:
            raise Halt(Cause.LINK, [unreachable.peer.id]) from unreachable

    @functools.cached_property
    def _opening(self) -> Runnable:
        return lower(self.site, [], closes=False)

    @functools.cached_property
    def _closing(self) -> Runnable:
        return lower(self.site, [])

    @functools.cached_property
    def _pump_argument(self) -> Any:
        from ringfold.fold import xla

        return xla.pump_argument(self._pump)
