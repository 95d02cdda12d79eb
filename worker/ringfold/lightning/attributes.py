"""Sees what a step does to the plain attributes of a module and of its user's callbacks.

Scripts collect outputs in lists, for a hook at the epoch's end. What is appended can be repeated on
the other workers. Any other change cannot: nothing tells a running sum from a value that is set.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor

from ringfold.values import objects

Path = tuple[Any, ...]
"""An owner's number and an attribute's name, and then a key if that attribute is a dict."""

_LIGHTNINGS_OWN = {*vars(LightningModule()), "log", "_hparams", "_hparams_initial"} - {"_buffers"}


class Watch:
    def __init__(self, owners: Sequence[Any]) -> None:
        self._owners = owners
        self._before = {path: (value, _mark(value)) for path, value in _values(owners)}

    def take(self) -> tuple[list[tuple[Path, list[Any]]], str]:
        """Cuts off what has been appended. It also names an attribute that changed otherwise."""
        appended, changed = [], ""
        for path, value in _values(self._owners):
            earlier, mark = self._before.get(path, (None, None))
            if _mark(value) == mark:
                continue
            length = 0 if mark is None or not isinstance(earlier, list) else mark[1]
            has_grown = isinstance(value, list) and (earlier is value or mark is None)
            if has_grown and len(value) >= length and can_be_sent(value[length:]):
                appended.append((path, value[length:]))
                del value[length:]
            else:
                changed = path[2] if path[1] == "_buffers" else path[1]
        return appended, changed


def list_at(owners: Sequence[Any], path: Path) -> list[Any]:
    """It is made if this worker's script has yet to make it."""
    holder = vars(owners[path[0]])
    if len(path) > 2:
        holder = holder.setdefault(path[1], {})
    found: list[Any] = holder.setdefault(path[-1], [])
    return found


def can_be_sent(value: Any) -> bool:
    def check(leaf: Any, _: str) -> None:
        if leaf.dtype.hasobject if isinstance(leaf, np.ndarray) else not isinstance(leaf, Tensor):
            raise TypeError

    try:
        objects.encode(value, "", check)
    except (TypeError, ValueError):
        return False
    return True


def _values(owners: Sequence[Any]) -> Iterator[tuple[Path, Any]]:
    for number, owner in enumerate(owners):
        for name, value in list(vars(owner).items()):
            if name in _LIGHTNINGS_OWN:
                continue
            if isinstance(value, dict):
                yield from (((number, name, key), item) for key, item in value.items())
            else:
                yield (number, name), value


def _mark(value: Any) -> Any:
    """It differs after a change. The watch keeps the value alive, and so its id taken."""
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return id(value), hash(value.flat[: 1 << 16].tobytes())
    if isinstance(value, int | float | str):
        return repr(value), 0
    return id(value), len(value) if isinstance(value, list | set | deque) else 0
