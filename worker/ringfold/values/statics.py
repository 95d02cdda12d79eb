"""The leaves of a module that are settings, such as an activation function, and not data.

They move into the tree's structure. So workers compare them, and each keeps its own.
"""

import enum
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_CONTAINERS_MODULES = ("builtins", "collections")


@dataclass(frozen=True)
class Static:
    kind: type
    value: Any

    def __str__(self) -> str:
        value = self.value
        if isinstance(value, functools.partial):
            return f"{value.func.__name__}(*{value.args}, **{value.keywords})"
        return value.__name__ if callable(value) else repr(value)


# It has no leaves, and unflattens to the bare value.
jax.tree_util.register_pytree_node(Static, lambda static: ((), static), lambda own, _: own.value)


def without_statics(leaves: list[Any], treedef: Any, *, sends_numbers: bool) -> Any:
    """The tree again, with a `Static` for each setting.

    Equinox keeps a layer's Python numbers as leaves, such as a dropout rate. Those can be copied
    from worker to worker, but summing or stacking them would break the layer.
    """

    def marked(leaf: Any, owners: tuple[type, ...]) -> Any:
        if type(leaf) in (bool, int, float, complex):
            is_static = not sends_numbers and any(map(_is_equinox_layer, owners))
        else:
            is_static = bool(owners) and _is_setting(leaf)
        return Static(type(leaf), leaf) if is_static else leaf

    return treedef.unflatten(map(marked, leaves, _owners(treedef, ())))


def _owners(treedef: Any, above: tuple[type, ...]) -> Iterator[tuple[type, ...]]:
    """For each leaf, the classes that hold it, but for Python's own containers."""
    if (node := treedef.node_data()) is None:
        yield above
        return
    is_container = node[0].__module__ in _CONTAINERS_MODULES
    for child in treedef.children():
        yield from _owners(child, above if is_container else (*above, node[0]))


def _is_setting(leaf: Any) -> bool:
    """Any other object might hold data, which must never be passed over in silence."""
    if isinstance(leaf, functools.partial):
        if any(hasattr(each, "shape") for each in jax.tree.leaves((leaf.args, leaf.keywords))):
            return False
        leaf = leaf.func
    is_function = callable(leaf) and hasattr(leaf, "__name__")
    return is_function or isinstance(leaf, str | bytes | enum.Enum | np.dtype)


def _is_equinox_layer(owner: type) -> bool:
    equinox = sys.modules.get("equinox")
    is_module = equinox is not None and issubclass(owner, equinox.Module)
    return is_module and any("__call__" in vars(base) for base in owner.__mro__)
