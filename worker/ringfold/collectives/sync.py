"""`sync`: the call at which joiners enter a run, and everyone who lacks the state receives it."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ringfold.collectives.reductions import AllReduce
from ringfold.collectives.requests import (
    AttemptAborted,
    Collective,
    Pause,
    RankAndSize,
    Request,
    Round,
)
from ringfold.collectives.signatures import Signature
from ringfold.lowering.transfers import Site, Transfer
from ringfold.schedules import ring
from ringfold.schedules.steps import Layout
from ringfold.values.dtypes import Array
from ringfold.values.pool import allocate
from ringfold.values.tree import Tree, unflatten
from ringfold_protos.protocol.messages import Cause

_DIGEST_BYTES = 32
_HASHED_AT_ONCE_BYTES = 32 << 20
_POLL_SECONDS = 0.001
_SOURCE = 0  # Ranks keep their order and joiners take the highest, so rank 0 is a veteran.


class State(Protocol):
    """What a `sync` hands over: arrays, and a manifest of whatever the signature leaves open."""

    def is_ready(self) -> bool:
        """False while a device is still computing it."""

    def export(self) -> tuple[bytes, list[Array]]: ...

    def allocate(self, manifest: bytes) -> list[Array]: ...

    def result(self, received: list[Array] | None) -> Any:
        """After the commit. `received` is None on a worker that kept its own state."""


class TreeState:
    def __init__(self, value: Any, leaves: list[Any], tree: Tree) -> None:
        self._value, self._leaves, self._tree = value, leaves, tree
        self._weak_types = b""

    def is_ready(self) -> bool:
        return self._tree.is_ready(self._leaves)

    def export(self) -> tuple[bytes, list[Array]]:
        """Weak types go too, since they change in training and decide what dtypes are computed."""
        weak_types = bytes(getattr(leaf, "weak_type", False) for leaf in self._leaves)
        return weak_types, self._tree.to_host(self._leaves)

    def allocate(self, manifest: bytes) -> list[Array]:
        self._weak_types = manifest
        return list(map(allocate, self._tree.specs))

    def result(self, received: list[Array] | None) -> Any:
        if received is None:
            return self._value
        parts = zip(self._tree.kinds, received, self._leaves, self._weak_types, strict=True)
        leaves = [kind.with_weak_type(kind.from_host(a, x), bool(w)) for kind, a, x, w in parts]
        return unflatten(self._tree.structure, leaves)


@dataclass(frozen=True)
class Sync(Request):
    """Its rounds depend on the state that is passed, so they are those of `sync_rounds`."""

    word = "sync"
    by_rank = False
    is_sync = True
    copies_values = True

    lines: tuple[str, ...] | None = None
    """What the workers' states must have in common, if that is not the tree that is passed."""

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        _census(place)  # Compiles its kernels now, so that nobody waits for that in the call.
        lines = tree.describe() if self.lines is None else self.lines
        return Collective(Signature.of(self.word, lines), reads_input=False)


def sync_rounds(
    site: Site, state: State, *, has_state: bool, needs_verdict: bool
) -> Generator[Round | Pause, None, list[Array] | None]:
    """Returns the arrays that this worker received, if it lacked the state.

    `needs_verdict` says that a joiner is waiting, or that the run must wait for one.
    """
    layout = site.layout
    mine, flags = np.zeros((2, layout.size + 1), np.uint8)
    mine[layout.rank], mine[-1] = not has_state, needs_verdict
    place = RankAndSize(layout.rank, layout.size)
    yield Round(lambda: _census(place).transfers(site), [mine, flags], key="census")
    if flags[-1]:
        raise AttemptAborted(Cause.JOIN)

    parties = {_SOURCE, *np.flatnonzero(flags).tolist()}
    if len(parties) == 1 or layout.rank not in parties:
        return None
    if layout.rank == _SOURCE:
        yield from _send(state, layout.among(parties))
        return None
    return (yield from _receive(state, layout.among(parties)))


def _census(place: RankAndSize) -> Collective:
    """ORs a flag for each rank that lacks the state, and a last one that asks for a verdict."""
    return AllReduce("or").compile(Tree([np.zeros(place.size + 1, np.uint8)], None), place)


def _send(state: State, parties: Layout) -> Iterator[Round | Pause]:
    try:
        while not state.is_ready():
            yield Pause(_POLL_SECONDS)
        manifest, arrays = state.export()
        heading = np.frombuffer((yield from _digest(manifest, arrays)) + manifest, np.uint8)
    except Exception as error:
        # This worker's own sync would have returned, had nobody asked for the state.
        raise AttemptAborted(Cause.UNSENDABLE, problem=f"{type(error).__name__}: {error}") from None
    for stage in ([np.array([heading.size], np.int64)], [heading], arrays):
        yield _pass_along(parties, stage)


def _receive(state: State, parties: Layout) -> Generator[Round | Pause, None, list[Array]]:
    yield _pass_along(parties, [length := np.zeros(1, np.int64)])
    yield _pass_along(parties, [heading := np.zeros(length[0], np.uint8)])
    digest, manifest = heading[:_DIGEST_BYTES].tobytes(), heading[_DIGEST_BYTES:].tobytes()
    yield _pass_along(parties, arrays := state.allocate(manifest))
    if (yield from _digest(manifest, arrays)) != digest:
        raise AttemptAborted(Cause.LINK, [parties.neighbour(0, -1).rank])
    return arrays


def _pass_along(parties: Layout, arrays: list[Array]) -> Round:
    piece = [(index, 0, array.nbytes) for index, array in enumerate(arrays)]
    length = sum(array.nbytes for array in arrays)
    schedule = ring.broadcast(parties, length, _SOURCE, root_keeps=False)
    inputs, outputs = ([piece], []) if parties.rank == _SOURCE else ([], [piece])
    return Round(lambda: [Transfer(schedule, inputs, outputs)], arrays)


def _digest(manifest: bytes, arrays: Sequence[Array]) -> Generator[Pause, None, bytes]:
    digest = hashlib.sha256(manifest)
    for array in arrays:
        data = array.reshape(-1).view(np.uint8).data
        for start in range(0, len(data), _HASHED_AT_ONCE_BYTES):
            digest.update(data[start : start + _HASHED_AT_ONCE_BYTES])
            yield Pause()
    return digest.digest()
