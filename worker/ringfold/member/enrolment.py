"""All that a worker holds for one run, from its `Hello` until it is closed.

Nothing here keeps the run's dispatcher alive. Groups, handles and compiled programs do, so once the
dispatcher is gone nobody can make another call, and a subgroup then closes by itself.
"""

import atexit
import contextlib
import os
import secrets
import sys
import threading
import time
import weakref
from dataclasses import dataclass

from ringfold.calls.engine import Engine, reason_for
from ringfold.calls.queue import CallQueue
from ringfold.calls.traces import Trace
from ringfold.member.dispatcher import Dispatcher
from ringfold.member.monitor import Monitor
from ringfold.member.tenancy import Tenancy
from ringfold.messages.deferred_sends import DeferredSends
from ringfold.messages.point_to_point import PointToPoint
from ringfold.process import supervision
from ringfold.process.settings import Settings
from ringfold.transport import routes
from ringfold.transport.listener import Listener
from ringfold.values import pool
from ringfold_protos.address import Address
from ringfold_protos.protocol.messages import Hello, Parent

# How long pending calls get when a group closes: in good order, and after an exception.
_DRAIN_SECONDS = 10.0
_DRAIN_AFTER_ERROR_SECONDS = 1.0

_open: set["Enrolment"] = set()


@dataclass(frozen=True)
class Endpoint:
    """A worker's data port, which its subgroups share."""

    listener: Listener
    address: Address


class Enrolment:
    """A job's enrolment closes its endpoint, and a subgroup's closes with its parent."""

    def __init__(
        self,
        settings: Settings,
        endpoint: Endpoint,
        attach_seconds: float,
        parent: "tuple[Enrolment, Parent] | None" = None,
    ) -> None:
        self.settings = settings
        self.endpoint = endpoint
        self._tenancy = tenancy = Tenancy()
        self._is_subgroup = parent is not None
        self._siblings = parent[0]._children if parent else _open
        self._children: set[Enrolment] = set()
        self._queue: CallQueue | None = None
        self._dispatcher: weakref.ref[Dispatcher] | None = None
        self._pid = os.getpid()
        self._closing = threading.Lock()
        hello, listener = _hello(settings, endpoint, parent and parent[1]), endpoint.listener
        self.root_job = hello.root_job
        with contextlib.ExitStack() as held:
            if parent is None:
                held.callback(listener.close)
            held.enter_context(pool.keeping_buffers())
            self._trace = None
            if settings.trace_folder:
                self._trace = Trace(settings.trace_folder, hello.job, hello.name, hello.id)
                held.callback(self._trace.close)
            listener.acceptor.add_member(hello.id)
            held.callback(listener.dismiss, hello.id)
            engine = Engine(settings, hello, listener, attach_seconds, tenancy.drain)
            with contextlib.ExitStack() as unless_watched:
                unless_watched.callback(engine.leave, "an interrupted attach")
                messages = PointToPoint(lambda: engine.snapshot, settings, listener, self._trace)
                listener.on_message_link(hello.id, messages.links.accept)
                held.callback(
                    Monitor(engine, messages, listener, tenancy, self._close_if_dropped).stop
                )
                unless_watched.pop_all()
            self.engine, self._messages, self._held = engine, messages, held.pop_all()
        self._deferred_sends = DeferredSends(messages)
        self._siblings.add(self)

    def open_for_calls(self) -> Dispatcher:
        self._queue = CallQueue(self.engine, self._trace)
        dispatcher = Dispatcher(
            self._queue, self.engine.id, self._messages, self._deferred_sends, self._tenancy
        )
        self._dispatcher = weakref.ref(dispatcher)
        return dispatcher

    def close(self, error: BaseException | None = None, deadline: float | None = None) -> None:
        """`error` is what made the worker go, which the others are told."""
        if os.getpid() != self._pid or not self._closing.acquire(blocking=False):
            return
        if not self._is_subgroup and self.engine.snapshot.ending is None:
            supervision.tell_launcher(name=None)  # An earlier eviction of that name is not its own.
        if isinstance(error, SystemExit) and not error.code:
            error = None
        drain = _DRAIN_SECONDS if error is None else _DRAIN_AFTER_ERROR_SECONDS
        deadline = deadline or time.monotonic() + min(drain, self.settings.timeout)
        # Each of these steps is taken even if Ctrl-C cuts an earlier one short.
        with contextlib.ExitStack() as steps:
            steps.callback(self._siblings.discard, self)
            steps.callback(self._held.close)
            stop = self.engine.leave if self._queue is None else self._queue.stop
            steps.callback(stop, reason_for(error) if error else "")
            steps.callback(self._messages.close)
            for child in list(self._children):
                steps.callback(child.close, error, deadline)
            self._drain(deadline, awaits_programs=error is None)

    def _drain(self, deadline: float, *, awaits_programs: bool) -> None:
        dispatcher = self._dispatcher and self._dispatcher()
        if awaits_programs and dispatcher and dispatcher.fence is not None:
            with contextlib.suppress(RuntimeError):  # A failed program must not keep it open.
                dispatcher.fence(deadline)
        if self._queue is not None:
            self._queue.drain(deadline)
        self._deferred_sends.close(deadline)
        self._messages.drain(deadline)

    def _close_if_dropped(self) -> None:
        """A job's own group stays in its run even so, since the others may count on it."""
        if self._dispatcher is None or self._dispatcher() is not None or self._children:
            return
        assert self._queue is not None
        may_go = self._is_subgroup or self.engine.snapshot.ending is not None
        is_idle = self._queue.is_idle and self._deferred_sends.is_idle and self._messages.is_idle
        if may_go and is_idle:
            threading.Thread(target=self.close, name="ringfold-close", daemon=True).start()


def _hello(settings: Settings, endpoint: Endpoint, parent: Parent | None) -> Hello:
    return Hello(
        settings.job,
        secrets.randbits(63),
        settings.name,
        routes.host_identity(),
        str(endpoint.address),
        settings.shared,
        settings.timeout,
        settings.network.transport != "tcp",
        settings.rank,
        settings.task,
        settings.devices,
        parent,
        launch=settings.launch,
        replica=settings.replica.name if settings.replica else "",
        index=settings.replica.index if settings.replica else 0,
    )


@atexit.register
def close_all() -> None:
    for enrolment in list(_open):
        enrolment.close(getattr(sys, "last_value", None))
