"""Flax NNX's models and optimizers are pytrees too, but a script changes them in place.

Flax is not imported here, since a script that has such a model has imported it.
"""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ringfold.state.buffers import Buffers, Values
from ringfold.values.portable import host_array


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


def forward_leaves(value: Any) -> list[bool]:
    """For each leaf, whether it is of a kind that a forward pass changes."""
    if (nnx := _nnx()) is None:
        return []
    kinds = nnx.BatchStat, nnx.RngState, nnx.Cache, nnx.Intermediate
    tree = sys.modules["jax"].tree

    def marked(node: Any) -> Any:
        return tree.map(lambda _: isinstance(node, kinds), node)

    return list(tree.leaves(tree.map(marked, value, is_leaf=_is_variable)))


def watch_other_streams(value: Any) -> Callable[[], None]:
    """The function raises if an `Rngs` that is not in `value` has been drawn from since.

    Only those in the state are seeded for each micro-batch. Nothing leads to the others, so this
    searches the heap.
    """
    if (nnx := _nnx()) is None:
        return lambda: None
    known = set(map(id, sys.modules["jax"].tree.leaves(value, is_leaf=_is_variable)))
    found = (each for each in gc.get_referrers(nnx.RngCount) if type(each) is nnx.RngCount)
    others = [each for each in found if id(each) not in known]

    def counts() -> dict[int, bytes]:
        arrays = enumerate(each.get_raw_value() for each in others)
        return {
            index: host_array(array).tobytes() for index, array in arrays if _is_concrete(array)
        }

    def verify() -> None:
        if any(before.get(index, count) != count for index, count in counts().items()):
            raise ValueError(
                "random numbers were drawn from an nnx.Rngs that is not in the state, so they "
                "would depend on the number of workers, and come again after a resume. Put it in "
                "the state that Elastic is given"
            )

    before = counts()
    return verify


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


def _is_concrete(array: Any) -> bool:
    """JAX's caches keep the variables that it has traced with, and a script may donate others."""
    jax = sys.modules["jax"]
    is_array = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return is_array and not array.is_deleted()


def _is_variable(node: Any) -> bool:
    return isinstance(node, _nnx().Variable)


@functools.cache
def _jitted_fill() -> Any:
    """The results depend on the arrays, and so keep their devices."""
    return sys.modules["jax"].jit(lambda arrays, n: {k: a * 0 + n for k, a in arrays.items()})
