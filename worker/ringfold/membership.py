"""Entering a run and leaving it, for a job's group and for its subgroups alike."""

import atexit
import contextlib
import os
import secrets
import sys
import threading
import time
from dataclasses import replace

from ringfold.agreement.engine import Engine
from ringfold.caller import Caller
from ringfold.collectives.base import Barrier, Call
from ringfold.links import routes
from ringfold.links.listener import Listener
from ringfold.settings import Settings
from ringfold.timeline import Timeline
from ringfold_protos.address import Address
from ringfold_protos.errors import AttachError, RingfoldError
from ringfold_protos.messages import Hello, Parent

# How long pending calls get when a group closes: in good order, and after an exception.
_DRAIN_SECONDS = 10.0
_DRAIN_AFTER_ERROR_SECONDS = 1.0
_LONGEST_REASON = 300

_open: set["Membership"] = set()


class Membership:
    """One worker's place in one run. Subgroups share its data port, and close with it."""

    def __init__(
        self,
        settings: Settings,
        port: tuple[Listener, Address],
        coordinator_ip: str,
        deadline: float,
        parent: "tuple[Membership, Parent] | None" = None,
    ) -> None:
        self.settings = settings
        self._port = port
        self._coordinator_ip = coordinator_ip
        self._parent = parent and parent[0]
        self._children: set[Membership] = set()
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
        self._timeline = None
        with contextlib.ExitStack() as unless_started:
            if settings.trace_folder:
                self._timeline = Timeline(settings.trace_folder, hello.job, hello.name, hello.id)
                unless_started.callback(self._timeline.close)
            engine = Engine(settings, hello, port[0], coordinator_ip)
            unless_started.callback(engine.leave, "an interrupted attach")
            engine.await_start(deadline)
            self.caller = Caller(engine, settings.timeout, self._timeline)
            unless_started.pop_all()
        (self._parent._children if self._parent else _open).add(self)
        try:
            self._prove_links()
        except BaseException as error:
            self.close(error)
            raise

    @classmethod
    def attach(cls, settings: Settings) -> "Membership":
        deadline = time.monotonic() + settings.timeout
        local_ip, coordinator_ip = routes.await_route(settings.coordinator, settings.timeout)
        with contextlib.ExitStack() as unless_attached:
            port = routes.open_data_port(settings.network, local_ip)
            unless_attached.callback(port[0].close)
            membership = cls(settings, port, coordinator_ip, deadline)
            unless_attached.pop_all()
            return membership

    def subgroup(self, key: str, ranks: list[int]) -> "Membership":
        """A child run of `ranks`, in that order. Only they call it, with one key."""
        plan, shared = self.caller.plan, self.settings.shared
        rank = self.caller.seat.rank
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
        return Membership(settings, self._port, self._coordinator_ip, deadline, (self, parent))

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
            self.caller.close(reason, min(drain, self.settings.timeout))
        finally:
            (self._parent._children if self._parent else _open).discard(self)
            self._port[0].dismiss(self.caller.engine.id)
            if self._timeline is not None:
                self._timeline.close()
            if self._parent is None:
                self._port[0].close()

    def _prove_links(self) -> None:
        agreement = self.caller.engine.agreement
        if agreement.plan is None and agreement.ending is None:
            return  # A late joiner has no links until its first sync.
        opening = Barrier(None, None, None)
        opening.label = "attach"
        try:
            self.caller.run(Call(opening, [], None, told=0))
        except RingfoldError as error:
            if self._parent is not None:
                raise
            raise AttachError(f"attach: {str(error).partition(': ')[2]}") from None
        self.caller.tell(self.caller.plan)


@atexit.register
def _close_all() -> None:
    for membership in list(_open):
        membership.close(getattr(sys, "last_value", None))
