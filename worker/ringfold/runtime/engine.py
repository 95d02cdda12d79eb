"""Takes each call that native code cannot finish to its agreed outcome.

This is the shell round the state machine. The thread that has the turn in the group's queue owns
everything here. Other threads only read `snapshot` and `post` events, which stop the pump at once
and are handled by that owner.
"""

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ringfold import _native
from ringfold.agreement.machine import Agreement, Outcome
from ringfold.collectives.requests import AttemptAborted
from ringfold.control.session import Session
from ringfold.lowering.transfers import Site
from ringfold.lowering.tuning import SPIN_SECONDS, tuning_for
from ringfold.process.settings import Settings
from ringfold.runtime.calls import Call
from ringfold.runtime.executor import Executor
from ringfold.runtime.monitor import Alarm, Monitor
from ringfold.runtime.snapshot import Snapshot
from ringfold.schedules.steps import Layout
from ringfold.transport import dialing
from ringfold.transport.credentials import Credentials
from ringfold.transport.handshake import MESSAGE_EPOCH
from ringfold.transport.linkset import LinkSet
from ringfold.transport.listener import Listener
from ringfold_protos.protocol.messages import (
    STALE_SIGNATURE,
    Cause,
    CoordinatorMessage,
    Failure,
    FailureKind,
    Hello,
    Leave,
    Probe,
    Stall,
    Verdict,
    Welcome,
)
from ringfold_protos.protocol.plan import Member, Plan
from ringfold_protos.text import printable
from ringfold_protos.topology import Topology

logger = logging.getLogger("ringfold")

_WAIT_SECONDS = 0.1
_PROBE_SECONDS = 1.0
# Beyond the timeout, the coordinator may need this many `--dead-after`s to give its verdict.
_VERDICT_DEAD_AFTERS = 3


@dataclass(frozen=True)
class Abort:
    """The group is being closed. `reason` is for the other workers."""

    reason: str


Event = CoordinatorMessage | Alarm | Abort

CLOSED = Failure(FailureKind.CLOSED, "the group is closed")


class Engine:
    """One worker's part in one run: its state machine, its session and its links."""

    def __init__(self, settings: Settings, hello: Hello, listener: Listener, coordinator_ip: str):
        self.id = hello.id
        self.queue = _native.CallQueue(SPIN_SECONDS, threading.main_thread().ident or 0)
        self.snapshot = Snapshot()
        self.on_post: Callable[[], None] = lambda: None
        self._settings = settings
        self._listener = listener
        self._pump = self.queue.pump
        self._inbox: collections.deque[Event] = collections.deque()
        self._arrival = threading.Event()
        self._welcome = Welcome()
        self._credentials: Credentials | None = None
        self._dead_after = 0.0
        self._executor: Executor | None = None
        self._leave_reason = ""
        self._has_left = False
        self._session = Session(
            settings.coordinator, coordinator_ip, settings.network, hello, self.post
        )
        self._agreement = Agreement(settings.shared, self._session.send)
        self._monitor = Monitor(
            self.queue, lambda: self.snapshot, settings.timeout, self.post, self._session.send
        )
        self._session.start()
        self._monitor.start()

    def post(self, event: Event) -> None:
        if isinstance(event, Stall):
            logger.warning("job %s: %s", printable(self._settings.job), event.message)
            return
        self._inbox.append(event)
        self._pump.interrupt()
        self._arrival.set()
        self.on_post()

    # The owner's side.

    def await_start(self, deadline: float) -> None:
        """Waits for the first plan, or to be told that this worker is a late joiner."""
        agreement = self._agreement
        while not (agreement.plan or agreement.ending or self._welcome.joins_run):
            if time.monotonic() >= deadline:
                agreement.end(Failure(FailureKind.REFUSED, self._why_no_start()))
            self._await_event()

    def perform(self, call: Call, status: int) -> Outcome:
        """`status` is how native code's own attempt at the call stopped."""
        agreement = self._agreement
        try:
            agreement.catch_up(self.queue.finished)
            if agreement.plan is None:
                self._await_admission(call)
            agreement.enter(call)
            self.queue.set_label(call.label)
            self.queue.set_counters(agreement.entered, agreement.finished)
            while True:
                if (signature := agreement.begin()) is not None:
                    try:
                        self._attempt(call, signature, status)
                        return agreement.complete()
                    except AttemptAborted as abort:
                        self._freeze(abort)
                status = _native.NOT_STARTED
                self._await_verdict()
                if outcome := agreement.take_outcome():
                    self.poll()
                    return outcome
        except BaseException as error:
            # The others would otherwise wait for the rest of this call.
            self.leave(f"{type(error).__name__} in call {agreement.entered} ({call.label})")
            raise
        finally:
            self._publish()

    def bind_early(self, call: Call) -> None:
        executor, agreement = self._executor, self._agreement
        if executor and executor.plan is agreement.plan and not agreement.is_stale(call):
            executor.bind_early(call)

    def poll(self) -> bool:
        """Between calls: handles what was posted. Returns whether this worker has left its run."""
        self._agreement.catch_up(self.queue.finished)
        self._drain()
        if self._agreement.ending is not None:
            self.leave(self._leave_reason)
        elif self._executor and self._executor.plan is not self._agreement.plan:
            self._drop_links()
        return self._has_left

    def leave(self, reason: str) -> None:
        self._agreement.end(CLOSED)
        self._publish()
        if not self._has_left:
            self._has_left = True
            self._monitor.stop()
            # In this order, peers hear why a link closed before they see it close.
            self._session.close(Leave(self._agreement.finished, reason))
            self._drop_links()

    def _publish(self) -> None:
        """Tells native code which calls it may run alone, and other threads where things stand."""
        agreement, executor = self._agreement, self._executor
        plan = agreement.plan
        # Only this path writes a trace, so with one every call must come this way.
        last_call = -1 if self._settings.trace_folder else agreement.last_unwatched_call
        self.queue.set_gate(plan.epoch if plan else 0, last_call)
        self.queue.set_counters(agreement.entered, agreement.finished)
        links = executor.links if executor else None
        self.snapshot = Snapshot(plan, agreement.ending, self._credentials, links)

    # Events.

    def _drain(self) -> None:
        self._pump.clear_interrupt()
        self._arrival.clear()
        while self._inbox:
            self._handle(self._inbox.popleft())
        self._publish()

    def _handle(self, event: Event) -> None:
        agreement = self._agreement
        epoch = agreement.plan.epoch if agreement.plan else 0
        if isinstance(event, Welcome):
            self._welcome = event
        elif isinstance(event, Abort):
            self._leave_reason = event.reason
            agreement.end(CLOSED)
        elif isinstance(event, Alarm):
            is_current = agreement.is_running and event.call == agreement.entered
            if event.epoch == epoch and (is_current or event.call is None):
                agreement.freeze(event.cause, event.unreachable)
        elif isinstance(event, Probe):
            if event.epoch == epoch:
                self._probe(event)
        elif not isinstance(event, Stall):
            agreement.receive(event)
            if isinstance(event, Verdict) and event.plan and event.plan is agreement.plan:
                self._enter_epoch(event, event.plan)

    def _enter_epoch(self, verdict: Verdict, plan: Plan) -> None:
        self._dead_after = verdict.dead_after_seconds
        self._credentials = Credentials(plan.run_id, verdict.secret, self._dead_after / 2)
        self._listener.admit(plan.run_id, self.id, verdict.secret)
        self._listener.discard(
            lambda name: name.acceptor == self.id and MESSAGE_EPOCH < name.epoch < plan.epoch
        )
        if verdict.reason:
            job, size = printable(plan.job), len(plan.members)
            logger.warning(
                "job %s: epoch %d has %d workers: %s", job, plan.epoch, size, verdict.reason
            )

    def _probe(self, probe: Probe) -> None:
        plan, executor = self._agreement.plan, self._executor
        assert plan is not None

        def try_port(member: Member) -> None:
            if dialing.probe(member.address, _PROBE_SECONDS):
                self.post(Alarm(probe.epoch, Cause.LINK, [member.id]))

        hung_up = executor.links.hung_up_peers() if executor and executor.plan is plan else set()
        if dead := hung_up.intersection(probe.suspects):
            self._agreement.freeze(Cause.LINK, dead)
        for member in plan.members:
            if member.id in probe.suspects and member.id != self.id:
                threading.Thread(
                    target=try_port, args=[member], name="ringfold-probe", daemon=True
                ).start()

    # Attempts.

    def _attempt(self, call: Call, signature: bytes, status: int) -> None:
        agreement, executor = self._agreement, self._executor
        if executor is None or executor.plan is not agreement.plan:
            executor = self._follow_plan()
        if status != _native.NOT_STARTED:
            executor.take_over(call, status)
            return
        self._pump.begin(agreement.entered, signature)
        if signature is STALE_SIGNATURE:
            executor.run_without_data()
        else:
            executor.run(call, sync_needs_verdict=agreement.sync_needs_verdict)

    def _check_abort(self) -> None:
        if self._inbox or self._pump.interrupted:
            if self._pump.holds:
                self._agreement.hold()
            self._drain()
        if not self._agreement.is_running:
            raise AttemptAborted(Cause.NOTICE)

    def _freeze(self, abort: AttemptAborted) -> None:
        agreement = self._agreement
        if agreement.is_running:
            assert agreement.plan is not None
            if self._pump.holds:
                agreement.hold()
            members = agreement.plan.members
            agreement.freeze(abort.cause, [members[rank].id for rank in abort.suspects])

    def _follow_plan(self) -> Executor:
        plan, credentials = self._agreement.plan, self._credentials
        assert plan is not None and credentials is not None
        self._drop_links()
        rank, tuning = plan.ranks[self.id], tuning_for(plan)
        layout = Layout(rank, plan.ring_orders(topology_of(plan.topology).devices_per_task))
        links = LinkSet(self._pump, self._listener, credentials, plan, rank, tuning.segment_shape)
        self._executor = Executor(self._pump, plan, Site(layout, tuning), links, self._check_abort)
        self._publish()
        return self._executor

    def _drop_links(self) -> None:
        if self._executor is not None:
            self._executor.links.close()
        self._executor = None

    # Waiting.

    def _await_event(self) -> None:
        self._arrival.wait(_WAIT_SECONDS)
        self._drain()

    def _await_admission(self, sync: Call) -> None:
        agreement, timeout = self._agreement, self._settings.timeout
        deadline = time.monotonic() + timeout
        agreement.ask_to_join(sync)
        while agreement.plan is None and agreement.ending is None:
            if time.monotonic() >= deadline:
                message = f"the run reached no sync within {timeout:g} s. Raise the timeout"
                agreement.end(Failure(FailureKind.REFUSED, message))
            self._await_event()

    def _await_verdict(self) -> None:
        agreement, timeout = self._agreement, self._settings.timeout
        start, plan = time.monotonic(), agreement.plan
        while agreement.is_frozen and agreement.call is not None:
            if agreement.plan is not plan:
                start, plan = time.monotonic(), agreement.plan
            limit_seconds = timeout
            if self._session.is_connected:
                limit_seconds += timeout + _VERDICT_DEAD_AFTERS * self._dead_after
            if time.monotonic() - start >= limit_seconds:
                message = (
                    f"the call met a fault, and the coordinator at {self._settings.coordinator} "
                    f"did not settle it within {limit_seconds:g} s. Its outcome is unknown, and "
                    "the group is closed. Bring the coordinator back, and restart the job"
                )
                agreement.end(Failure(FailureKind.COORDINATOR_LOST, message))
            self._await_event()

    def _why_no_start(self) -> str:
        settings = self._settings
        if not self._session.has_connected and self._session.last_error:
            return (
                f"no coordinator answered at {settings.coordinator} within {settings.timeout:g} s "
                f"({self._session.last_error}). If it serves TLS, set RINGFOLD_TLS_CA"
            )
        return (
            f"only {self._welcome.present} of the {settings.shared.workers} workers of job "
            f"{settings.job!r} attached within {settings.timeout:g} s. Start the others with the "
            "same job name and coordinator, or raise the timeout"
        )


topology_of = functools.lru_cache(maxsize=4)(Topology.parse)
