"""The caller's side of a group: it turns values into calls, and outcomes into results or errors.

Users' threads run this. What they were last told of the members is all the state that it keeps.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ringfold.agreement.engine import Abort, Engine
from ringfold.agreement.machine import Outcome
from ringfold.collectives.base import Call, Collective, OutOfDate, Refused, Seat
from ringfold.collectives.sync import State, Sync, SyncCall, TreeState
from ringfold.handles import Handle, Started
from ringfold.pairs import Message, Pairs
from ringfold.queueing import CallQueue
from ringfold.timeline import Timeline
from ringfold.values.out import Out
from ringfold.values.tree import Tree, cache_key, flatten
from ringfold_protos.errors import RingfoldError
from ringfold_protos.messages import FailureKind
from ringfold_protos.plan import Plan

C = TypeVar("C", bound=Collective)

Request = tuple[Any, ...]
"""A kind of `Collective`, then the name and the options that it is built from."""

NOTHING = object()
"""The value of a call that takes none."""

_MOST_CACHED = 512
# How long an asynchronous call waits for the queue's thread to get going on it.
_HANDOVER_SECONDS = 0.02


class Caller:
    def __init__(self, engine: Engine, timeout: float, timeline: Timeline | None) -> None:
        self.engine = engine
        self.queue = CallQueue(timeline.recording(engine, "collectives") if timeline else engine)
        self.fence: Callable[[], None] | None = None
        """Waits for the calls that this thread has made through a framework's own queue."""
        self._pairs = Pairs(engine, timeout, timeline)
        self._seen: Plan | None = None
        """The plan of the last call that a caller saw finish."""
        self._told: Plan | None = None
        """The plan that calls by rank are made for."""
        self.has_state = False
        self._collectives: dict[Hashable, Any] = {}
        engine.on_post = self.queue.wake

    @property
    def plan(self) -> Plan:
        if self._seen is None:
            self.queue.check_open()
            raise RingfoldError("this worker is joining a running job: its first call must be sync")
        return self._seen

    @property
    def told(self) -> Plan:
        return self._told or self.plan

    @property
    def seat(self) -> Seat:
        return self.seat_in(self.plan)

    def seat_in(self, plan: Plan) -> Seat:
        return Seat(plan.ranks[self.engine.id], len(plan.members))

    # Collectives.

    def prepare(self, request: Request, x: Any, out: Any) -> Call:
        """Raises at once if the call cannot be made. It then still takes its number."""
        if self.fence is not None:
            self.fence()
        told, kind = self._told or self.plan, request[0]
        if told is not self._seen and kind.by_rank and told.membership != self.plan.membership:
            return Call(OutOfDate(kind.word), [], None, told.membership)
        try:
            # A root comes last, and one of 1.0 or True would be equal to the valid 1.
            if type(x) is np.ndarray:
                leaves, structure = [x], None
                key: Any = request, type(request[-1]), x.shape, x.dtype
            else:
                leaves, structure = ([], None) if x is NOTHING else flatten(x)
                key = request, type(request[-1]), cache_key(leaves, structure)
            if (collective := self._recall(key)) is None:
                tree = Tree(leaves, structure) if x is not NOTHING else None
                collective = self._remember(key, kind(tree, self.seat, *request[1:]))
            return Call(collective, leaves, out, told.membership)
        except Exception as error:
            self._refuse(kind.word, error)
            raise

    def prepare_devices(self, xs: Sequence[Any], op: Any, name: str | None, out: Any) -> Call:
        from ringfold.collectives.devices import DevicesCall

        with self.refusing("all_reduce_devices"):
            return DevicesCall(xs, op, name, out, self.told.membership)

    @contextlib.contextmanager
    def refusing(self, word: str) -> Iterator[None]:
        """For preparing a call as `prepare` does, which spells it out to save a microsecond."""
        if self.fence is not None:
            self.fence()
        try:
            yield
        except Exception as error:
            self._refuse(word, error)
            raise

    def run_jitted(self, call: Call) -> Outcome:
        """On XLA's thread, at a time that the user cannot know, so the group is told nothing."""
        return self.queue.run(call)[1]

    def _refuse(self, word: str, error: Exception) -> None:
        if self._told is not None:
            self.queue.submit(Call(Refused(word, error), [], None, self._told.membership))

    def run(self, call: Call) -> Any:
        try:
            value, outcome = self.queue.run(call)
        except (KeyboardInterrupt, SystemExit) as interruption:
            # The queue's thread may have the call, and a worker that is interrupted in one leaves.
            self.engine.post(Abort(f"{type(interruption).__name__} in {call.collective.label}"))
            raise
        if outcome.plan is not self._seen or outcome.failure is not None:
            self.deliver(call.collective.label, outcome)
        return value

    def start(self, call: Call) -> Handle:
        was_idle, number = self.queue.is_idle, self.engine.agreement.entered + 1
        future = self.queue.submit(call)
        if was_idle:
            # From here on the call needs no GIL, whatever the caller does with it.
            self.engine.pump.wait_until_detached(number, _HANDOVER_SECONDS)
        return Handle(Started(future, functools.partial(self.deliver, call.collective.label)))

    def tell(self, plan: Plan) -> None:
        """From now on, calls by rank are made for the members of `plan`."""
        if self._told is None or plan.membership > self._told.membership:
            self._told, self._collectives = plan, {}

    # Sync.

    def sync_tree(self, value: Any, name: str | None, out: Any) -> Any:
        with self.refusing("sync"):
            leaves, structure = flatten(value)
            key = Sync, name, cache_key(leaves, structure)
            if (sync := self._recall(key)) is None:
                tree = Tree(leaves, structure, root="state")
                sync = self._remember(key, Sync(name, tree.describe()))
                sync.tree = tree
            if not self.has_state and self._told is not None:
                sync.tree.to_host(leaves)  # Refuses now what could not be sent later.
            target = None if out is None else Out(out, sync.tree, [None] * len(leaves))
            if target is not None:
                target.check(sync.tree.specs)
        value = self.sync(sync, TreeState(value, leaves, sync.tree))
        if target is None:
            return value
        arrays = zip(sync.tree.to_host(flatten(value)[0]), sync.tree.specs, strict=True)
        return target.fill([array.reshape(spec.shape) for array, spec in arrays])

    def sync(self, sync: Sync, state: State) -> Any:
        needs_verdict = self.engine.agreement.sync_needs_verdict
        value = self.run(
            SyncCall(sync, state, has_state=self.has_state, needs_verdict=needs_verdict)
        )
        self.has_state = True
        self.tell(self.plan)
        return value

    # Messages.

    def run_message(self, *arguments: Any, sends: bool) -> Any:
        queue, call, deliver = self._prepare_message(*arguments, sends=sends)
        value, outcome = queue.run(call)
        deliver(outcome)
        return value

    def start_message(self, *arguments: Any, sends: bool) -> Handle:
        queue, call, deliver = self._prepare_message(*arguments, sends=sends)
        return Handle(Started(queue.submit(call), deliver))

    def _prepare_message(
        self, x: Any, rank: Any, tag: Any, name: str | None, out: Any, *, sends: bool
    ) -> tuple[CallQueue[Call], Call, Callable[[Outcome], None]]:
        self.queue.check_open()
        seat, members = self.seat, self.plan.members
        peer = members[seat.checked_rank("to" if sends else "source", rank)]
        leaves, structure = flatten(x)
        key = Message, name, sends, cache_key(leaves, structure)
        if (message := self._recall(key)) is None:
            message = self._remember(key, Message(Tree(leaves, structure), name, sends))
        call = Call(message, leaves, out, told=0)

        def deliver(outcome: Outcome) -> None:
            if outcome.failure is not None:
                what = "send to" if sends else "recv from"
                raise outcome.failure.error(f"{what} rank {rank} (tag {tag})")

        return self._pairs.queue(members[seat.rank], peer, tag, sends=sends), call, deliver

    def close(self, reason: str, drain_seconds: float) -> None:
        if self.fence is not None and not reason:
            with contextlib.suppress(RuntimeError):  # A failed program must not keep it open.
                self.fence()
        deadline = time.monotonic() + drain_seconds
        self.queue.drain(drain_seconds)
        self._pairs.close(deadline)
        self.engine.post(Abort(reason))
        self.queue.stop()

    def deliver(self, label: str, outcome: Outcome) -> None:
        """Lets the user see what a call's outcome says of the members, and raises its failure."""
        plan, failure = outcome.plan, outcome.failure
        is_current = plan is not None and (self._seen is None or plan.epoch >= self._seen.epoch)
        if is_current and (self._seen is not None or failure is None):
            self._seen = plan
        if failure is None:
            return
        if failure.kind is FailureKind.MEMBERSHIP and plan is not None:
            self.tell(plan)
        raise outcome.error(label)

    def _recall(self, key: Hashable) -> Any:
        try:
            return self._collectives.get(key)
        except TypeError:
            return None

    def _remember(self, key: Hashable, collective: C) -> C:
        if len(self._collectives) >= _MOST_CACHED:
            self._collectives = {}
        with contextlib.suppress(TypeError):  # What is unhashable is described afresh each time.
            self._collectives[key] = collective
        return collective
