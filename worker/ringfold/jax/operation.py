"""A collective as it stands in a traced program, and how it runs on the program's buffers."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import jax
import numpy as np

from ringfold.agreement.machine import Outcome
from ringfold.caller import Caller
from ringfold.collectives.base import Call, Collective, OutOfDate, Seat
from ringfold.jax import errors
from ringfold.values.dtypes import Array, Spec
from ringfold.values.pool import allocate
from ringfold.values.tree import Structure, Tree


@dataclass(frozen=True)
class Operation:
    caller: Caller
    seat: Seat
    membership: int
    """With `seat`, what the caller had been told when a call by rank was traced."""
    kind: type[Collective]
    name: str | None
    options: tuple[Any, ...]
    structure: Structure
    rows: tuple[int, ...] | None = None
    """Of each result, where the inputs' rows are joined."""

    def __str__(self) -> str:
        return self.kind.word

    def prepared(self, avals: Sequence[Any]) -> "Prepared":
        """Raises, naming the leaf, if the call cannot be made."""
        return _prepared(self, tuple(Spec(aval.shape, aval.dtype) for aval in avals))

    def on_leaves(self, count: int, kind: type[Collective], *options: Any) -> "Operation":
        """A derivative's call, which takes a list of the leaves that have one."""
        structure = jax.tree.structure([0] * count)
        return replace(self, kind=kind, options=options, structure=structure, rows=None)


class Prepared:
    def __init__(self, operation: Operation, inputs: tuple[Spec, ...]) -> None:
        self._operation = operation
        self.inputs = inputs
        build: Any = operation.kind
        tree = Tree(inputs, operation.structure)
        self._collective: Collective = build(
            tree, operation.seat, operation.name, *operation.options
        )
        self.outputs = self._collective.results or list(inputs)
        if operation.rows is not None:
            pairs = zip(inputs, operation.rows, strict=True)
            self.outputs = [spec.row.stacked(rows) for spec, rows in pairs]

    def run(self, inputs: list[Array], outputs: list[Array]) -> str:
        """Returns the text of its error, if it had one."""
        try:
            collective, outcome = self._perform(inputs, outputs)
        except BaseException as error:
            return errors.remember(error, functools.partial(_raise, error.with_traceback(None)))
        if outcome.failure is None:
            return ""
        deliver: Any = functools.partial(self._operation.caller.deliver, collective.label, outcome)
        return errors.remember(outcome.error(collective.label), deliver)

    def run_eagerly(self, inputs: list[Array]) -> list[Array]:
        outputs = list(map(allocate, self.outputs))
        collective, outcome = self._perform(inputs, outputs)
        self._operation.caller.deliver(collective.label, outcome)
        return outputs

    def _perform(self, inputs: list[Array], outputs: list[Array]) -> tuple[Collective, Outcome]:
        operation, collective = self._operation, self._collective
        told, caller = operation.caller.told, operation.caller
        membership = told.membership
        if collective.by_rank and (seat := caller.seat_in(told)) != operation.seat:
            membership = operation.membership
            collective = OutOfDate(
                f"{collective.label}, compiled for rank {operation.seat.rank} of "
                f"{operation.seat.size} and run as rank {seat.rank} of {seat.size}: "
                "call the jitted function's clear_cache()"
            )
        return collective, caller.run_jitted(_PlacedCall(collective, inputs, outputs, membership))


class _PlacedCall(Call):
    """Its results go straight into the program's buffers."""

    __slots__ = ("_buffers", "_misfit")

    def __init__(
        self, collective: Collective, inputs: list[Array], buffers: list[Array], told: int
    ) -> None:
        super().__init__(collective, [], None, told)
        self.inputs, self._buffers = inputs, buffers
        self._misfit: list[Spec] | None = None

    def arrays(self, results: list[Spec] | None) -> list[Any]:
        if results is None:
            for buffer in self._buffers:
                buffer.fill(0)
            return self.inputs
        if self.collective.rows_vary:
            fits = [spec.shape for spec in results] == [buffer.shape for buffer in self._buffers]
            self._misfit = None if fits else results
        return super().arrays(results) if self._misfit else self.inputs + self._buffers

    def value(self) -> None:
        if self._misfit:
            shapes = ", ".join(map(str, self._misfit))
            raise ValueError(f"inside jit, all workers must join as many rows, but got {shapes}")


def views(buffers: Sequence[memoryview], specs: Sequence[Spec]) -> list[Array]:
    return [np.ndarray(s.shape, s.dtype, buffer) for buffer, s in zip(buffers, specs, strict=True)]


def _raise(error: BaseException) -> NoReturn:
    raise error


_prepared = functools.lru_cache(maxsize=256)(Prepared)
