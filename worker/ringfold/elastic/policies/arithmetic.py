"""Weighted sums of each framework's arrays, on their own devices.

Integers are summed as floats, and small floats as float32, in which they neither overflow nor
stall. What has no weight does not count even if it is NaN, as a mean over no tokens is.
"""

import functools
import sys
from typing import Any

import numpy as np

from ringfold.values.dtypes import Dtype, family


def is_small_float(dtype: Dtype) -> bool:
    return family(dtype) == "float" and dtype.itemsize < 4


class Arithmetic:
    """For NumPy's arrays and Python's numbers."""

    def scaled(self, leaves: list[Any], factor: float) -> list[Any]:
        """The results share no memory with the leaves."""
        return [self._wide(x) * factor if factor else self._zeros(self._wide(x)) for x in leaves]

    def added(self, totals: list[Any], leaves: list[Any], factor: float) -> list[Any]:
        """It may reuse the totals' memory."""
        for index, leaf in enumerate(leaves if factor else ()):
            totals[index] += self._wide(leaf) * factor
        return totals

    def cast(self, total: Any, dtype: Dtype) -> Any:
        return total.astype(dtype)

    def _wide(self, leaf: Any) -> Any:
        is_small = hasattr(leaf, "dtype") and is_small_float(leaf.dtype)
        return leaf.astype(np.float32) if is_small else leaf

    def _zeros(self, leaf: Any) -> Any:
        return (np.zeros_like(leaf) if hasattr(leaf, "dtype") else type(leaf)(0)) * 1.0


class TorchArithmetic(Arithmetic):
    def cast(self, total: Any, dtype: Dtype) -> Any:
        return total.to(getattr(sys.modules["torch"], dtype.name))

    def _wide(self, leaf: Any) -> Any:
        return leaf.detach().float() if leaf.element_size() < 4 else leaf.detach()

    def _zeros(self, leaf: Any) -> Any:
        return leaf.new_zeros(leaf.shape) * 1.0


class JaxArithmetic(Arithmetic):
    def scaled(self, leaves: list[Any], factor: float) -> list[Any]:
        return list(_jitted()[0](leaves, float(factor)))

    def added(self, totals: list[Any], leaves: list[Any], factor: float) -> list[Any]:
        # Otherwise JAX would dispatch, and allocate for, all of a step's micro-batches at once.
        totals[0].block_until_ready()
        return list(_jitted()[1](totals, leaves, float(factor)))


@functools.cache
def _jitted() -> tuple[Any, Any]:
    import jax
    import jax.numpy as jnp

    def scaled(leaves: list[Any], factor: Any) -> list[Any]:
        wide = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in leaves)
        return [jnp.where(factor != 0, x * factor, 0) for x in wide]

    def added(totals: list[Any], leaves: list[Any], factor: Any) -> list[Any]:
        return list(map(jnp.add, totals, scaled(leaves, factor)))

    return jax.jit(scaled), jax.jit(added, donate_argnums=0)
