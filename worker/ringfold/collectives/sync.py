"""`sync`: the call at which joiners enter a run, and everyone who lacks the state receives it."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ringfold.collectives.base import Call, Collective
from ringfold.collectives.reductions import AllReduce
from ringfold.execution.executor import Executor, Halt
from ringfold.execution.lowering import Runnable, Site, Transfer, lower
from ringfold.schedules import ring
from ringfold.schedules.steps import Layout
from ringfold.values.dtypes import Array
from ringfold.values.pool import allocate
from ringfold.values.tree import Tree
from ringfold_protos.messages import Cause

_DIGEST_BYTES = 32
_SOURCE = 0  # Ranks keep their order and joiners take the highest, so rank 0 is a veteran.


class State(Protocol):
    """What a `sync` hands over: arrays, and a manifest of whatever the signature leaves open."""

    def export(self) -> tuple[bytes, list[Array]]: ...

    def allocate(self, manifest: bytes) -> list[Array]: ...

    def result(self, received: list[Array] | None) -> Any:
        """After the commit. `received` is None on a worker that kept its own state."""


class TreeState:
    def __init__(self, value: Any, leaves: list[Any], tree: Tree) -> None:
        self._value, self._leaves, self._tree = value, leaves, tree

    def export(self) -> tuple[bytes, list[Array]]:
        return b"", self._tree.to_host(self._leaves)

    def allocate(self, manifest: bytes) -> list[Array]:
        return list(map(allocate, self._tree.specs))

    def result(self, received: list[Array] | None) -> Any:
        return self._value if received is None else self._tree.from_host(received, self._leaves)


class Sync(Collective):
    word = "sync"
    by_rank = False
    is_sync = True

    def __init__(self, name: str | None, lines: Sequence[str]) -> None:
        super().__init__(name, lines)
        _roll_call_of(1)  # Compiles now, so that nobody waits for it inside the call.

    def run(self, call: Call, executor: Executor) -> None:
        assert isinstance(call, SyncCall)
        layout = executor.site.layout
        mine, flags = np.zeros((2, layout.size + 1), np.uint8)
        mine[layout.rank], mine[-1] = not call.has_state, call.needs_verdict()
        executor.run(_roll_call(executor.site), [mine, flags])
        if flags[-1]:
            raise Halt(Cause.JOIN)

        call.outputs = None
        parties = {_SOURCE, *np.flatnonzero(flags).tolist()}
        if len(parties) > 1 and layout.rank == _SOURCE:
            _send(call.state, executor, layout.among(parties))
        elif len(parties) > 1 and layout.rank in parties:
            call.outputs = _receive(call.state, executor, layout.among(parties))
        executor.close_call()


class SyncCall(Call):
    __slots__ = ("has_state", "needs_verdict", "state")

    def __init__(
        self, sync: Sync, state: State, *, has_state: bool, needs_verdict: Callable[[], bool]
    ) -> None:
        super().__init__(sync, [], None, told=0)
        self.state = state
        self.has_state = has_state
        self.needs_verdict = needs_verdict
        """Whether a joiner is waiting, or the run must wait for one."""

    def value(self) -> Any:
        return self.state.result(self.outputs)


def _roll_call_of(size: int) -> AllReduce:
    return AllReduce(Tree([np.zeros(size + 1, np.uint8)], None), None, None, "or", "auto", None)


@functools.lru_cache(maxsize=16)
def _roll_call(site: Site) -> Runnable:
    """ORs a flag for each rank that lacks the state, and a last one that asks for a verdict."""
    return lower(site, _roll_call_of(site.layout.size).transfers(site), closes=False)


def _send(state: State, executor: Executor, parties: Layout) -> None:
    manifest, arrays = state.export()
    heading = np.frombuffer(_digest(manifest, arrays) + manifest, np.uint8)
    for stage in ([np.array([heading.size], np.int64)], [heading], arrays):
        _pass_along(executor, parties, stage)


def _receive(state: State, executor: Executor, parties: Layout) -> list[Array]:
    (length,) = _pass_along(executor, parties, [np.zeros(1, np.int64)])
    (heading,) = _pass_along(executor, parties, [np.zeros(length[0], np.uint8)])
    digest, manifest = heading[:_DIGEST_BYTES].tobytes(), heading[_DIGEST_BYTES:].tobytes()
    arrays = _pass_along(executor, parties, state.allocate(manifest))
    if _digest(manifest, arrays) != digest:
        raise Halt(Cause.LINK, [executor.links.members[parties.neighbour(0, -1).rank].id])
    return arrays


def _pass_along(executor: Executor, parties: Layout, arrays: list[Array]) -> list[Array]:
    piece = [(index, 0, array.nbytes) for index, array in enumerate(arrays)]
    length = sum(array.nbytes for array in arrays)
    schedule = ring.broadcast(parties, length, _SOURCE, root_keeps=False)
    executor.run(lower(executor.site, [Transfer(schedule, [piece], [piece])], closes=False), arrays)
    return arrays


def _digest(manifest: bytes, arrays: Sequence[Array]) -> bytes:
    digest = hashlib.sha256(manifest)
    for array in arrays:
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.digest()
