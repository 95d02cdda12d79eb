"""Trees of Python's own containers, taken apart just as JAX would, in a process without JAX."""

import collections
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


class NotPlain(Exception):
    """Only JAX can say what to make of this value."""


@dataclass(frozen=True)
class PlainTreeDef:
    """It has those methods of JAX's `PyTreeDef` that Ringfold uses."""

    container: Any = None
    """None for a leaf."""
    keys: tuple[Any, ...] = ()
    parts: tuple["PlainTreeDef", ...] = ()
    num_leaves: int = 1

    def node_data(self) -> tuple[type, Any] | None:
        return None if self.container is None else (self.container, self.keys)

    def children(self) -> list["PlainTreeDef"]:
        return list(self.parts)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return self._rebuilt(iter(leaves))

    def paths(self) -> Iterator[list[Any]]:
        """For each leaf, the steps to it: a key in a list of its own, or else an attribute."""
        if self.container is None:
            yield []
        fields = getattr(self.container, "_fields", None)
        steps = fields or ([key] for key in self.keys or range(len(self.parts)))
        for step, part in zip(steps, self.parts, strict=True):
            yield from ([step, *rest] for rest in part.paths())

    def _rebuilt(self, leaves: Iterator[Any]) -> Any:
        container = self.container
        if container is None:
            return next(leaves)
        items = [next(leaves) if part is _LEAF else part._rebuilt(leaves) for part in self.parts]
        if container in (list, tuple):
            return container(items)
        if container in (dict, collections.OrderedDict):
            return container(zip(self.keys, items, strict=True))
        return container(*items)


_LEAF = PlainTreeDef()
_NUMBERS = (bool, int, float, complex)


def flatten(value: Any) -> tuple[list[Any], PlainTreeDef]:
    leaves: list[Any] = []
    return leaves, _walk(value, leaves)


def _walk(value: Any, leaves: list[Any]) -> PlainTreeDef:
    container, first = type(value), len(leaves)
    keys: tuple[Any, ...] = ()
    if container in _NUMBERS or (hasattr(value, "dtype") and not isinstance(value, tuple)):
        leaves.append(value)
        return _LEAF
    if container in (dict, collections.OrderedDict):
        try:
            keys = tuple(sorted(value) if container is dict else value)
        except TypeError:
            raise NotPlain from None
        value = [value[key] for key in keys]
    elif value is None:
        value = ()
    elif container not in (list, tuple) and not (
        isinstance(value, tuple) and hasattr(value, "_fields")
    ):
        raise NotPlain
    if set(map(type, value)) == {np.ndarray}:
        leaves += value
        parts = (_LEAF,) * len(value)
    else:
        parts = tuple(_walk(item, leaves) for item in value)
    return PlainTreeDef(container, keys, parts, len(leaves) - first)
