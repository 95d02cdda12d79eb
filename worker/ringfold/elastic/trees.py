"""`ringfold.Elastic`, for JAX, NumPy and any pytree."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from ringfold.api.group import Group
from ringfold.elastic.attaching import jax_replica
from ringfold.elastic.base import BaseElastic
from ringfold.elastic.local.settings import Local
from ringfold.elastic.local.trees import TreeParameters
from ringfold.elastic.seeds import numpy_seed
from ringfold.elastic.trainee import Trainee
from ringfold.state.nnx import Variables, watch_other_streams
from ringfold.state.store import Location
from ringfold.state.trees import TreeState

T = TypeVar("T")


class TreeTrainee(Trainee):
    def __init__(self, value: Any, key: Hashable = None) -> None:
        self._key = key
        self._parameters: TreeParameters | None = None
        self.state = state = TreeState(value)
        self.registry, self.specs, self.default_seed = state.registry, state.specs, numpy_seed()
        self.buffers = Variables(lambda: state.value, "BatchStat")
        self._counts = Variables(lambda: state.value, "RngCount")

    def seed(self, seed: int) -> None:
        """An NNX stream folds its count into its key, so another count gives other numbers."""
        super().seed(seed)
        self._counts.fill(seed)

    @contextlib.contextmanager
    def keeping_generators(self) -> Iterator[None]:
        counts = self._counts.copies()
        with super().keeping_generators():
            yield
        self._counts.write(counts)

    def train_apart(self, *, extrapolates: bool) -> TreeParameters:
        self._parameters = TreeParameters(self.state, self._key, extrapolates=extrapolates)
        return self._parameters

    def read(self) -> Any:
        self.state.unseen.clear()
        return self.state.value

    def check_is_merged_state(self, *, is_updated: bool) -> None:
        """A script that went on with arrays of its own would undo every merge."""
        merged = self._parameters
        if merged and merged.are_unseen and (is_updated or merged.are_earlier_ones_held):
            raise RuntimeError(
                "this step has not read elastic.state, so it has trained a model that is never "
                "merged. Read elastic.state afresh at the start of every step, and after map()"
            )

    @contextlib.contextmanager
    def evaluating(self, function: Callable[[Any], T]) -> Iterator[Callable[[Any], T]]:
        """That the function reads the state does not renew the arrays that the step holds."""
        merged, unseen, was_called = self._parameters, set[int](), False

        def noted(batch: Any) -> T:
            nonlocal was_called
            was_called = True
            unseen.update(self.state.unseen)
            return function(batch)

        yield noted
        if was_called and merged and merged.are_unseen and merged.are_earlier_ones_held:
            raise RuntimeError(
                "the function of map() has not read elastic.state, so any model that it has seen "
                "is this worker's own from before the merge. Read elastic.state inside the function"
            )
        self.state.unseen |= unseen

    def stopping_schedules(self) -> contextlib.AbstractContextManager[None]:
        """optax's schedules go by its counts, which this step's update puts forward again."""
        if self._parameters is not None:
            self._parameters.count_one_update_less()
        return contextlib.nullcontext()

    def read_only_parts(self) -> Mapping[str, Any]:
        return self.state.read_only_parts()

    def watch(self, where: str) -> Callable[[], None]:
        verify_state, verify_streams = super().watch(where), watch_other_streams(self.state.value)

        def verify() -> None:
            verify_state()
            verify_streams()

        return verify

    def mark(self) -> None:
        self.state.mark()

    def at_mark(self, *, may_be_updated: bool) -> contextlib.AbstractContextManager[bool]:
        return self.state.at_mark()


class Elastic(BaseElastic):
    """A training loop that is written as for one process, and survives kills, joins and SIGTERM.

    Args:
        state: All that training changes, such as parameters and the optimizer's state.
        group: By default it attaches, with `min_workers=1`, or runs alone if it has no coordinator.
        checkpoints: A folder or an fsspec URL. A new run resumes from the founders' newest.
        checkpoint_every: In seconds.
        compress: "bf16" or "int8", for what is averaged or merged. Merges also take "int4".
        local: With it, each worker trains on by itself, and they merge now and then.
        parameters: The key of the part of `state` that is merged. By default all its floats are.
    """

    def __init__(
        self,
        state: Any,
        *,
        group: Group | None = None,
        checkpoints: Location | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
        local: Local | None = None,
        parameters: Hashable = None,
    ) -> None:
        self._trainee = TreeTrainee(state, parameters)
        options = group, checkpoints, checkpoint_every, compress, local
        super().__init__(self._trainee, jax_replica, *options)

    @property
    def state(self) -> Any:
        """Assign each step's new state to it."""
        return self._trainee.read()

    @state.setter
    def state(self, value: Any) -> None:
        self._trainee.state.value = value

    def map(self, fn: Callable[[Any], T], source: Any) -> list[T]:
        with self._trainee.evaluating(fn) as function:
            return super().map(function, source)
