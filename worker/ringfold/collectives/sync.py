"""`sync`: the call at which joiners enter a run, and everyone who lacks the state receives it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from ringfold.collectives import tables
from ringfold.collectives.requests import (
    AttemptAborted,
    Collective,
    Pause,
    RankAndSize,
    Request,
    Round,
)
from ringfold.collectives.signatures import Signature
from ringfold.lowering.transfers import Transfer, Wiring
from ringfold.schedules import direct, ring
from ringfold.schedules.steps import Layout
from ringfold.values.dtypes import Array, bytes_of
from ringfold.values.pool import allocate
from ringfold.values.tree import Tree, flatten, unflatten
from ringfold_protos.protocol.messages import Cause

_NO_DIGEST = bytes(16)
_HASHED_AT_ONCE_BYTES = 32 << 20
_POLL_SECONDS = 0.001
_SAMPLED_ELEMENTS = 256
# Each source exports its whole state, and a few are enough to fill a joiner's link.
_MOST_SOURCES = 4


class State(Protocol):
    """What a `sync` hands over: arrays, and a manifest of whatever the signature leaves open."""

    def is_ready(self) -> bool:
        """False while a device is still computing it."""

    def export(self) -> tuple[bytes, list[Array]]: ...

    def allocate(self, manifest: bytes) -> list[Array]: ...

    def result(self, received: list[Array] | None) -> Any:
        """After the commit. `received` is None on a worker that kept its own state."""


class SyncedTree:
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
        return unflatten(flatten(self._value, copies_values=True)[1], leaves)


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
        tables.compile_kernels()
        lines = tree.describe() if self.lines is None else self.lines
        return Collective(Signature.of(self.word, lines), reads_input=False)


def sync_rounds(
    wiring: Wiring, state: State, *, has_state: bool, needs_verdict: bool
) -> Generator[Round | Pause, None, list[Array] | None]:
    """Returns the arrays that this worker received, if it lacked the state.

    The state is that of the lowest rank that has one, or else rank 0's. `needs_verdict` says that a
    joiner is waiting, or that the run must wait for one.
    """
    layout = wiring.layout
    census = yield from tables.gather_rows(wiring, np.array([has_state, needs_verdict]))
    if census[:, 1].any():
        raise AttemptAborted(Cause.JOIN)
    holders = np.flatnonzero(census[:, 0]).tolist() or [0]
    receivers = sorted(set(layout.rings[0]).difference(holders), key=layout.rings[0].index)
    if not receivers:
        return None

    first, candidates, is_receiver = holders[0], holders[:_MOST_SOURCES], layout.rank in receivers
    manifest, outline = b"", _NO_DIGEST
    arrays: list[Array] = []
    if layout.rank in candidates:
        outline, manifest, arrays = yield from _export(state, is_needed=layout.rank == first)
    # Nothing makes the holders' states equal, so only those that look like the first's may help.
    outlines = yield from tables.gather_rows(wiring, np.frombuffer(outline, np.uint8))
    sources = [rank for rank in candidates if (outlines[rank] == outlines[first]).all()]
    if layout.rank == first:
        for stage in (np.array([len(manifest)], np.int64), np.frombuffer(manifest, np.uint8)):
            yield _pass_along(layout, [first], receivers, [stage])
    if is_receiver:
        yield _pass_along(layout, [first], receivers, [length := np.zeros(1, np.int64)])
        yield _pass_along(layout, [first], receivers, [text := np.zeros(length[0], np.uint8)])
        arrays = state.allocate(manifest := text.tobytes())

    while True:
        if is_receiver or layout.rank in sources:
            yield _pass_along(layout, sources, receivers, arrays)
        # Both ends hash at the same time, which halves what that adds to the run's wait.
        digest = _NO_DIGEST
        if is_receiver or layout.rank == first:
            digest = yield from _digest(manifest, arrays)
        digests = yield from tables.gather_rows(wiring, np.frombuffer(digest, np.uint8))
        wrong = [rank for rank in receivers if (digests[rank] != digests[first]).any()]
        if not wrong or sources == [first]:
            break
        sources = [first]
    if layout.rank in wrong:
        chain = [first, *receivers]
        raise AttemptAborted(Cause.LINK, [wiring.place_of(chain[chain.index(layout.rank) - 1])])
    return arrays if is_receiver else None


def _export(
    state: State, *, is_needed: bool
) -> Generator[Pause, None, tuple[bytes, bytes, list[Array]]]:
    """The digest of the manifest and of a sample of the arrays, and then those themselves."""
    try:
        while not state.is_ready():
            yield Pause(_POLL_SECONDS)
        manifest, arrays = state.export()
    except Exception as error:
        if not is_needed:
            return _NO_DIGEST, b"", []
        # This worker's own sync would have returned, had nobody asked for the state.
        raise AttemptAborted(Cause.UNSENDABLE, problem=f"{type(error).__name__}: {error}") from None
    outline = xxhash.xxh3_128(manifest)
    for array in arrays:
        sample = array.reshape(-1)[:: array.size // _SAMPLED_ELEMENTS + 1]
        outline.update(b"%d " % array.nbytes + sample.tobytes())
    return outline.digest(), manifest, arrays


def _pass_along(
    layout: Layout, sources: Sequence[int], receivers: Sequence[int], arrays: list[Array]
) -> Round:
    piece = [(index, 0, array.nbytes) for index, array in enumerate(arrays)]
    length = sum(array.nbytes for array in arrays)
    if len(sources) == 1:
        parties = layout.among({*sources, *receivers})
        schedule = ring.broadcast(parties, length, sources[0], root_keeps=False)
    else:
        schedule = direct.stripes(layout, length, sources, receivers)
    inputs, outputs = ([piece], []) if layout.rank in sources else ([], [piece])
    return Round(lambda: [Transfer(schedule, inputs, outputs)], arrays)


def _digest(manifest: bytes, arrays: Sequence[Array]) -> Generator[Pause, None, bytes]:
    """It finds accidents, not forgeries, and the whole run waits while it is computed."""
    digest = xxhash.xxh3_128(manifest)
    for array in arrays:
        data = bytes_of(array).data
        for start in range(0, len(data), _HASHED_AT_ONCE_BYTES):
            digest.update(data[start : start + _HASHED_AT_ONCE_BYTES])
            yield Pause()
    return digest.digest()
