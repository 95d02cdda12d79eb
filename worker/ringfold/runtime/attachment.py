"""Entering a run and leaving it, for a job's group and for its subgroups alike."""

import atexit
import contextlib
import os
import secrets
import sys
import threading
import time
from dataclasses import replace

from ringfold.process.settings import Settings
from ringfold.runtime.dispatcher import Dispatcher
from ringfold.runtime.engine import Engine
from ringfold.runtime.point_to_point import PointToPoint
from ringfold.runtime.snapshot import Snapshot
from ringfold.runtime.traces import Trace
from ringfold.transport import routes
from ringfold.transport.listener import Listener
from ringfold_protos.address import Address
from ringfold_protos.errors import AttachError
from ringfold_protos.protocol.messages import Hello, Parent

# How long pending calls get when a group closes: in good order, and after an exception.
_DRAIN_SECONDS = 10.0
_DRAIN_AFTER_ERROR_SECONDS = 1.0
_LONGEST_REASON = 300

_open: set["Attachment"] = set()


class Attachment:
    """One worker's place in one run. Subgroups share its data port, and close with it."""

    def __init__(
        self,
        settings: Settings,
        port: tuple[Listener, Address],
        coordinator_ip: str,
        deadline: float,
        parent: "tuple[Attachment, Parent] | None" = None,
    ) -> None:
        self.settings = settings
        self._port = port
        self._coordinator_ip = coordinator_ip
        self._parent = parent and parent[0]
        self._children: set[Attachment] = set()
        self._pid = os.getpid()
        self._closing = threading.Lock()
        hello = Hello(
            settings.job,
            secrets.randbits(63),
            settings.name,
            routes.host_identity(),
            str(port[1]),
            settings.shared,
            settings.timeout,
            settings.network.transport != "tcp",
            settings.rank,
            settings.task,
            settings.devices,
            parent and parent[1],
        )
        self._id = hello.id
        self._trace = None
        with contextlib.ExitStack() as unless_started:
            if settings.trace_folder:
                self._trace = Trace(settings.trace_folder, hello.job, hello.name, hello.id)
                unless_started.callback(self._trace.close)
            engine = Engine(settings, hello, port[0], coordinator_ip)
            unless_started.callback(engine.leave, "an interrupted attach")
            messages = PointToPoint(lambda: engine.snapshot, settings.timeout, self._trace)
            port[0].on_message_link(hello.id, messages.accept)
            unless_started.callback(messages.close, deadline=0)
            unless_started.callback(port[0].dismiss, hello.id)
            engine.await_start(deadline)
            self.dispatcher = Dispatcher(engine, messages, self._trace)
            unless_started.pop_all()
        (self._parent._children if self._parent else _open).add(self)
        try:
            self._prove_links(engine.snapshot)
        except BaseException as error:
            self.close(error)
            raise

    @classmethod
    def attach(cls, settings: Settings) -> "Attachment":
        deadline = time.monotonic() + settings.timeout
        local_ip, coordinator_ip = routes.await_route(settings.coordinator, settings.timeout)
        with contextlib.ExitStack() as unless_attached:
            port = routes.open_data_port(settings.network, local_ip)
            unless_attached.callback(port[0].close)
            attachment = cls(settings, port, coordinator_ip, deadline)
            unless_attached.pop_all()
            return attachment

    def subgroup(self, key: str, ranks: list[int]) -> "Attachment":
        """A child run of `ranks`, in that order. Only they call it, with one key."""
        plan, shared = self.dispatcher.plan, self.settings.shared
        rank = self.dispatcher.place.rank
        settings = replace(
            self.settings,
            job=f"{plan.job}/{plan.run_id[:8]}-{key}",
            shared=replace(shared, workers=len(ranks), min_workers=1 if shared.elastic else None),
            rank=ranks.index(rank),
            task=plan.members[rank].task,
            devices=plan.members[rank].devices,
        )
        parent = Parent(plan.run_id, tuple(plan.members[each].id for each in ranks))
        deadline = time.monotonic() + settings.timeout
        return Attachment(settings, self._port, self._coordinator_ip, deadline, (self, parent))

    def close(self, error: BaseException | None = None) -> None:
        """`error` is what made the worker go, which the others are told."""
        if os.getpid() != self._pid or not self._closing.acquire(blocking=False):
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        for child in list(self._children):
            child.close(error)
        drain = _DRAIN_SECONDS if error is None else _DRAIN_AFTER_ERROR_SECONDS
        reason = f"{type(error).__name__}: {error}".removesuffix(": ") if error else ""
        reason = reason[:_LONGEST_REASON].encode(errors="backslashreplace").decode()
        try:
            self.dispatcher.close(reason, min(drain, self.settings.timeout))
        finally:
            (self._parent._children if self._parent else _open).discard(self)
            self._port[0].dismiss(self._id)
            if self._trace is not None:
                self._trace.close()
            if self._parent is None:
                self._port[0].close()

    def _prove_links(self, start: Snapshot) -> None:
        if start.plan is None and start.ending is None:
            return  # A late joiner has no links until its first sync.
        outcome = self.dispatcher.run_opening_call()
        if outcome.failure is not None and self._parent is not None:
            raise outcome.error("attach")
        if outcome.failure is not None:
            raise AttachError(f"attach: {outcome.failure.message}")


@atexit.register
def _close_all() -> None:
    for attachment in list(_open):
        attachment.close(getattr(sys, "last_value", None))
