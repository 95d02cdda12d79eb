"""Collectives for use inside `jax.jit`, `jax.grad` and JAX's other transformations.

They keep program order, also against the group's eager calls, and are never dropped or merged.
Their gradients are those of their `jax.lax` counterparts under `pmap`.
"""

from ringfold.jax.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    average_gradients,
    broadcast,
    ppermute,
    reduce_scatter,
)
from ringfold.jax.errors import typed_errors
from ringfold.jax.expression import Expression

__all__ = [
    "Expression",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "average_gradients",
    "broadcast",
    "ppermute",
    "reduce_scatter",
    "typed_errors",
]
