"""How an operation runs in a program that has several devices.

Each device arrives with its own buffers, on any thread and in any order. The first puts one call in
the group's queue, which starts when the last has come. `_lock` guards the arrivals.
"""

import functools
import threading
import time
from concurrent.futures import Future
from typing import Any

import numpy as np

from ringfold import _native
from ringfold.calls.background import run_in_background
from ringfold.calls.call import Call
from ringfold.calls.prepared import PreparedCall
from ringfold.collectives.movements import AllGatherRows
from ringfold.collectives.pieces import split_rows
from ringfold.collectives.shards import compile_on_shards
from ringfold.jax import failures
from ringfold.jax.failures import Failure
from ringfold.jax.operation import Operation
from ringfold.jax.placement import Leaf
from ringfold.values.dtypes import Array
from ringfold.values.pool import allocate
from ringfold.values.tree import Tree
from ringfold_protos.errors import RingfoldError


class ShardedCall(_native.JitCall):
    """`positions` are those of this process's devices in the program's mesh."""

    def __init__(
        self, operation: Operation, leaves: list[Leaf], positions: tuple[int, ...]
    ) -> None:
        request, tree = operation.request, Tree([leaf.spec for leaf in leaves], operation.structure)
        if operation.rows is not None:
            request = AllGatherRows(split_rows(operation.rows, operation.place.size))
        shards = [leaf.shards for leaf in leaves]
        collective = compile_on_shards(request, tree, operation.place, shards)
        self.outputs = [leaf.output for leaf in leaves]
        self._operation = operation
        self._leaves = leaves
        self._devices = {position: device for device, position in enumerate(positions)}
        self._prepared = PreparedCall(request, tree, collective)
        self._lock = threading.Lock()
        self._gatherings: list[_Gathering] = []
        signature, label = collective.signature.named(operation.name)
        queue, has_result = operation.dispatcher.queue.native, collective.results is not None
        super().__init__(queue, self._prepared, signature, label, has_result)

    def arrive(self, position: int, buffers: list[memoryview], promise: _native.Promise) -> None:
        """Native code calls this on XLA's thread, which must not wait: others may need it."""

        def resume(ended: Future[Failure | None]) -> None:
            # XLA may run the rest of the program on the thread that keeps the promise.
            failure = ended.result()
            run_in_background(functools.partial(promise.keep, failure.text if failure else ""))

        arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        self._join(position, arrays).add_done_callback(resume)

    def run_on_host(self, inputs: list[Array]) -> list[Array] | Failure:
        """For a program on another platform. The first input is the device's position."""
        outputs = list(map(allocate, self.outputs))
        if self._prepared.collective.results is None:
            outputs = [np.zeros_like(output) for output in outputs]
        return self._join(int(inputs[0]), inputs[1:] + outputs).result() or outputs

    def _join(self, position: int, arrays: list[Array]) -> Future[Failure | None]:
        if self._operation.is_rehearsal:
            return _rehearsed(arrays)
        device = self._devices[position]
        with self._lock:
            self._gatherings = [each for each in self._gatherings if each.is_open]
            gathering = next((g for g in self._gatherings if device not in g.by_device), None)
            if is_first := gathering is None:
                gathering = _Gathering(len(self._devices))
                self._gatherings.append(gathering)
            assert gathering is not None
            gathering.add(device, arrays)
        if is_first:
            self._submit(gathering)
        return gathering.ended

    def _submit(self, gathering: "_Gathering") -> None:
        operation, dispatcher = self._operation, self._operation.dispatcher

        def end() -> None:
            try:
                outcome = completion.result()[1]
            except Exception as error:
                gathering.end(failures.of_error(error))
            else:
                gathering.end(failures.of_outcome(outcome, call.label, dispatcher))

        try:
            call: Call = _GatheredCall(self._prepared, operation, gathering, self._leaves)
            call = operation.unless_out_of_date(call)
            completion = dispatcher.queue.submit(call)
        except Exception as error:
            gathering.end(failures.of_error(error))
        else:
            completion.when_done(end)


def _rehearsed(arrays: list[Array]) -> Future[Failure | None]:
    """A device's outputs follow its inputs, and become copies of them."""
    for given, output in zip(arrays, arrays[len(arrays) // 2 :], strict=False):
        np.copyto(output, given)
    ended: Future[Failure | None] = Future()
    ended.set_result(None)
    return ended


class _Gathering:
    """The devices' arrivals for one run of the call."""

    def __init__(self, devices: int) -> None:
        self.devices = devices
        self.by_device: dict[int, list[Array]] = {}
        self.is_open = True
        self.is_full = threading.Event()
        self.ended: Future[Failure | None] = Future()
        _native.count_program_calls(1)

    def add(self, device: int, arrays: list[Array]) -> None:
        self.by_device[device] = arrays
        if len(self.by_device) == self.devices:
            self.is_open = False
            self.is_full.set()

    def end(self, failure: Failure | None) -> None:
        _native.count_program_calls(-1)
        self.ended.set_result(failure)


class _GatheredCall(Call):
    def __init__(
        self, prepared: PreparedCall, operation: Operation, arrivals: _Gathering, leaves: list[Leaf]
    ) -> None:
        membership = operation.dispatcher.membership_for(type(operation.request))
        super().__init__(prepared, membership, name=operation.name, outputs=[])
        self.is_deferred = True
        self._arrivals = arrivals
        self._leaves = leaves
        self._timeout = operation.dispatcher.queue.timeout
        self._deadline = time.monotonic() + self._timeout

    def await_inputs(self, seconds: float) -> bool:
        arrivals = self._arrivals
        if arrivals.is_full.wait(seconds):
            self.arrays = [a for _, arrays in sorted(arrivals.by_device.items()) for a in arrays]
            return True
        if time.monotonic() < self._deadline:
            return False
        arrivals.is_open = False
        raise RingfoldError(
            f"{self.label}: only {len(arrivals.by_device)} of this worker's {arrivals.devices} "
            f"devices made the call within {self._timeout:g} s. Under shard_map, all must make it"
        )

    def value(self) -> None:
        by_device = self._arrivals.by_device
        for index, leaf in enumerate(self._leaves, len(self._leaves)):
            for target, source in leaf.copies:
                np.copyto(by_device[target][index], by_device[source][index])

    def _to_host(self, may_defer: bool) -> list[Any]:
        return []
