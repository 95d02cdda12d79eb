"""The caller's side of a group: it turns values into calls, and outcomes into results or errors.

Users' threads run this. Its only state is the cache, and what they know of the members.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy import ndarray

from ringfold import _native
from ringfold.agreement.membership import ANY_MEMBERSHIP, KnownMembers, Outcome, renumbered_failure
from ringfold.calls.call import (
    Call,
    RefusedCall,
    Rounds,
    RoundsCall,
    SyncCall,
    out_of_date_call,
    without_data,
)
from ringfold.calls.completion import Completion, Finished
from ringfold.calls.prepared import MOST_CACHED, PreparedCall
from ringfold.calls.queue import CallQueue
from ringfold.collectives.reductions import AllReduce, AllReduceDevices
from ringfold.collectives.requests import Attach, Message, RankAndSize, Request, SplitVote
from ringfold.collectives.sync import State, Sync, SyncedTree
from ringfold.member.tenancy import Tenancy
from ringfold.messages.addressing import AnySource, Route, checked_route
from ringfold.messages.deferred_sends import DeferredSends
from ringfold.messages.point_to_point import PointToPoint
from ringfold.values.dtypes import Array, Spec
from ringfold.values.leaves import lone_kind
from ringfold.values.out import Out
from ringfold.values.tree import Structure, Tree, cache_key, flatten
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.plan import Plan

RequestFields = tuple[Any, ...]
"""A subclass of `Request`, and then its fields. The request is built only on a cache miss."""

Deliver = Callable[[Outcome], None]
"""Shows the user what an outcome says of the members, and raises its failure."""

NO_VALUE = object()
"""The value of a call that takes none."""


class Dispatcher(_native.Dispatcher):
    """The one interface through which `Group` and the front ends make calls.

    `run(fields, x, out, name)` makes a blocking call, and `run_message` a blocking `send` or
    `recv`. Both are native: see python/dispatcher.cc. `fence`, once a front end has set it, waits
    for the calls that this thread has made through that framework's own queue. Given a deadline,
    it gives up then and raises nothing.
    """

    def __init__(
        self,
        queue: CallQueue,
        own_id: int,
        messages: PointToPoint,
        deferred_sends: DeferredSends,
        tenancy: Tenancy,
    ) -> None:
        super().__init__(
            queue.native,
            _native.CallCache(MOST_CACHED),
            NO_VALUE,
            (Message, True),
            (Message, False),
            deferred_sends.lines,
        )
        self.queue = queue
        self.has_state = False
        """Whether a `sync` has returned."""
        self.id = own_id
        self.tenancy = tenancy
        self._messages = messages
        self._deferred_sends = deferred_sends
        self._members = KnownMembers()
        """Native code knows the epoch that was last seen as `_seen_epoch`."""
        self._routed: Plan | None = None
        """The plan by which native code starts messages."""

    @property
    def is_member(self) -> bool:
        """False for a late joiner, until its first `sync`."""
        return self._members.seen is not None

    @property
    def plan(self) -> Plan:
        if (plan := self._members.seen) is None:
            self.queue.check_open()
            raise RingfoldError("this worker is joining a running job: its first call must be sync")
        return plan

    @property
    def acknowledged_plan(self) -> Plan:
        return self._members.acknowledged or self.plan

    @property
    def place(self) -> RankAndSize:
        return self.place_in(self.plan)

    def place_in(self, plan: Plan) -> RankAndSize:
        return RankAndSize(plan.rank_and_index(self.id)[0], plan.size)

    def membership_for(self, kind: type[Request]) -> int:
        """The one that such a call carries. Raises on a joiner that has yet to `sync`."""
        acknowledged = self.acknowledged_plan.membership
        outlasts_losses = self.tenancy.minds_min_workers and not kind.by_rank
        return ANY_MEMBERSHIP if kind.takes_any_members or outlasts_losses else acknowledged

    def rehearses(self, request: Request) -> bool:
        """Whether a compiled program's call returns its input, as in a group of one."""
        return not self.is_member and self.tenancy.is_held and isinstance(request, AllReduce)

    # Collectives.

    def _convert_and_run(self, fields: RequestFields, x: Any, out: Any, name: str | None) -> Any:
        """`run`, for anything but a plain array. A lone value in host memory runs as one."""
        kind = lone_kind(x) if out is None else None
        if kind is None or (view := kind.host_view(x)) is None:
            return self._prepare_and_run(fields, x, out, name)
        result = self.run(fields, view, None, name)
        return None if result is None else kind.from_host(result, x)

    def _prepare_and_run(self, fields: RequestFields, x: Any, out: Any, name: str | None) -> Any:
        """`run`, for every call that native code does not look up itself."""
        return self.run_call(self.prepare(fields, x, out, name))[0]

    def _take_over(
        self, prepared: PreparedCall, status: int, x: Any, result: Array | None, name: str | None
    ) -> Any:
        """The rest of `run`, for a call that has stopped early or has run under a new plan."""
        membership, leaves = (
            self.membership_for(type(prepared.request)),
            [] if x is NO_VALUE else [x],
        )
        outputs = None if result is None else [result]
        return self.run_call(Call(prepared, membership, leaves, None, name, outputs), status)[0]

    def prepare(
        self, fields: RequestFields, x: Any, out: Any, name: str | None, *, may_defer: bool = False
    ) -> Call:
        """Raises at once if the call cannot be made. It then still takes its number."""
        # This spells out `refusing`, since a context manager would add a microsecond to each call.
        if self.fence is not None:
            self.fence()
        kind, membership = fields[0], self.membership_for(fields[0])
        if kind.by_rank and membership != self.plan.membership:
            return out_of_date_call(membership, kind.word)
        try:
            leaves, structure = (
                ([], None) if x is NO_VALUE else flatten(x, copies_values=kind.copies_values)
            )
            prepared = self._prepared(fields, leaves, structure)
            return Call(
                prepared, membership, leaves, out, name, may_defer=may_defer, structure=structure
            )
        except Exception as error:
            self._refuse(kind.word, error)
            raise

    def prepare_devices(
        self, xs: Sequence[Any], op: Any, out: Any, name: str | None, *, may_defer: bool = False
    ) -> Call:
        from ringfold.calls.devices import DevicesCall, on_devices  # It imports JAX.

        with self.refusing(AllReduceDevices.word):
            membership = self.membership_for(AllReduceDevices)
            structure, by_device = on_devices(xs)
            prepared = self._prepared((AllReduceDevices, op, len(xs)), by_device[0], structure)
            call = DevicesCall(prepared, membership, by_device, out, name, may_defer=may_defer)
            call.structure = structure
            return call

    def prepare_rounds(self, fields: RequestFields, name: str, rounds: Rounds) -> Call:
        """For a call whose size depends on the members. It runs among whoever is left."""
        if self.fence is not None:
            self.fence()
        return RoundsCall(self._prepared(fields, [], None), name, rounds)

    def prepare_traced(
        self, request: Request, specs: list[Spec], structure: Structure, place: RankAndSize
    ) -> PreparedCall:
        """For a call in a compiled program, which stays prepared for `place` for good."""
        fields, shapes = (request, place), (structure, *map(str, specs))
        prepared: PreparedCall | None = self._cache.find(fields, shapes)
        if prepared is None:
            prepared = PreparedCall.compile(request, Tree(specs, structure), place)
            self._cache.add(fields, shapes, prepared)
        return prepared

    @contextlib.contextmanager
    def refusing(self, word: str) -> Iterator[None]:
        """For preparing a call in other ways than `prepare` does, with the same rules."""
        if self.fence is not None:
            self.fence()
        try:
            yield
        except Exception as error:
            self._refuse(word, error)
            raise

    def run_call(self, call: Call, status: int | None = None) -> Finished:
        finished = self.queue.run(call, status)
        self.deliver(call.label, finished[1])
        return finished

    def start_call(self, call: Call) -> tuple[Completion, Deliver]:
        return self.queue.submit(call), functools.partial(self.deliver, call.label)

    def await_calls(self) -> int:
        """Waits for this thread's jitted calls and for all queued ones. Returns the last number."""
        if self.fence is not None:
            self.fence()
        self.queue.await_pending()
        return self.queue.native.entered

    def run_opening_call(self) -> Outcome:
        outcome = self.queue.run(Call(without_data(Attach()), ANY_MEMBERSHIP))[1]
        if outcome.failure is None:
            self.deliver(Attach.word, outcome, acknowledges=True)
        return outcome

    def run_vote(self, problem: Exception | None) -> Outcome:
        """The caller delivers the outcome."""
        membership = self.acknowledged_plan.membership
        if problem is None:
            return self.queue.run(Call(without_data(SplitVote()), membership))[1]
        return self.queue.run(RefusedCall(membership, SplitVote.word, problem))[1]

    def deliver(self, label: str, outcome: Outcome, *, acknowledges: bool = False) -> None:
        members = self._members
        if outcome.plan is members.seen and outcome.failure is None and not acknowledges:
            return
        acknowledged = members.acknowledged
        members.note(outcome, acknowledges=acknowledges)
        if members.acknowledged is not acknowledged:
            # Calls are prepared for a rank and a size, so new members need a new cache.
            self._cache = _native.CallCache(MOST_CACHED)
        if members.seen is not None:
            self._seen_epoch = members.seen.epoch
            self._messages.named_plan = members.seen
        if outcome.failure is not None:
            raise outcome.error(label)

    # Sync.

    def sync_tree(self, value: Any, out: Any, name: str | None) -> Any:
        with self.refusing(Sync.word):
            leaves, structure = flatten(value, copies_values=True)
            prepared = self._prepared((Sync,), leaves, structure, root="state")
            tree = prepared.tree
            if not self.has_state and self._members.acknowledged is not None:
                tree.to_host(leaves)  # Refuses now what could not be sent later.
            target = None if out is None else Out(out, tree, [None] * len(leaves))
            if target is not None:
                target.check(tree.specs)
            call = SyncCall(
                prepared, name, SyncedTree(value, leaves, tree), has_state=self.has_state
            )
        value = self._run_sync(call)
        if target is None:
            return value
        arrays = zip(tree.to_host(flatten(value, copies_values=True)[0]), tree.specs, strict=True)
        return target.fill([array.reshape(spec.shape) for array, spec in arrays])

    def sync(
        self, lines: Sequence[str], state: State, *, has_state: bool, admits: bool = True
    ) -> Any:
        """For a front end's own kind of state. `lines` say what all states have in common."""
        prepared = self._prepared((Sync, tuple(lines)), [], None)
        return self._run_sync(SyncCall(prepared, None, state, has_state=has_state, admits=admits))

    def _run_sync(self, call: SyncCall) -> Any:
        value, outcome = self.queue.run(call)
        self.deliver(call.label, outcome, acknowledges=True)
        self.has_state = True
        return value

    # Messages.

    def _prepare_and_run_message(self, *arguments: Any) -> Any:
        """`run_message`, for every message that native code does not start itself."""
        route, call = self._prepare_message(*arguments)
        self._deferred_sends.await_earlier(route)
        value = self._messages.run(route, call)
        plan, messenger = self.plan, self._messages.links.messenger
        if (
            messenger
            and plan is not self._routed
            and plan.membership == self.acknowledged_plan.membership
        ):
            self._routed, peers = plan, [member.id for member in plan.counterparts(self.id)]
            self._route_messages(plan, plan.epoch, peers, messenger)
        return value

    def _take_over_message(
        self,
        prepared: PreparedCall,
        plan: Plan,
        transfer: _native.Transfer,
        x: Array,
        result: Array | None,
        *times_ns: int,
    ) -> Any:
        """The rest of `run_message`, for one that has not simply succeeded, or that is traced."""
        rank = plan.rank_and_index(transfer.peer)[0]
        route = checked_route(plan, self.id, transfer.sends, rank, transfer.tag)
        assert isinstance(route, Route)
        call = Call(prepared, ANY_MEMBERSHIP, [x], outputs=None if result is None else [result])
        return self._messages.finish(route, call, transfer, *times_ns)

    def start_message(self, *arguments: Any) -> tuple[Completion, Deliver]:
        route, call = self._prepare_message(*arguments, may_defer=True)
        return self._deferred_sends.start(route, call), route.deliver

    def _prepare_message(
        self,
        sends: bool,
        x: Any,
        rank: Any,
        tag: Any,
        out: Any,
        name: str | None,
        *,
        may_defer: bool = False,
    ) -> tuple[Route | AnySource, Call]:
        self.queue.check_open()
        if rank is not None and (plan := self.plan).membership != self.acknowledged_plan.membership:
            self.deliver(Message.word, Outcome(0, plan), acknowledges=True)
            raise renumbered_failure(plan).error(f"{'send to' if sends else 'recv from'} {rank!r}")
        route = checked_route(self.plan, self.id, sends, rank, tag)
        leaves, structure = flatten(x, copies_values=True)
        prepared = self._prepared((Message, sends), leaves, structure)
        return route, Call(
            prepared, ANY_MEMBERSHIP, leaves, out, name, may_defer=may_defer, structure=structure
        )

    def _prepared(
        self, fields: RequestFields, leaves: list[Any], structure: Structure, root: str = "x"
    ) -> PreparedCall:
        cache, acknowledged = self._cache, self._members.acknowledged
        is_array = structure is None and leaves and type(leaves[0]) is ndarray
        shapes = (
            leaves[0]
            if is_array
            else cache_key(leaves, structure)
            if leaves or structure
            else NO_VALUE
        )
        prepared: PreparedCall | None = cache.find(fields, shapes)
        if prepared is None:
            # A joiner has no rank yet, and `sync` needs none.
            place = self.place_in(acknowledged) if acknowledged else RankAndSize(0, 1)
            request, tree = fields[0](*fields[1:]), Tree(leaves, structure, root)
            prepared = PreparedCall.compile(request, tree, place)
            cache.add(fields, shapes, prepared)
        return prepared

    def _refuse(self, word: str, error: Exception) -> None:
        if (acknowledged := self._members.acknowledged) is not None:
            self.queue.submit(RefusedCall(acknowledged.membership, word, error))
