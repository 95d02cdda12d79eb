"""`Elastic.mean` inside a compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ringfold.api.group import Group
from ringfold.jax.collectives import all_reduce
from ringfold.values.dtypes import FLOAT0
from ringfold.values.tree import flatten, unflatten


def weighted_mean(
    x: Any, weight: Any, group: Group, own_weight: Callable[[], float], compress: str | None
) -> Any:
    """`own_weight` is asked each time that the program runs, since one program serves many steps.

    The total of the weights comes with the sum, so a lost worker needs no correction afterwards.
    """
    dtype = jax.dtypes.canonicalize_dtype(float)
    own = jax.pure_callback(
        lambda: np.asarray(own_weight(), dtype), jax.ShapeDtypeStruct((), dtype)
    )
    if weight is not None:
        own = jnp.where(own > 0, jax.lax.stop_gradient(jnp.asarray(weight, dtype)), 0)
    leaves, structure = flatten(x)
    given = {
        i: jnp.asarray(leaf)
        for i, leaf in enumerate(leaves)
        if getattr(leaf, "dtype", None) != FLOAT0
    }
    terms = {index: _term(leaf, own) for index, leaf in given.items()}
    if compress is None:
        sums, total = all_reduce((terms, own), group, "mean", name="Elastic")
    else:
        total = all_reduce(own, group, "mean", name="Elastic")
        sums = all_reduce(terms, group, "mean", compress=compress, name="Elastic")
    for index, leaf in given.items():
        leaves[index] = (sums[index] / jnp.where(total > 0, total, 1)).astype(leaf.dtype)
    return unflatten(structure, leaves)


def _term(leaf: Any, weight: Any) -> Any:
    """What has no weight must not count even if it is NaN. Only float16 could overflow."""
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise TypeError(f"mean is for floats, not {leaf.dtype}")
    carrier = jnp.float32 if leaf.dtype == jnp.float16 else leaf.dtype
    return jnp.where(weight > 0, leaf * weight, 0).astype(carrier)
