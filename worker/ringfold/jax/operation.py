"""A collective as it stands in a traced program, and how it runs on the program's buffers."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import numpy as np

from ringfold import _native
from ringfold.collectives.requests import RankAndSize, Request
from ringfold.jax import errors
from ringfold.runtime.calls import Call, out_of_date_call
from ringfold.runtime.dispatcher import Dispatcher
from ringfold.runtime.prepared import PreparedCall
from ringfold.values.dtypes import Array, Spec
from ringfold.values.pool import allocate
from ringfold.values.tree import Structure


@dataclass(frozen=True)
class Operation:
    """The parameter of the primitive."""

    dispatcher: Dispatcher
    place: RankAndSize
    membership: int
    """With `place`, what the caller had acknowledged when a call by rank was traced."""
    request: Request
    name: str | None
    structure: Structure
    rows: tuple[int, ...] | None = None
    """Of each result, where the inputs' rows are joined."""

    def __str__(self) -> str:
        return self.request.word

    def compiled(self, avals: Sequence[Any]) -> "JitCall":
        """Raises, naming the leaf, if the call cannot be made."""
        return JitCall(self, [Spec(aval.shape, aval.dtype) for aval in avals])

    def on_leaves(self, count: int, request: Request) -> "Operation":
        """A derivative's call, which takes a list of the leaves that have one."""
        return replace(self, request=request, structure=jax.tree.structure([0] * count), rows=None)


class JitCall(_native.JitCall):
    """An operation on arrays of known shapes. While it is healthy, only native code runs it."""

    def __init__(self, operation: Operation, inputs: list[Spec]) -> None:
        self._operation = operation
        dispatcher = operation.dispatcher
        self._prepared: PreparedCall = dispatcher.prepare_traced(
            operation.request, inputs, operation.structure, operation.place
        )
        collective = self._prepared.collective
        self.inputs = inputs
        self.outputs = list(collective.results or inputs)
        if operation.rows is not None:
            pairs = zip(inputs, operation.rows, strict=True)
            self.outputs = [spec.row.stacked(rows) for spec, rows in pairs]
        signature, label = collective.signature.named(operation.name)
        has_result = collective.results is not None
        super().__init__(dispatcher.queue.native, self._prepared, signature, label, has_result)

    def take_over(self, status: int, buffers: list[memoryview]) -> str:
        """Native code calls this, on XLA's thread, when its own attempt has stopped."""
        pairs = zip(buffers, self.inputs + self.outputs, strict=True)
        arrays: list[Array] = [np.ndarray(s.shape, s.dtype, buffer) for buffer, s in pairs]
        return self._run(arrays[: len(self.inputs)], arrays[len(self.inputs) :], status)

    def run_through_host(self, inputs: list[Array]) -> list[Array]:
        """For a program on another platform, which passes copies of its buffers."""
        outputs = self._allocate()
        _native.count_program_calls(1)
        failure = self._run(inputs, outputs, None)
        _native.count_program_calls(-1)
        if failure:
            raise RuntimeError(failure)
        return outputs

    def run_eagerly(self, inputs: list[Array]) -> list[Array]:
        outputs = self._allocate()
        self._operation.dispatcher.run_call(self._call(inputs, outputs))
        return outputs

    def _run(self, inputs: list[Array], outputs: list[Array], status: int | None) -> str:
        """Returns the text of its failure, if it had one.

        The user cannot know when this happens, so the group's rank and size stay as they are.
        """
        dispatcher = self._operation.dispatcher
        try:
            if status == _native.NOT_STARTED and not dispatcher.is_member:
                dispatcher.queue.native.release_turn()  # A joiner's mistake must not evict it.
            call = self._call(inputs, outputs)
            outcome = dispatcher.queue.run(call, status)[1]
        except BaseException as error:
            if status not in (None, _native.QUEUED):
                dispatcher.queue.abandon(error, self._operation.request.word)
            return errors.remember(error, functools.partial(_raise, error.with_traceback(None)))
        if outcome.failure is None:
            return ""
        deliver: Any = functools.partial(dispatcher.deliver, call.label, outcome)
        return errors.remember(outcome.error(call.label), deliver)

    def _call(self, inputs: list[Array], outputs: list[Array]) -> Call:
        operation, dispatcher = self._operation, self._operation.dispatcher
        plan = dispatcher.acknowledged_plan
        call = _PlacedCall(self._prepared, plan.membership, inputs, operation.name, outputs)
        if call.by_rank and (place := dispatcher.place_in(plan)) != operation.place:
            return out_of_date_call(
                operation.membership,
                f"{call.label}, compiled for rank {operation.place.rank} of "
                f"{operation.place.size} and run as rank {place.rank} of {place.size}: "
                "call the jitted function's clear_cache()",
            )
        return call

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

    def _to_host(self) -> list[Array]:
        return list(self.leaves)

    def _allocate(self, results: Sequence[Spec] | None) -> list[Any]:
        """Only a collective whose rows vary asks, and it must finish even if they do not fit."""
        fits = [spec.shape for spec in results or ()] == [each.shape for each in self._buffers]
        self._misfit = None if fits else results
        return self.inputs + self._buffers if fits else super()._allocate(results)


def _raise(error: BaseException) -> NoReturn:
    raise error
