"""`Reducer`, a reduction that the user defines."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ringfold.fold.ops import CustomOp


class Reducer(CustomOp):
    """A reduction given by a JAX function, to pass as `op`.

    `fn(a, b)` must be associative, commutative and elementwise. `finish(total, count)` runs once
    on each finished element. Both see floats of under 32 bits as float32. `name` becomes the
    `op_name` of their XLA instructions.
    """

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        *,
        name: str | None = None,
        finish: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        if not callable(fn) or not (finish is None or callable(finish)):
            raise TypeError("a Reducer's fn and finish must be functions")
        if not isinstance(name, str | None):
            raise TypeError(f"a Reducer's name must be a string, not {type(name).__name__}")
        super().__init__(fn, name, finish)

    @property
    def name(self) -> str | None:
        return self._name

    def hlo(self, dtype: DTypeLike) -> str:
        """The optimized HLO of the kernel that runs this reducer on two arrays of `dtype`."""
        from ringfold.fold.compiling import hlo_of

        return hlo_of(self, np.dtype(dtype))

    def __repr__(self) -> str:
        return f"Reducer({getattr(self._fn, '__name__', 'fn')}, name={self._name!r})"
