"""Takes each call that native code cannot finish to its agreed outcome.

This is the shell round the state machine. The thread that has the turn in the group's queue owns
everything here. Other threads only read `snapshot` and `post` events, which stop the pump at once
and are handled by that owner.
"""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ringfold import _native
from ringfold.agreement.machine import Agreement, Input
from ringfold.agreement.membership import Outcome
from ringfold.agreement.states import State
from ringfold.agreement.watch import Alarm, Waits
from ringfold.calls.call import Call
from ringfold.calls.executor import Executor
from ringfold.calls.largest_reduction import LargestReduction
from ringfold.calls.snapshot import Snapshot
from ringfold.collectives.requests import AttemptAborted
from ringfold.control.session import Session
from ringfold.lowering.transfers import Wiring
from ringfold.lowering.tuning import tuning_for
from ringfold.process import supervision
from ringfold.process.settings import Settings
from ringfold.transport.connector import Connector
from ringfold.transport.credentials import Credentials
from ringfold.transport.handshake import MESSAGE_EPOCH
from ringfold.transport.linkset import LinkSet
from ringfold.transport.listener import Listener
from ringfold.transport.meter import Meter
from ringfold.transport.probes import Prober
from ringfold_protos.protocol.messages import (
    STALE_SIGNATURE,
    Answer,
    Cause,
    CoordinatorMessage,
    Dismissal,
    Drain,
    Failure,
    FailureKind,
    Hello,
    Kept,
    Measure,
    Probe,
    Probed,
    Relayed,
    Stall,
    Verdict,
)
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.timing import RunningClock
from ringfold_protos.text import printable
from ringfold_protos.topology import Topology

logger = logging.getLogger("ringfold")

_WAIT_SECONDS = 0.1
# Without a closing barrier, a leaver's last frames may still be in its sockets.
_DELIVERY_SECONDS = 1.0
_LONGEST_REASON = 300

CLOSED = Failure(FailureKind.CLOSED, "the group is closed")
WAITS = Waits(time.monotonic)


@dataclass(frozen=True)
class Abort:
    """The group is being closed. `reason` is for the other workers."""

    reason: str


class Engine:
    """One worker's part in one run: its state machine, its session and its links."""

    def __init__(
        self,
        settings: Settings,
        hello: Hello,
        listener: Listener,
        attach_seconds: float,
        on_drain: Callable[[], None],
    ) -> None:
        self.id = hello.id
        self.queue = _native.CallQueue(settings.spin_seconds, threading.main_thread().ident or 0)
        self.snapshot = Snapshot(settings.timeout)
        self.on_post: Callable[[], None] | None = None
        self.largest_reduction = LargestReduction(self.queue)
        self._on_drain = on_drain
        self._is_drained = False
        self._settings = settings
        self._listener = listener
        self._pump = self.queue.pump
        self._inbox: dict[Input | Abort, None] = {}
        """In order of arrival. An event that is already here is not added, which bounds it."""
        self._arrival = threading.Lock()
        """Each post releases it. Setting an `Event` from a signal's handler could deadlock."""
        self._clock = RunningClock()
        self._prober = Prober(self._report_probe)
        self._credentials: Credentials | None = None
        self._executor: Executor | None = None
        self._lost: tuple[int, ...] = ()
        self._why_lost = ""
        self._leave_reason = ""
        self._has_left = False
        self.session = Session(settings.coordinator, settings.network, hello, self.post)
        self._connector = Connector(self.id, listener, self.session)
        self._meter = Meter(self.id, listener, self._connector, self.session)
        self._agreement = Agreement(settings, self.session, WAITS, attach_seconds, self._kept)
        self.session.start()

    def post(self, event: CoordinatorMessage | Alarm | Abort) -> None:
        if isinstance(event, Stall):
            logger.warning("job %s: %s", printable(self._settings.job), event.message)
        elif isinstance(event, Probe):
            self._prober.start(event)
        elif isinstance(event, Measure):
            self._meter.start(event)
        elif isinstance(event, Relayed):
            self._connector.receive(event)
        elif isinstance(event, Drain):
            self._take_notice()
        else:
            failure = event.failure if isinstance(event, Verdict | Dismissal) else None
            if failure and failure.kind is FailureKind.STOPPED:
                supervision.tell_launcher(was_stopped=True)
                supervision.end_in_one_line(failure.message)
            self._inbox[event] = None
            self._pump.interrupt()
            with contextlib.suppress(RuntimeError):
                self._arrival.release()
            if on_post := self.on_post:
                on_post()

    def _take_notice(self) -> None:
        """The coordinator repeats a notice on each new stream."""
        if not self._is_drained:
            self._is_drained = True
            logger.warning(
                "job %s: an operator has drained this worker", printable(self._settings.job)
            )
            supervision.tell_launcher(was_drained=True)
            self._on_drain()

    def _report_probe(self, probed: Probed) -> None:
        links = self.snapshot.links
        if probed.answer is Answer.REFUSED and links and links.has_intact_link(probed.target):
            # A firewall refuses too, but a death also closes the links.
            probed = replace(probed, answer=Answer.NONE)
        self.session.send(probed)

    # The owner's side.

    def await_enrolment(self) -> None:
        """Waits for a place in a lobby, and raises if it is refused."""
        agreement = self._agreement
        while agreement.state is State.ATTACHING and not agreement.is_enrolled:
            self._await_event()
        if agreement.ending is not None:
            raise agreement.ending.error("attach")

    def await_start(self) -> bool:
        """Returns True for a late joiner, and else once there is a first plan or a refusal."""
        self._await_while(State.ATTACHING)
        return self._agreement.state is State.JOINING

    def perform(self, call: Call, status: int) -> Outcome:
        """`status` is how native code's own attempt at the call stopped."""
        agreement = self._agreement
        try:
            agreement.catch_up(self.queue.finished)
            if agreement.state is State.JOINING:
                agreement.apply(call)
                self._await_while(State.APPLYING)
            agreement.enter(call)
            self.queue.set_label(call.label)
            self.queue.set_counters(agreement.entered, agreement.finished)
            while agreement.call is not None:
                if agreement.state is State.READY:
                    try:
                        self._attempt(call, agreement.begin(), status)
                        return agreement.complete()
                    except AttemptAborted as abort:
                        assert self._executor is not None
                        self._executor.note_stopped(call)
                        self._freeze(abort)
                status = _native.NOT_STARTED
                self._await_while(State.AWAITING_VERDICT)
            outcome = agreement.take_outcome()
            if outcome.handed_on is not None:
                assert self._executor is not None
                self._executor.finish_from(call, outcome.handed_on)
            self.poll()
            return outcome
        except BaseException as error:
            # The others would otherwise wait for the rest of this call.
            self.leave(reason_for(error, f" in call {agreement.entered} ({call.label})"))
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
            # In this order, peers hear why a link closed before they see it close.
            self.session.close(goodbye := self._agreement.goodbye(reason))
            if goodbye.kept is not None and self._executor is not None:
                self._executor.links.await_delivery(_DELIVERY_SECONDS)
            self._prober.close()
            self._connector.close()
            self._meter.close()
            self._drop_links()

    def _publish(self) -> None:
        """Tells native code which calls it may run alone, and other threads where things stand."""
        agreement, executor = self._agreement, self._executor
        plan = agreement.plan
        self.queue.set_gate(plan.epoch if plan else 0, agreement.last_unwatched_call)
        self.queue.set_counters(agreement.entered, agreement.finished)
        links = executor.links if executor else None
        self.snapshot = Snapshot(
            agreement.timeout,
            plan,
            agreement.ending,
            self._credentials,
            links,
            self._lost,
            self._why_lost,
            agreement.joiner_waits,
        )

    # Events.

    def _drain(self) -> None:
        self._pump.clear_interrupt()
        for event in list(self._inbox):
            del self._inbox[event]
            self._handle(event)
        self._publish()

    def _handle(self, event: Input | Abort) -> None:
        agreement = self._agreement
        if isinstance(event, Abort):
            self._leave_reason = event.reason
            agreement.end(CLOSED)
            return
        earlier = agreement.plan
        agreement.receive(event)
        if isinstance(event, Verdict):
            self._lost, self._why_lost = event.lost, event.reason
            if agreement.plan is not None and agreement.plan is not earlier:
                self._enter_epoch(event, agreement.plan)

    def _enter_epoch(self, verdict: Verdict, plan: Plan) -> None:
        self.largest_reduction.enter_epoch(plan)
        self._credentials = Credentials(
            plan.run_id,
            verdict.secret,
            self._agreement.timing,
            self._settings.shared.encryption,
            self._connector,
        )
        self._listener.admit(plan.run_id, self.id, verdict.secret)
        self._listener.discard(
            lambda name: name.acceptor == self.id and MESSAGE_EPOCH < name.epoch < plan.epoch
        )
        if verdict.reason:
            job, size = printable(plan.job), len(plan.members)
            logger.warning(
                "job %s: epoch %d has %d workers: %s", job, plan.epoch, size, verdict.reason
            )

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

    def _kept(self, call: int) -> Kept | None:
        executor = self._executor
        return executor.kept(call) if executor and executor.plan is self._agreement.plan else None

    def _check_abort(self) -> None:
        if self._inbox or self._pump.interrupted:
            if self._pump.holds:
                self._agreement.hold()
            self._drain()
        if not self._agreement.is_attempting:
            raise AttemptAborted(Cause.NOTICE)

    def _freeze(self, abort: AttemptAborted) -> None:
        agreement = self._agreement
        if agreement.is_attempting:
            assert agreement.plan is not None
            if self._pump.holds:
                agreement.hold()
            members = agreement.plan.members
            suspects = [members[rank].id for rank in abort.suspects]
            agreement.freeze(abort.cause, suspects, abort.problem)

    def _follow_plan(self) -> Executor:
        plan, credentials = self._agreement.plan, self._credentials
        assert plan is not None and credentials is not None
        self._drop_links()
        rank, tuning = plan.ranks[self.id], tuning_for(plan, credentials.encryption)
        rings = plan.ring_orders(topology_of(plan.topology).devices_per_task)
        wiring = Wiring.of(plan, rank, rings, tuning)
        links = LinkSet(self._pump, self._listener, credentials, plan, rank, tuning.segment_shape)
        self._executor = Executor(self._pump, plan, wiring, links, self._check_abort)
        self._publish()
        return self._executor

    def _drop_links(self) -> None:
        if self._executor is not None:
            is_leaving = (
                self._agreement.ending is CLOSED and self._executor.plan is self._agreement.plan
            )
            self._executor.links.close(resets=not is_leaving)
        self._executor = None

    # Waiting.

    def _await_while(self, state: State) -> None:
        while self._agreement.state is state:
            self._await_event()

    def _await_event(self) -> None:
        if not self._inbox:
            self._arrival.acquire(timeout=_WAIT_SECONDS)
        WAITS.note()
        self._drain()
        self._agreement.tick(self._clock.now())


def reason_for(error: BaseException, where: str = "") -> str:
    """What the other workers are told of the error that made this one leave."""
    reason = f"{type(error).__name__}{where}: {error}".removesuffix(": ")
    return reason[:_LONGEST_REASON].encode(errors="backslashreplace").decode()


topology_of = functools.lru_cache(maxsize=4)(Topology.parse)
