"""Takes each call to its agreed outcome: the shell round the state machine.

The thread that has the turn in the group's queue owns everything here. Other threads only
`post` events, which stop the pump at once and are handled by that owner.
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
from ringfold.agreement.monitor import Alarm, Monitor
from ringfold.agreement.session import Session
from ringfold.collectives.base import Call
from ringfold.execution.executor import Executor, Halt
from ringfold.execution.lowering import Site
from ringfold.execution.tuning import SPIN_SECONDS, tuning_for
from ringfold.links import dialing
from ringfold.links.handshake import PAIR_EPOCH
from ringfold.links.linkset import Credentials, LinkSet
from ringfold.links.listener import Listener
from ringfold.schedules.steps import Layout
from ringfold.settings import Settings
from ringfold_protos.messages import (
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
from ringfold_protos.plan import Member, Plan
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
    def __init__(self, settings: Settings, hello: Hello, listener: Listener, coordinator_ip: str):
        self.id = hello.id
        self.pump = _native.Pump(SPIN_SECONDS)
        self.credentials: Credentials | None = None
        self.on_post: Callable[[], None] = lambda: None
        self._settings = settings
        self._listener = listener
        self._inbox: collections.deque[Event] = collections.deque()
        self._arrival = threading.Event()
        self._welcome = Welcome()
        self._dead_after = 0.0
        self._executor: Executor | None = None
        self._executor_plan: Plan | None = None
        self._leave_reason = ""
        self._has_left = False
        self._session = Session(
            settings.coordinator, coordinator_ip, settings.network, hello, self.post
        )
        self.agreement = Agreement(settings.shared, self._session.send)
        self._monitor = Monitor(
            self.agreement,
            self.pump,
            settings.timeout,
            cut_peers=self._cut_peers,
            post=self.post,
            send=self._session.send,
        )
        self._session.start()
        self._monitor.start()

    def post(self, event: Event) -> None:
        if isinstance(event, Stall):
            logger.warning("job %s: %s", printable(self._settings.job), event.message)
            return
        self._inbox.append(event)
        self.pump.interrupt()
        self._arrival.set()
        self.on_post()

    # The owner's side.

    def await_start(self, deadline: float) -> None:
        """Waits for the first plan, or to be told that this worker is a late joiner."""
        while not (self.agreement.plan or self.agreement.ending or self._welcome.joins_run):
            if time.monotonic() >= deadline:
                self.agreement.end(Failure(FailureKind.REFUSED, self._why_no_start()))
            self._await_event()

    def perform(self, call: Call) -> Outcome:
        agreement = self.agreement
        try:
            if agreement.plan is None:
                self._await_admission(call)
            agreement.enter(call.collective, call.told)
            while True:
                if (signature := agreement.begin()) is not None:
                    executor = self._executor
                    if executor is None or self._executor_plan is not agreement.plan:
                        executor = self._follow_plan()
                    try:
                        executor.begin(agreement.entered, signature)
                        if signature is STALE_SIGNATURE:
                            executor.close_call()
                        else:
                            call.collective.run(call, executor)
                        return agreement.complete()
                    except Halt as halt:
                        self._halt(halt)
                self._await_verdict()
                if outcome := agreement.take_outcome():
                    self.attend()
                    return outcome
        except BaseException as error:
            # The others would otherwise wait for the rest of this call.
            self.leave(f"{type(error).__name__} in call {agreement.entered} ({agreement.label})")
            raise

    def attend(self) -> bool:
        """Between calls: handles what was posted, and lets go of links that are out of date."""
        self._drain()
        if self.agreement.ending is not None:
            self.leave(self._leave_reason)
        elif self._executor_plan is not self.agreement.plan:
            self._drop_links()
        return self._has_left

    def leave(self, reason: str) -> None:
        self.agreement.end(CLOSED)
        if not self._has_left:
            self._has_left = True
            self._monitor.stop()
            # In this order, peers hear why a link closed before they see it close.
            self._session.close(Leave(self.agreement.finished, reason))
            self._drop_links()

    # Events.

    def _drain(self) -> None:
        self.pump.clear_interrupt()
        self._arrival.clear()
        while self._inbox:
            self._handle(self._inbox.popleft())

    def _handle(self, event: Event) -> None:
        agreement = self.agreement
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
        self.credentials = Credentials(
            self._listener, plan.run_id, verdict.secret, self._dead_after / 2
        )
        self._listener.admit(plan.run_id, self.id, verdict.secret)
        self._listener.discard(
            lambda n: n.acceptor == self.id and PAIR_EPOCH < n.epoch < plan.epoch
        )
        if verdict.reason:
            job, size = printable(plan.job), len(plan.members)
            logger.warning(
                "job %s: epoch %d has %d workers: %s", job, plan.epoch, size, verdict.reason
            )

    def _probe(self, probe: Probe) -> None:
        plan = self.agreement.plan
        assert plan is not None

        def knock(member: Member) -> None:
            if dialing.knock(member.address, _PROBE_SECONDS):
                self.post(Alarm(probe.epoch, Cause.LINK, [member.id]))

        hung_up = self._executor.links.hung_up_peers() if self._executor else set()
        if self._executor_plan is plan and (dead := hung_up.intersection(probe.suspects)):
            self.agreement.freeze(Cause.LINK, dead)
        for member in plan.members:
            if member.id in probe.suspects and member.id != self.id:
                threading.Thread(
                    target=knock, args=[member], name="ringfold-probe", daemon=True
                ).start()

    # Attempts.

    def _attend_in_call(self) -> None:
        if self._inbox or self.pump.interrupted:
            if self.pump.holds:
                self.agreement.hold()
            self._drain()
        if not self.agreement.is_running:
            raise Halt(Cause.NOTICE)

    def _halt(self, halt: Halt) -> None:
        if self.agreement.is_running:
            if self.pump.holds:
                self.agreement.hold()
            self.agreement.freeze(halt.cause, halt.unreachable)

    def _follow_plan(self) -> Executor:
        plan, credentials = self.agreement.plan, self.credentials
        assert plan is not None and credentials is not None
        self._drop_links()
        rank, tuning = plan.ranks[self.id], tuning_for(plan)
        layout = Layout(rank, plan.ring_orders(topology_of(plan.topology).devices_per_task))
        links = LinkSet(
            self.pump,
            credentials,
            plan.members,
            rank,
            epoch=plan.epoch,
            segment_shape=tuning.segment_shape,
        )
        self._executor = Executor(self.pump, links, Site(layout, tuning), self._attend_in_call)
        self._executor_plan = plan
        return self._executor

    def _drop_links(self) -> None:
        if self._executor is not None:
            self._executor.links.close()
        self._executor = self._executor_plan = None

    def _cut_peers(self) -> set[int]:
        executor = self._executor
        return executor.links.cut_peers() if executor else set()

    # Waiting.

    def _await_event(self) -> None:
        self._arrival.wait(_WAIT_SECONDS)
        self._drain()

    def _await_admission(self, sync: Call) -> None:
        agreement, timeout = self.agreement, self._settings.timeout
        deadline = time.monotonic() + timeout
        agreement.ask_to_join(sync.collective)
        while agreement.plan is None and agreement.ending is None:
            if time.monotonic() >= deadline:
                message = f"the run reached no sync within {timeout:g} s. Raise the timeout"
                agreement.end(Failure(FailureKind.REFUSED, message))
            self._await_event()

    def _await_verdict(self) -> None:
        agreement, timeout = self.agreement, self._settings.timeout
        start, plan = time.monotonic(), agreement.plan
        while agreement.is_frozen and agreement.call is not None:
            if agreement.plan is not plan:
                start, plan = time.monotonic(), agreement.plan
            patience = timeout
            if self._session.is_connected:
                patience += timeout + _VERDICT_DEAD_AFTERS * self._dead_after
            if time.monotonic() - start >= patience:
                message = (
                    f"the call met a fault, and the coordinator at {self._settings.coordinator} "
                    f"did not settle it within {patience:g} s. Its outcome is unknown, and the "
                    "group is closed. Bring the coordinator back, and restart the job"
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
