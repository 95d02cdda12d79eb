"""How an operation runs on the buffers of a program that has one device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ringfold import _native
from ringfold.calls.call import Call
from ringfold.calls.prepared import PreparedCall
from ringfold.collectives.pieces import Rows
from ringfold.jax import failures
from ringfold.jax.failures import Failure
from ringfold.jax.operation import Operation
from ringfold.values.dtypes import Array, Spec
from ringfold.values.pool import allocate


class JitCall(_native.JitCall):
    """An operation on arrays of known shapes. While it is healthy, only native code runs it."""

    def __init__(self, operation: Operation, inputs: list[Spec]) -> None:
        self.inputs, self.outputs = inputs, operation.outputs_for(inputs)
        self._operation = operation
        self._prepared = prepared = operation.prepared_for(inputs)
        signature, label = prepared.collective.signature.named(operation.name)
        has_result = prepared.collective.results is not None
        super().__init__(operation.dispatcher.queue.native, prepared, signature, label, has_result)

    def take_over(self, status: int, buffers: list[memoryview]) -> str:
        """Native code calls this, on XLA's thread, when its own attempt has stopped."""
        pairs = zip(buffers, self.inputs + self.outputs, strict=True)
        arrays: list[Array] = [np.ndarray(s.shape, s.dtype, buffer) for buffer, s in pairs]
        failure = self._run(arrays[: len(self.inputs)], arrays[len(self.inputs) :], status)
        return failure.text if failure else ""

    def run_on_host(self, inputs: list[Array]) -> list[Array] | Failure:
        """For a program on another platform, which passes copies of its buffers."""
        outputs = self._allocate()
        return self._run(inputs, outputs, None) or outputs

    def run_eagerly(self, inputs: list[Array]) -> list[Array]:
        if self._operation.is_rehearsal:
            return [array.copy() for array in inputs]
        outputs = self._allocate()
        self._operation.dispatcher.run_call(self._call(inputs, outputs))
        return outputs

    def _run(self, inputs: list[Array], outputs: list[Array], status: int | None) -> Failure | None:
        dispatcher = self._operation.dispatcher
        try:
            if status == _native.NOT_STARTED and not dispatcher.is_member:
                dispatcher.queue.native.release_turn()  # A joiner's mistake must not evict it.
            if self._operation.is_rehearsal:
                for output, given in zip(outputs, inputs, strict=True):
                    np.copyto(output, given.reshape(output.shape))
                return None
            call = self._call(inputs, outputs)
            outcome = dispatcher.queue.run(call, status)[1]
        except BaseException as error:
            if status not in (None, _native.QUEUED):
                dispatcher.queue.abandon(error, self._operation.request.word)
            return failures.of_error(error)
        return failures.of_outcome(outcome, call.label, dispatcher)

    def _call(self, inputs: list[Array], outputs: list[Array]) -> Call:
        operation = self._operation
        membership = operation.dispatcher.membership_for(type(operation.request))
        call = _PlacedCall(self._prepared, membership, inputs, operation.name, outputs)
        return operation.unless_out_of_date(call)

    def _allocate(self) -> list[Array]:
        if self._prepared.collective.results is None:
            return [np.zeros(spec.shape, spec.dtype) for spec in self.outputs]
        return list(map(allocate, self.outputs))


class _PlacedCall(Call):
    """It works straight on the program's buffers."""

    def __init__(
        self,
        prepared: PreparedCall,
        membership: int,
        inputs: list[Array],
        name: str | None,
        buffers: list[Array],
    ) -> None:
        super().__init__(prepared, membership, inputs, name=name, outputs=buffers)
        self._buffers = buffers
        self._misfit: Sequence[Spec] | None = None

    def value(self) -> None:
        if self._misfit:
            shapes = ", ".join(map(str, self._misfit))
            raise ValueError(f"inside jit, all workers must join as many rows, but got {shapes}")

    def _to_host(self, may_defer: bool) -> list[Array]:
        return list(self.leaves)

    def _allocate(self, results: Sequence[Spec] | None, rows: Rows | None = None) -> list[Any]:
        """Only a collective whose rows vary asks, and it must finish even if they do not fit."""
        fits = [spec.shape for spec in results or ()] == [each.shape for each in self._buffers]
        self._misfit = None if fits else results
        return self.inputs + self._buffers if fits else super()._allocate(results)
