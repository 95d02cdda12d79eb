"""One use of a prepared call: its name, its arrays, and how they become the caller's result."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from ringfold.agreement.membership import ANY_MEMBERSHIP
from ringfold.calls.prepared import PreparedCall
from ringfold.collectives.pieces import Rows
from ringfold.collectives.requests import OutOfDate, Pause, RankAndSize, Refused, Request, Round
from ringfold.collectives.sync import State, sync_rounds
from ringfold.lowering.transfers import Wiring
from ringfold.values.dtypes import Array, Spec
from ringfold.values.leaves import kind_of
from ringfold.values.out import Out
from ringfold.values.pool import allocate
from ringfold.values.tree import Structure, Tree

_POLL_SECONDS = 0.0005

Rounds = Callable[[Wiring], Generator[Round, None, Any]]


class Call:
    """Raises `TypeError` or `ValueError` if the name, a leaf or `out` cannot be used.

    `membership` is the one that its caller had acknowledged. `outputs` gives the results' memory,
    if the caller has that already. With `may_defer`, it waits for no leaf that a device is still
    computing, and whoever runs it must call `await_inputs` first.
    """

    expected_rows: Rows | None = None
    """What the caller takes each rank to send, if it has said. Anything else is then an error."""
    _rows: Rows | None = None

    def __init__(
        self,
        prepared: PreparedCall,
        membership: int,
        leaves: Sequence[Any] = (),
        out: Any = None,
        name: str | None = None,
        outputs: list[Array] | None = None,
        *,
        may_defer: bool = False,
        structure: Structure = None,
    ) -> None:
        collective = prepared.collective
        self.prepared = prepared
        self.membership = membership
        self.name = name
        self.signature, self.label = collective.signature.named(name)
        self.leaves, self.structure = leaves, structure or prepared.tree.structure
        self._unready: dict[int, Any] = {}
        self.inputs: list[Any] = [None] * len(leaves)
        if collective.reads_input:
            self.inputs = self._to_host(may_defer)
        elif may_defer:
            for kind, leaf in zip(prepared.tree.kinds, leaves, strict=False):
                kind.note_caller(leaf)
        self.is_deferred = bool(self._unready)
        self.outputs = outputs
        self.folded: list[tuple[int, int]] = []
        """The starts and lengths of what stopped attempts have finished, if it is in place."""
        self._out = None
        if out is not None and collective.results is not None:
            may_be_input = collective.is_in_place or collective.returns_input
            self._out = Out(out, prepared.tree, self.inputs, may_be_input=may_be_input)
            self._out.check(collective.results, any_rows=collective.rows_vary)
        self.arrays = self.inputs + (outputs or [])
        """What the program works on. A collective with rounds finds its own."""
        if outputs is None and self.is_one_program:
            self.arrays = self._allocate(collective.results)

    @property
    def by_rank(self) -> bool:
        return self.prepared.request.by_rank

    @property
    def is_sync(self) -> bool:
        return self.prepared.request.is_sync

    @property
    def is_one_program(self) -> bool:
        """Only such a call can run in native code alone. Any other has `rounds`."""
        return self.prepared.collective.rounds is None

    @property
    def description(self) -> tuple[str, ...]:
        return self.prepared.collective.signature.describe(self.name)

    def await_inputs(self, seconds: float) -> bool:
        """Returns whether all have come. Raises if one of them never will."""
        if not all(kind_of(leaf).is_ready(leaf) for leaf in self._unready.values()):
            time.sleep(min(seconds, _POLL_SECONDS))
            return False
        for index, leaf in self._unready.items():
            kind = kind_of(leaf)
            self.inputs[index] = self.arrays[index] = kind.to_host(leaf, kind.spec(leaf))
        self._unready.clear()
        return True

    def rounds(self, wiring: Wiring, *, sync_needs_verdict: bool) -> Iterator[Round | Pause]:
        """Those of one attempt."""
        rounds = self.prepared.collective.rounds
        assert rounds is not None
        return rounds(wiring, self._allocate)

    def value(self) -> Any:
        """What the caller gets, once the call has committed."""
        if self.outputs is None:
            return None
        if self.expected_rows is not None and self._rows != self.expected_rows:
            sent, expected = (
                [counts[0] for counts in rows or ()] for rows in (self._rows, self.expected_rows)
            )
            raise ValueError(f"{self.label}: the ranks sent {sent} elements here, not {expected}")
        if self._out is not None:
            return self._out.fill(self.outputs)
        return self.prepared.tree.from_host(self.outputs, self.leaves, self.structure)

    def _to_host(self, may_defer: bool) -> list[Any]:
        tree = self.prepared.tree
        if may_defer and not tree.is_plain:
            to_come = (kind.snapshot(x) for kind, x in zip(tree.kinds, self.leaves, strict=True))
            self._unready = {index: x for index, x in enumerate(to_come) if x is not None}
        return tree.to_host(self.leaves, but=self._unready)

    def _allocate(self, results: Sequence[Spec] | None, rows: Rows | None = None) -> list[Any]:
        self._rows = rows
        if results is None:
            return self.inputs
        if self._out is None and results is self.prepared.collective.results:
            self.outputs = self.prepared.results.allocate()
        elif self._out is None:
            self.outputs = list(map(allocate, results))
        else:
            views = [self._out.in_place(index, spec) for index, spec in enumerate(results)]
            pairs = zip(views, results, strict=True)
            self.outputs = [allocate(spec) if view is None else view for view, spec in pairs]
        return self.inputs + self.outputs


class SyncCall(Call):
    def __init__(
        self,
        prepared: PreparedCall,
        name: str | None,
        state: State,
        *,
        has_state: bool,
        admits: bool = True,
    ) -> None:
        super().__init__(prepared, ANY_MEMBERSHIP, name=name)
        self._state = state
        self._has_state = has_state
        self._admits = admits

    @property
    def is_one_program(self) -> bool:
        return False

    def rounds(self, wiring: Wiring, *, sync_needs_verdict: bool) -> Iterator[Round | Pause]:
        needs_verdict = self._admits and sync_needs_verdict
        self.outputs = yield from sync_rounds(
            wiring, self._state, has_state=self._has_state, needs_verdict=needs_verdict
        )

    def value(self) -> Any:
        return self._state.result(self.outputs)


class RoundsCall(Call):
    """Its value is what the rounds of its last attempt returned."""

    def __init__(self, prepared: PreparedCall, name: str, rounds: Rounds) -> None:
        super().__init__(prepared, ANY_MEMBERSHIP, name=name)
        self._rounds = rounds

    @property
    def is_one_program(self) -> bool:
        return False

    def rounds(self, wiring: Wiring, *, sync_needs_verdict: bool) -> Iterator[Round | Pause]:
        self._value = yield from self._rounds(wiring)

    def value(self) -> Any:
        return self._value


class RefusedCall(Call):
    def __init__(self, membership: int, word: str, error: Exception) -> None:
        super().__init__(without_data(Refused()), membership)
        self._description = (f"{word}, which raised {type(error).__name__}: {error}",)

    @property
    def description(self) -> tuple[str, ...]:
        return self._description


def out_of_date_call(membership: int, label: str) -> Call:
    call = Call(without_data(OutOfDate()), membership)
    call.label = label
    return call


def without_data(request: Request) -> PreparedCall:
    return PreparedCall.compile(request, Tree([], None), RankAndSize(0, 1))
