"""`ringfold.Elastic`, for JAX, NumPy and any pytree."""

from typing import Any

from ringfold.api.group import Group
from ringfold.elastic.attaching import jax_replica
from ringfold.elastic.base import BaseElastic, Folder
from ringfold.elastic.shares import Split
from ringfold.elastic.tree_state import TreeStateful


class Elastic(BaseElastic):
    """A training loop that is written as for one process, and survives kills, joins and SIGTERM.

    Args:
        state: All that training changes, such as parameters and the optimizer's state.
        group: By default it attaches, with `min_workers=1`, or runs alone if it has no coordinator.
        checkpoints: A folder. A new run resumes from the newest checkpoint that any founder has.
        checkpoint_every: In seconds.
        compress: "bf16" or "int8", for `mean`.
    """

    def __init__(
        self,
        state: Any,
        *,
        group: Group | None = None,
        checkpoints: Folder | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
    ) -> None:
        self._tree = TreeStateful(state)
        options = group, checkpoints, checkpoint_every, compress
        super().__init__(self._tree, Split(), jax_replica, *options)

    @property
    def state(self) -> Any:
        """Assign each step's new state to it."""
        return self._tree.value

    @state.setter
    def state(self, value: Any) -> None:
        self._tree.value = value
