"""All that training needs of a group. The loop's simulation puts a model of it in its place.

Every call runs among whoever is left, and has the same outcome on all of them.
"""

import contextlib
import functools
import struct
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from ringfold.agreement.membership import Outcome
from ringfold.api.group import Group, attachment_of
from ringfold.api.handles import Started
from ringfold.calls.call import Call, Rounds
from ringfold.collectives import tables
from ringfold.collectives.exchange import Exchange, Parts, SiblingsMean, StrictExchange, Table
from ringfold.collectives.merge import Merge, MergeParts
from ringfold.collectives.requests import RankAndSize
from ringfold.collectives.sync import State
from ringfold.process import launchers
from ringfold.process.settings import Replica
from ringfold.values import dict_keys
from ringfold.values.dtypes import Array, scaled
from ringfold.values.tree import Tree, flatten
from ringfold_protos.errors import AttachError, MembershipChangedError
from ringfold_protos.protocol.messages import Training
from ringfold_protos.protocol.plan import Plan

__all__ = [
    "Communicator",
    "Exchanged",
    "GroupCommunicator",
    "Members",
    "Merged",
    "Records",
    "State",
    "Team",
    "Training",
    "everyone",
]

R = TypeVar("R", bound=NamedTuple)
"""A record: a named tuple of bools, floats and 64-bit integers."""

Members = tuple[int, ...]
"""The ids of this worker's counterparts in the other replicas, and its own, by rank."""

Records = dict[int, Sequence[R]]
"""For each member in the order of the ranks, the records of its replica's workers by index."""

Meanwhile = Callable[[], bool]
"""Does a little work while a call is under way, and returns False if there was none to do."""

_STRUCT_CODES = {bool: "?", int: "q", float: "d"}


@dataclass(frozen=True)
class Exchanged(Generic[R]):
    """The results of `Communicator.exchange`."""

    mean: Callable[[float], Any]
    """Returns the mean, times the factor that it is given. It may be called once."""
    union: Any
    copied: Any
    records: Records[R]


@dataclass(frozen=True)
class Merged(Generic[R]):
    """The results of `Communicator.start_merge`. The sums are over the members in `records`."""

    total: Array
    weights: list[float]
    remainder: Array | None
    """With compression, the exact sum is `total` plus the remainders of all those members."""
    records: Records[R]


class Team(Protocol):
    """What one step needs of those who average its gradients."""

    id: int
    """This worker's, among `members`."""
    members: Members
    """Those of the last call that was waited for, which are the same on every worker."""
    replica: Replica | None

    def gather_bytes(
        self, name: str, data: bytes, meanwhile: Meanwhile | None = None
    ) -> dict[int, Sequence[bytes]]:
        """Every worker's, as in `Records`. Their lengths may differ."""

    def exchange(
        self,
        name: str,
        *,
        mean: Any = None,
        factor: float = 1.0,
        union: Any = None,
        copied: Any = None,
        root: int = 0,
        record: R | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> Exchanged[R]:
        """One call that averages `mean` times `factor`, ORs `union`, broadcasts the root's
        `copied`, and gathers `record`."""

    def start_mean(self, name: str, x: Any) -> Callable[[], Any]:
        """The function waits for the result. If a later call has lost nobody, nor has this one."""

    def mean_among_siblings(self, name: str, x: Any) -> Any: ...


class Communicator(Team, Protocol):
    min_workers: int

    @property
    def rank(self) -> int: ...

    @property
    def run_id(self) -> str: ...

    @property
    def is_member(self) -> bool:
        """False for a joiner, until its first `sync`."""

    @property
    def joiner_waits(self) -> bool:
        """The workers hear of a joiner at different moments."""

    def gather(self, name: str, record: R) -> Records[R]: ...

    def start_merge(
        self, name: str, x: Array, weights: Sequence[float], record: R, compress: str | None
    ) -> Callable[[], Merged[R]]:
        """One call that sums `x` and `weights`, and gathers `record`. The function waits for it."""

    def subgroup(self, members: Members) -> "Communicator | None":
        """Each member calls it, with those of its own subgroup. None if one was lost meanwhile."""

    def sync(self, lines: Sequence[str], state: State, *, has_state: bool, admits: bool) -> None:
        """Workers that lack the state receive that of the lowest rank that has it, or rank 0's."""

    def script_calls(self) -> int:
        """Waits for the calls that the script has made on the group itself, and counts them."""

    def take_largest_reduction(self) -> Members | None:
        """Who took part in the largest all-reduce, of any origin, since this was last called."""

    def compile_mean(self, x: Any) -> None:
        """Compiles the kernels for such a value, and sends nothing."""

    def count_step(self) -> None: ...

    def leave(self, error: BaseException | None) -> None:
        """The others are told why, and do not wait for this worker again."""


class GroupCommunicator:
    """A `Communicator` on a real group. With `is_strict`, a loss may make its means raise."""

    def __init__(
        self, group: Group, compress: str | None = None, *, is_strict: bool = False
    ) -> None:
        self._group = group  # A subgroup closes when nothing refers to it.
        self._attachment = attachment = attachment_of(group)
        self._dispatcher = attachment.dispatcher
        self._request = StrictExchange if is_strict else Exchange
        self._compress = compress
        self._plan: Plan | None = None
        self._own_calls = 0
        self.id = self._dispatcher.id
        self.members: Members = ()
        self.min_workers = (
            attachment.settings.shared.min_workers or attachment.settings.shared.workers
        )
        self.replica = attachment.settings.replica

    @property
    def rank(self) -> int:
        return self.members.index(self.id)

    @property
    def run_id(self) -> str:
        return self._dispatcher.plan.run_id

    @property
    def is_member(self) -> bool:
        return self._dispatcher.is_member

    @property
    def has_ended(self) -> bool:
        return self._attachment.engine.snapshot.ending is not None

    @property
    def has_state(self) -> bool:
        """Whether a `sync` of this group has returned."""
        return self._dispatcher.has_state

    @property
    def joiner_waits(self) -> bool:
        return self._attachment.engine.snapshot.joiner_waits

    @property
    def lasting_job_name(self) -> str:
        """A launcher gives a job another name each time that it is started."""
        job = self._attachment.settings.job
        return "default" if job == launchers.launch().job else job

    def report_with(self, report: Callable[[], Training]) -> None:
        """Each heartbeat carries what it returns, until the loop ends."""
        self._dispatcher.tenancy.report = report

    def serving_loop(self, on_drain: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Inside it, the script's own all-reduces and barriers go on below `min_workers` too."""
        wants_errors = self._attachment.settings.shared.raise_on_loss
        return self._dispatcher.tenancy.held(on_drain, minds_min_workers=not wants_errors)

    def refusing(self, word: str) -> contextlib.AbstractContextManager[None]:
        """For what prepares a call. After an error inside it, the others do not wait in theirs."""
        return self._dispatcher.refusing(word)

    def gather(self, name: str, record: R) -> Records[R]:
        rounds = functools.partial(tables.gather_rows, row=_row_of(record), from_siblings=True)
        table = self._run_rounds(_name_of(record), name, rounds, None)
        return _records(type(record), self.members, table)

    def gather_bytes(
        self, name: str, data: bytes, meanwhile: Meanwhile | None = None
    ) -> dict[int, Sequence[bytes]]:
        rounds = functools.partial(tables.gather_bytes, data=data)
        gathered = self._run_rounds(None, name, rounds, meanwhile)
        return dict(zip(self.members, gathered, strict=True))

    def exchange(
        self,
        name: str,
        *,
        mean: Any = None,
        factor: float = 1.0,
        union: Any = None,
        copied: Any = None,
        root: int = 0,
        record: R | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> Exchanged[R]:
        roster, table = self.members, None if record is None else self._table_with(_row_of(record))
        parts = Parts(mean, union, copied, table, table if self.replica else None)
        fields = self._request, self._compress, root, None if record is None else _name_of(record)
        call = self._dispatcher.prepare(fields, parts, None, name)
        tree, outputs = call.prepared.tree, call.outputs
        assert outputs is not None and tree.structure is not None
        averaged = tree.structure.treedef.children()[0]
        if factor != 1:
            for index in range(averaged.num_leaves):
                call.arrays[index] = scaled(call.inputs[index], factor)
        results: Parts = self._run(call, meanwhile)

        def scaled_mean(scale: float) -> Any:
            if scale == 1:
                return results.mean
            leaves = zip(tree.kinds, outputs[: averaged.num_leaves], call.leaves, strict=False)
            rescaled = averaged.unflatten(k.from_host(scaled(a, scale), x) for k, a, x in leaves)
            return dict_keys.restore(rescaled, dict_keys.keys_of(results.mean))

        records: Records[R] = {}
        if record is not None:
            table = results.siblings_table if self.replica else results.table
            records = _records(type(record), roster, table)
            records = {member: records[member] for member in self.members}
        return Exchanged(scaled_mean, results.union, results.copied, records)

    def start_mean(self, name: str, x: Any) -> Callable[[], Any]:
        fields = self._request, self._compress
        call = self._dispatcher.prepare(fields, Parts(x), None, name, may_defer=True)
        self._own_calls += 1
        started = Started(*self._dispatcher.start_call(call))
        return lambda: started.value().mean

    def start_merge(
        self, name: str, x: Array, weights: Sequence[float], record: R, compress: str | None
    ) -> Callable[[], Merged[R]]:
        roster, row = self.members, _row_of(record)
        table = self._table_with(np.append(row, np.array(weights, "<f8").view(np.uint8)))
        parts = MergeParts(x, table, table if self.replica else None, x if compress else None)
        call = self._dispatcher.prepare((Merge, compress, _name_of(record)), parts, None, name)
        self._own_calls += 1
        completion, label = self._dispatcher.queue.submit(call), call.label

        def wait() -> Merged[R]:
            results, outcome = completion.result()
            members = self._among(self._deliver(label, outcome))
            table = results.siblings_table if self.replica else results.table
            records = _records(type(record), roster, table[..., : len(row)])
            own = table[:, self.replica.index if self.replica else 0, len(row) :]
            sums = np.ascontiguousarray(own).view("<f8").sum(axis=0).tolist()
            return Merged(results.total, sums, results.remainder, {m: records[m] for m in members})

        return wait

    def subgroup(self, members: Members) -> "GroupCommunicator | None":
        key = f"{self._dispatcher.await_calls()}-{self.members.index(members[0])}"
        try:
            child = self._attachment.split(key, list(map(self.members.index, members)))
        except (AttachError, MembershipChangedError):
            if self._among(self._dispatcher.plan) == self.members:
                raise
            return None
        assert child is not None
        subgroup = GroupCommunicator(Group(child))
        subgroup._note(child.dispatcher.plan)
        return subgroup

    def mean_among_siblings(self, name: str, x: Any) -> Any:
        return self._run(self._dispatcher.prepare((SiblingsMean,), x, None, name), None)

    def sync(self, lines: Sequence[str], state: State, *, has_state: bool, admits: bool) -> None:
        self._own_calls += 1
        self._dispatcher.sync(lines, state, has_state=has_state, admits=admits)
        self._note(self._dispatcher.plan)

    def script_calls(self) -> int:
        return self._dispatcher.await_calls() - self._own_calls

    def take_largest_reduction(self) -> Members | None:
        self._dispatcher.await_calls()
        plan = self._attachment.engine.largest_reduction.take()
        return None if plan is None else self.members if plan is self._plan else self._among(plan)

    def compile_mean(self, x: Any) -> None:
        parts = Parts(x, table=np.zeros(1, np.uint8))
        Exchange(self._compress).compile(Tree(*flatten(parts)), RankAndSize(0, 1))

    def count_step(self) -> None:
        self._dispatcher.tenancy.steps += 1

    def leave(self, error: BaseException | None) -> None:
        self._attachment.close(error)

    def _run_rounds(
        self, record: str | None, name: str, rounds: Rounds, meanwhile: Meanwhile | None
    ) -> Any:
        return self._run(self._dispatcher.prepare_rounds((Table, record), name, rounds), meanwhile)

    def _run(self, call: Call, meanwhile: Meanwhile | None) -> Any:
        """Like a `sync`, the loop's calls acknowledge the members that they ran among."""
        self._own_calls += 1
        queue = self._dispatcher.queue
        if meanwhile is None:
            value, outcome = queue.run(call)
        else:
            completion = queue.submit(call)
            while meanwhile() and not completion.is_done:
                pass
            value, outcome = completion.result()
        self._deliver(call.label, outcome)
        return value

    def _deliver(self, label: str, outcome: Outcome) -> Plan:
        self._dispatcher.deliver(label, outcome, acknowledges=self._request is Exchange)
        assert outcome.plan is not None
        self._note(outcome.plan)
        return outcome.plan

    def _note(self, plan: Plan) -> None:
        """A merge may be waited for after a later call."""
        if self._plan is None or plan.epoch > self._plan.epoch:
            self._plan, self.members = plan, self._among(plan)

    def _among(self, plan: Plan) -> Members:
        return tuple(member.id for member in plan.counterparts(self.id))

    def _table_with(self, row: Array) -> Array:
        index, size = (self.replica.index, self.replica.size) if self.replica else (0, 1)
        table = np.zeros((len(self.members), size, len(row)), np.uint8)
        table[self.rank, index] = row
        return table


def everyone(records: Records[R]) -> Iterator[R]:
    return (record for replica in records.values() for record in replica)


@functools.cache
def _layout_of(kind: type) -> struct.Struct:
    codes = (_STRUCT_CODES[field] for field in typing.get_type_hints(kind).values())
    return struct.Struct("<" + "".join(codes))


def _name_of(record: NamedTuple) -> str:
    return type(record).__name__.lstrip("_")


def _row_of(record: NamedTuple) -> Array:
    return np.frombuffer(_layout_of(type(record)).pack(*record), np.uint8)


def _records(kind: type[R], members: Members, table: Array) -> Records[R]:
    rows = list(map(kind._make, _layout_of(kind).iter_unpack(table.tobytes())))
    size = table.shape[1]
    return {member: rows[rank * size : (rank + 1) * size] for rank, member in enumerate(members)}
