"""`ringfold.Elastic`, for JAX, NumPy and any pytree."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ringfold.api.group import Group
from ringfold.elastic.attaching import jax_replica
from ringfold.elastic.base import BaseElastic
from ringfold.elastic.seeds import numpy_seed
from ringfold.elastic.trainee import Trainee
from ringfold.state.nnx import Variables, watch_other_streams
from ringfold.state.store import Location
from ringfold.state.trees import TreeState


class TreeTrainee(Trainee):
    def __init__(self, value: Any) -> None:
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
        compress: "bf16" or "int8", for what is averaged.
    """

    def __init__(
        self,
        state: Any,
        *,
        group: Group | None = None,
        checkpoints: Location | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
    ) -> None:
        self._trainee = TreeTrainee(state)
        options = group, checkpoints, checkpoint_every, compress
        super().__init__(self._trainee, jax_replica, *options)

    @property
    def state(self) -> Any:
        """Assign each step's new state to it."""
        return self._trainee.state.value

    @state.setter
    def state(self, value: Any) -> None:
        self._trainee.state.value = value
