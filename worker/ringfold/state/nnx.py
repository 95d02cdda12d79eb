"""Flax NNX's models and optimizers are pytrees too, but a script changes them in place.

Flax is not imported here, since a script that has such a model has imported it.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ringfold.state.buffers import Buffers, Values


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def filled_in_place(own: Any, new: Any) -> Any:
    """Returns `new`, but with the NNX objects of `own`, which have taken on its values."""
    if (nnx := _nnx()) is None:
        return new

    def is_object(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    def filled(target: Any, source: Any) -> Any:
        if isinstance(target, nnx.Variable):
            target.set_raw_value(source.get_raw_value())
        elif is_object(target):
            nnx.update(target, nnx.state(source))
        return target if is_object(target) else source

    return sys.modules["jax"].tree.map(filled, own, new, is_leaf=is_object)


def local_leaves(value: Any) -> list[bool]:
    """For each leaf, whether a forward pass changes it on this worker alone."""
    if (nnx := _nnx()) is None:
        return []
    kinds = nnx.BatchStat, nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.metrics.MetricState
    tree = sys.modules["jax"].tree

    def marked(node: Any) -> Any:
        return tree.map(lambda _: isinstance(node, kinds), node)

    return list(tree.leaves(tree.map(marked, value, is_leaf=_is_variable)))


class Variables(Buffers):
    """Those of one kind in the tree that `value` returns. Its buffers are its `BatchStat`s."""

    def __init__(self, value: Callable[[], Any], kind: str) -> None:
        self._value, self._kind = value, kind
        self._has_any = _nnx() is not None and bool(self._find())
        """A tree that has none is never walked again."""

    def current(self) -> Values:
        return {name: each.get_raw_value() for name, each in self._variables().items()}

    def copies(self) -> Values:
        """The script may donate the originals."""
        return {name: value.copy() for name, value in self.current().items()}

    def write(self, values: Values) -> None:
        for name, variable in self._variables().items() if values else ():
            variable.set_raw_value(values[name])

    def fill(self, number: int) -> None:
        if current := self.current():
            self.write(_jitted_fill()(current, np.uint32(number)))

    def _variables(self) -> dict[str, Any]:
        return self._find() if self._has_any else {}

    def _find(self) -> dict[str, Any]:
        nodes = sys.modules["jax"].tree.leaves(self._value(), is_leaf=_is_variable)
        kind = getattr(_nnx(), self._kind)
        return {f"{self._kind} {i}": node for i, node in enumerate(nodes) if isinstance(node, kind)}


def _is_variable(node: Any) -> bool:
    return isinstance(node, _nnx().Variable)


@functools.cache
def _jitted_fill() -> Any:
    """The results depend on the arrays, and so keep their devices."""
    return sys.modules["jax"].jit(lambda arrays, n: {k: a * 0 + n for k, a in arrays.items()})
