"""The calls that a training loop makes. None of them raises when a peer is lost."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ringfold.api.group import Group, attachment_of
from ringfold.api.handles import Started
from ringfold.collectives.requests import RankAndSize
from ringfold.collectives.training import FromFirst, SiblingsReduce, StepReduce
from ringfold.elastic.shares import Members, Split, Weights, correction
from ringfold.member.dispatcher import RequestFields
from ringfold.values import objects
from ringfold.values.dtypes import Array, Dtype, family
from ringfold.values.tree import Tree, flatten
from ringfold_protos.protocol.plan import Plan

Pending = Callable[[], tuple[Any, Members]]
"""Waits for a call, and returns its result and who took part."""


class Exchange:
    def __init__(self, group: Group, split: Split, compress: str | None) -> None:
        self.members: Members = ()
        """Those of the last of these calls to finish, which are the same on every worker."""
        self.rank = 0
        self._dispatcher = attachment_of(group).dispatcher
        self._split = split
        self._mean: RequestFields = (StepReduce, "mean", "auto", compress)
        self._epoch = 0

    def poll(self, name: str, row: Sequence[float]) -> tuple[Array, bool]:
        """Every worker's row, by rank and index, and whether a `sync` is called for."""
        answers = self._dispatcher.poll(name, row)
        self._note(self._dispatcher.plan)
        return answers

    def weigh(self, weight: float) -> Weights:
        table = self.poll("weights", [weight])[0][..., 0]
        replica = self._dispatcher.plan.rank_and_index(self._dispatcher.id)
        weights = table.mean(1) if self._split.parts > 1 else table[:, replica[1]]
        return Weights(dict(zip(self.members, weights.tolist(), strict=True)), weight)

    def mean(self, x: Any, weights: Weights) -> Any:
        weights, size = weights.among(self.members), len(self.members)
        call = self._dispatcher.prepare(self._mean, x, None, "mean")
        if (factor := weights.factor(size)) != 1:
            call.arrays[: len(call.inputs)] = [_scaled(array, factor) for array in call.inputs]
        value, outcome = self._dispatcher.run_call(call)
        scale = correction([weights], size, self._note(outcome.plan))
        if scale == 1 and self._split.parts == 1:
            return value
        arrays = [_scaled(array, scale) for array in call.outputs or ()]
        if self._split.parts > 1:
            arrays = self._start((SiblingsReduce, "mean"), arrays, "mean")()[0]
        return call.prepared.tree.from_host(arrays, call.leaves)

    def start_mean(self, x: Any, name: str) -> Pending:
        """A plain one. Its caller does the scaling."""
        return self._start(self._mean, x, name)

    def start_union(self, flags: Any, name: str) -> Pending:
        return self._start((StepReduce, "or"), flags, name)

    def start_broadcast(self, x: Any, name: str) -> Pending:
        return self._start((FromFirst,), x, name)

    def from_first(self, value: Any) -> Any:
        """Rank 0's plain Python value, whoever has that rank by then."""
        text = objects.encode(value, "the value")
        longest = int(self.poll("lengths", [len(text)])[0].max())
        padded = np.frombuffer(text.ljust(longest), np.uint8)
        return objects.decode(self.start_broadcast(padded, "value")()[0].tobytes())

    def compile_mean(self, x: Any) -> None:
        """Compiles the kernels for such a value, and sends nothing."""
        StepReduce(*self._mean[1:]).compile(Tree(*flatten(x)), RankAndSize(0, 1))

    def compile_step(self, dtypes: Iterable[Dtype]) -> None:
        """Compiles what a step of such a state is likely to need, with a mean of its loss."""
        floats = {np.float32, np.float64, *(each for each in dtypes if family(each) == "float")}
        self.compile_mean([np.zeros(1, dtype) for dtype in floats])
        StepReduce("or").compile(Tree(*flatten(np.zeros(1, np.uint8))), RankAndSize(0, 1))

    def _start(self, fields: RequestFields, x: Any, name: str) -> Pending:
        dispatcher = self._dispatcher
        started = Started(*dispatcher.start_call(dispatcher.prepare(fields, x, None, name)))
        return lambda: (started.value(), self._note(started.completion.result()[1].plan))

    def _note(self, plan: Plan | None) -> Members:
        assert plan is not None
        members = tuple(member.id for member in plan.counterparts(self._dispatcher.id))
        if plan.epoch > self._epoch:
            self.members, self._epoch = members, plan.epoch
            self.rank = members.index(self._dispatcher.id)
        return members


def checked_weight(weight: Any) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"a weight must be one number, not {weight!r:.60}") from None
    if not 0 <= number < math.inf:
        raise ValueError(f"a weight must be finite and not negative, but is {number}")
    return number


def _scaled(array: Array, factor: float) -> Array:
    """What has no weight must not count even if it is NaN, as a mean over no tokens is."""
    result = np.zeros_like(array)
    if factor:
        wide = np.float32 if array.itemsize < 4 else array.dtype
        np.multiply(array, factor, out=result, dtype=wide, casting="unsafe")
    return result
