"""Cuts a model into fragments, each of which has an equal part of every array.

An element's fragment thus follows from its array's shape alone. So it is the same for a parameter
and for its gradient, wherever a script keeps that.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ringfold.values.dtypes import Array

Index = tuple[Any, ...]
"""It gives a view, of NumPy's arrays and of torch's."""


def index_of(shape: Sequence[int], fragment: int, count: int) -> Index | None:
    """A range of the longest axis, or None if the fragment has no part of such an array."""
    axis, extent = _longest_axis(shape)
    start, stop = extent * fragment // count, extent * (fragment + 1) // count
    if start == stop or 0 in shape:
        return None
    return (*[slice(None)] * axis, slice(start, stop)) if shape else (...,)


def per_element(shape: Sequence[int], by_fragment: Array) -> Array:
    """Each element's fragment's value, in an array that broadcasts to `shape`."""
    axis, extent = _longest_axis(shape)
    bounds = extent * np.arange(len(by_fragment) + 1) // len(by_fragment)
    values = np.repeat(by_fragment, np.diff(bounds))
    return values.reshape([extent if each == axis else 1 for each in range(len(shape))])


def due_after(step: int, steps: int, count: int) -> list[int]:
    """Those whose turn it is once `step` steps are done. Each has one in every `steps`."""
    return [each for each in range(count) if (step - (each + 1) * steps // count) % steps == 0]


def _longest_axis(shape: Sequence[int]) -> tuple[int, int]:
    return max(enumerate(shape), key=lambda pair: pair[1], default=(0, 1))
