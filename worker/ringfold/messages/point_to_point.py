"""`send` and `recv`. native/core/messenger.h moves and matches messages, and this watches them.

Any thread may send or receive, and the lock of the `MessageLinks` guards what they share. One
thread finishes the asynchronous calls.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ringfold import _native
from ringfold.agreement.membership import Outcome
from ringfold.calls.call import Call
from ringfold.calls.completion import Completion, wait_for_all
from ringfold.calls.engine import CLOSED
from ringfold.calls.queue import MOST_PENDING
from ringfold.calls.snapshot import Snapshot
from ringfold.calls.traces import Trace
from ringfold.messages.addressing import AnySource, Route
from ringfold.messages.any_source import AnySourceWatch
from ringfold.messages.links import STOP_SECONDS, MessageLinks
from ringfold.messages.watch import IN_FLIGHT_SECONDS, Evidence, Finding, MessageWatch
from ringfold.process.settings import Settings
from ringfold.transport import descriptors, health, stepping
from ringfold.transport.credentials import PortWatch
from ringfold.transport.listener import Listener
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.messages import Failure, FailureKind
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import printable

_TICK_SECONDS = 0.1
_INTERRUPTED = Failure(FailureKind.CLOSED, "an earlier message with this tag was interrupted")


@dataclass
class _Pending:
    """A message that is being waited for. Its call keeps alive the arrays of its transfer."""

    asked: Route | AnySource
    call: Call
    transfer: _native.Transfer
    start_ns: int
    completion: Completion | None = None
    watch: MessageWatch = field(default_factory=MessageWatch)
    port: PortWatch | None = None
    detector: health.CutDetector | None = None
    failure: Failure | None = None
    """Why a `recv` from any source was given up."""

    @property
    def route(self) -> Route | AnySource:
        """A `recv` from any source has a peer once a message has begun to arrive."""
        if isinstance(self.asked, Route):
            return self.asked
        return self.asked.routes.get(self.transfer.peer, self.asked)


class PointToPoint:
    """A group's messages. It costs nothing until the first is sent or received."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        settings: Settings,
        listener: Listener,
        trace: Trace | None,
    ) -> None:
        self.named_plan: Plan | None = None
        """The plan by which callers name ranks."""
        self.links = MessageLinks(snapshot, settings.spin_seconds, self._finish_unawaited)
        self._lock = self.links.lock
        self._snapshot = snapshot
        self._settings = settings
        self._listener = listener
        self._trace = trace
        self._awaited_at: dict[int, float] = {}
        self._word_due_at: dict[int, float] = {}
        self._unawaited: dict[_native.Transfer, _Pending] = {}
        self._failures: dict[Any, Failure] = {}
        """Why one stream of a channel was closed by this end. Native code enforces that."""
        self._ending: Failure | None = None
        self._any_sources = AnySourceWatch()
        self._count = 0

    def run(self, route: Route | AnySource, call: Call) -> Any:
        if isinstance(route, AnySource):
            return self._run_from_any(route, call)
        start_ns = time.time_ns() if self._trace else 0
        if failure := self._obstacle_to(route):
            route.deliver(self._outcome(route, call, failure, start_ns))
        messenger, transfer = self._transfer(route, call, is_awaited=True)
        try:
            messenger.post(transfer, _TICK_SECONDS)
        except BaseException:
            self._close_stream(route, _INTERRUPTED)
            raise
        return self.finish(route, call, transfer, start_ns)

    def finish(
        self, route: Route, call: Call, transfer: _native.Transfer, start_ns: int, end_ns: int = 0
    ) -> Any:
        """Sees a blocking message to its end, once this thread has posted it."""
        pending = _Pending(route, call, transfer, start_ns)
        try:
            while transfer.is_pending:
                self._watch(route, pending)
                if messenger := self.links.messenger:  # Stopping it has ended the transfer.
                    messenger.wait(transfer, _TICK_SECONDS)
        except BaseException:
            self._close_stream(route, _INTERRUPTED)
            raise
        if self._trace or not transfer.is_done:
            failure = self._failure_of(route, transfer)
            route.deliver(self._outcome(route, call, failure, start_ns, end_ns))
        return call.value()

    def start(self, route: Route | AnySource, call: Call) -> Completion:
        completion = Completion()
        if len(self._unawaited) >= MOST_PENDING:
            self._await_room()
        with self._lock:
            if failure := self._obstacle_to(route):
                completion.finish((None, self._outcome(route, call, failure, time.time_ns())))
                return completion
            messenger, transfer = self._transfer(route, call, is_awaited=False)
            self._unawaited[transfer] = _Pending(route, call, transfer, time.time_ns(), completion)
            messenger.post(transfer, 0)
        return completion

    def close_stream(self, route: Route | AnySource, cause: Exception) -> None:
        """After a send that could not be started. The next would otherwise arrive in its place."""
        message = f"an earlier message with this tag could not be sent: {cause}"
        assert isinstance(route, Route)
        self._close_stream(route, Failure(FailureKind.CLOSED, message), ends_pending=False)

    @property
    def is_idle(self) -> bool:
        return not self._unawaited

    def awaited_peers(self) -> tuple[int, ...]:
        recently = time.monotonic() - 3 * _TICK_SECONDS
        return tuple(peer for peer, at in self._awaited_at.copy().items() if at >= recently)

    def forget_departed_peers(self) -> None:
        """What a peer sent before it went can be received for as long as a caller can name it."""
        plans, now = (self.named_plan, self._snapshot().plan), time.monotonic()
        with self._lock:
            for peer, since in list(self.links.peers.items()):
                if any(plan is None or peer in plan.ranks for plan in plans):
                    self.links.peers[peer] = None
                elif since is None:
                    self.links.peers[peer] = now
                elif now - since >= 2 * IN_FLIGHT_SECONDS and self.links.messenger is not None:
                    self.links.forget(peer)
                    self._failures = {k: v for k, v in self._failures.items() if k[0] != peer}
                    self._awaited_at.pop(peer, None)
                    self._word_due_at.pop(peer, None)
                    self._any_sources.forget(peer)

    def drain(self, deadline: float) -> None:
        with self._lock:
            completions = [each.completion for each in self._unawaited.values() if each.completion]
        if threading.current_thread() not in self.links.threads:
            wait_for_all(completions, deadline)
        # Once a socket is closed, any answer from the receiver would discard what it still holds.
        while time.monotonic() < deadline and self.links.has_undelivered_bytes():
            time.sleep(stepping.POLL_SECONDS)

    def end(self, failure: Failure) -> None:
        """Fails every pending and later message. Healthy links would otherwise outlive the run."""
        if self._ending is None:
            with self._lock:
                self._ending = failure
            self.close()

    def close(self) -> None:
        self.links.close()

    # Transfers.

    def _obstacle_to(self, route: Route | AnySource) -> Failure | None:
        return self._ending or self._failures.get(route.stream)

    def _run_from_any(self, route: AnySource, call: Call) -> Any:
        completion = self.start(route, call)
        try:
            value, outcome = completion.result()
        except BaseException:
            with self._lock:
                for pending in self._unawaited.values():
                    if pending.completion is completion:
                        self._give_up(pending, _INTERRUPTED)
            completion.wait(time.monotonic() + STOP_SECONDS)
            raise
        route.deliver(outcome)
        return value

    def _await_room(self) -> None:
        deadline = time.monotonic() + self._timeout
        while len(self._unawaited) >= MOST_PENDING:
            if time.monotonic() >= deadline or threading.current_thread() in self.links.threads:
                raise RingfoldError(
                    f"the group is at its limit of {MOST_PENDING} pending messages. "
                    "Wait for some before starting more"
                )
            time.sleep(stepping.POLL_SECONDS)

    @property
    def _timeout(self) -> float:
        """A message's timeout evicts nobody, so a worker's own counts if it is the longer."""
        return max(self._settings.timeout, self._snapshot().timeout)

    def _transfer(
        self, route: Route | AnySource, call: Call, *, is_awaited: bool
    ) -> tuple[_native.Messenger, _native.Transfer]:
        messenger = self.links.messenger
        if isinstance(route, AnySource):
            messenger, peer, sends = self.links.started_messenger(), _native.ANY_SOURCE, False
        else:
            peer, sends = route.channel
            if messenger is None or peer not in (self.links.dialled if sends else self.links.peers):
                messenger = self.links.open(route)
        summary = call.prepared.collective.signature.summary(call.name)
        arrays = call.inputs if sends else call.outputs or []
        transfer = _native.Transfer(
            peer, sends, is_awaited, route.tag, call.signature, summary, arrays
        )
        if isinstance(route, AnySource):
            transfer.accept_from(list(self._open_routes(route)))
        return messenger, transfer

    def _open_routes(self, route: AnySource) -> dict[int, Route]:
        return {p: each for p, each in route.routes.items() if each.stream not in self._failures}

    def _failure_of(self, route: Route, transfer: _native.Transfer) -> Failure | None:
        if transfer.is_done:
            return None
        if transfer.is_mismatch:
            sent, expected = (
                printable(summary.decode(errors="replace"))
                for summary in (transfer.received, transfer.expected)
            )
            return Failure(
                FailureKind.MISMATCH,
                f"{printable(route.peer.name)} sent {sent}, but this worker expected {expected}. "
                "The message is dropped, and the next can be received",
            )
        failure = self._failures.get(route.stream) or self.links.failures.get(route.channel)
        if failure is None:
            how = "has died, left or been cut off"
            if self.links.messenger is not None and self.links.messenger.corrupt_frames:
                how += ", or its link broke when a frame arrived corrupt"
            self._await_word_of(route.peer.id)
            failure = CLOSED if self.links.is_closed else route.lost(how)
        self._close_stream(route, failure)
        return failure

    def _await_word_of(self, peer: int) -> None:
        """A peer's links can close before the coordinator's word of why reaches this worker."""
        deadline = self._word_due_at.setdefault(peer, time.monotonic() + IN_FLIGHT_SECONDS)
        while time.monotonic() < deadline and not self.links.is_closed:
            if (snapshot := self._snapshot()).ending or snapshot.has_parted_from(peer):
                return
            time.sleep(stepping.POLL_SECONDS)

    def _outcome(
        self,
        route: Route | AnySource,
        call: Call,
        failure: Failure | None,
        start_ns: int,
        end_ns: int = 0,
    ) -> Outcome:
        self._count += 1
        snapshot = self._snapshot()
        if failure is not None and failure.kind in (FailureKind.WORKER_LOST, FailureKind.CLOSED):
            if isinstance(route, Route) and route.peer.id in snapshot.lost and snapshot.why_lost:
                failure = replace(failure, message=f"{failure.message} ({snapshot.why_lost})")
            failure = snapshot.dismissal or failure  # Then its peers are not to blame.
        outcome = Outcome(self._count, snapshot.plan, failure)
        if self._trace is not None:
            self._trace.record(route.track, call, outcome, start_ns, end_ns)
        return outcome

    def _watch(self, route: Route, pending: _Pending) -> None:
        """Ends a transfer that cannot finish, or that has taken too long."""
        now, snapshot = time.monotonic(), self._snapshot()
        assert snapshot.plan is not None and snapshot.credentials is not None
        self.links.peers.setdefault(route.peer.id)
        self._awaited_at[route.peer.id] = now
        links, timing = self.links.sockets.get(route.channel, [])[-1:], snapshot.credentials.timing
        if links and (pending.detector is None or pending.detector.connection is not links[0]):
            pending.detector = health.CutDetector(links[0])
        # A message cannot run again as a collective does, so its link is given up much later.
        is_cut = bool(
            pending.detector and pending.detector.is_cut(timing.dead_after + timing.backoff)
        )
        evidence = Evidence(snapshot.has_parted_from(route.peer.id), bool(links), is_cut)

        match pending.watch.look(evidence, self._timeout, now):
            case Finding.PARTED:
                self.links.close_channel(
                    route, snapshot.ending or route.lost("is no longer a member")
                )
            case Finding.CUT:
                self._close_stream(route, route.lost("has been cut off"))
            case Finding.LATE:
                self._close_stream(route, route.late(self._timeout))
            case Finding.UNLINKED if route.sends:
                with contextlib.suppress(RingfoldError):  # Closing ends the transfer too.
                    self.links.open(route)
            case Finding.UNLINKED:
                self._watch_for_dialer(route, pending)

    def _watch_any_source(self, route: AnySource, pending: _Pending) -> None:
        now, routes = time.monotonic(), self._open_routes(route)
        for peer in routes:
            self.links.peers.setdefault(peer)
            self._awaited_at[peer] = now
        failure = self._any_sources.failure(routes, self._snapshot(), now - IN_FLIGHT_SECONDS, now)
        try:
            self._listener.check_descriptors()
        except descriptors.OutOfDescriptorsError as error:
            failure = Failure(FailureKind.CLOSED, str(error))
        if pending.watch.is_late(self._timeout, now) and failure is None:
            late = f"no message came within {self._timeout:g} s"
            failure = Failure(FailureKind.TIMEOUT, f"{late}. Check the senders' ranks and the tag")
        if failure is not None:
            self._give_up(pending, failure)

    def _give_up(self, pending: _Pending, failure: Failure) -> None:
        pending.failure = failure
        if messenger := self.links.messenger:
            messenger.cancel(pending.transfer, unless_matched=failure is not _INTERRUPTED)

    def _watch_for_dialer(self, route: Route, pending: _Pending) -> None:
        credentials = self._snapshot().credentials
        assert credentials is not None
        pending.port = pending.port or credentials.watch_port(route.peer)
        try:
            self._listener.check_descriptors()
        except descriptors.OutOfDescriptorsError as error:
            self._close_stream(route, Failure(FailureKind.CLOSED, str(error)))
        if pending.port.finds_peer_gone() and route.channel not in self.links.sockets:
            self.links.close_channel(route, route.lost("has died, left or been cut off"))

    def _close_stream(self, route: Route, failure: Failure, *, ends_pending: bool = True) -> None:
        """A later message with that tag would be paired with the wrong call, so none may follow."""
        with self._lock:
            self._failures.setdefault(route.stream, failure)
            if self.links.messenger is not None:
                self.links.messenger.close_stream(*route.stream, ends_pending)

    # The thread that finishes asynchronous calls.

    def _finish_unawaited(self, messenger: _native.Messenger) -> None:
        watch_at = 0.0
        while not self.links.is_closed or self._unawaited:
            transfers, closed_channels = messenger.collect(_TICK_SECONDS)
            with self._lock:
                finished = collections.deque(map(self._unawaited.pop, transfers))
                for channel in closed_channels:
                    if channel in self.links.sockets:
                        self.links.close_oldest_socket(channel)
            del transfers
            while finished:
                self._finish(finished.popleft())
            if time.monotonic() >= watch_at:
                self._watch_unawaited()
                watch_at = time.monotonic() + _TICK_SECONDS

    def _finish(self, pending: _Pending) -> None:
        route, call, completion = pending.route, pending.call, pending.completion
        assert completion is not None
        failure: Failure | None = pending.failure or CLOSED
        if isinstance(route, Route):
            if failure is _INTERRUPTED and not pending.transfer.is_done:
                self._close_stream(route, _INTERRUPTED)
            failure = self._failure_of(route, pending.transfer)
        outcome = self._outcome(route, call, failure, pending.start_ns)
        try:
            value = None if failure else call.value()
        except Exception as error:
            completion.finish(error)
        else:
            if route is not pending.asked and isinstance(route, Route):
                value = value, route.rank
            completion.finish((value, outcome))

    def _watch_unawaited(self) -> None:
        """A message's time runs only from when it is the first of its stream."""
        with self._lock:
            firsts = {each.route.stream: each for each in reversed(self._unawaited.values())}
        for pending in firsts.values():
            if isinstance(route := pending.route, Route):
                self._watch(route, pending)
            else:
                self._watch_any_source(route, pending)
