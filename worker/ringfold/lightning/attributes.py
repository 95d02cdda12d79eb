"""Sees what a step does to the plain attributes of a module and of its user's callbacks.

Scripts collect outputs in lists, for a hook at the epoch's end. What is appended can be repeated on
the other workers. Any other change cannot: nothing tells a running sum from a value that is set.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

import numpy as np
from lightning.pytorch import LightningModule
from torch import Tensor

from ringfold.values import objects

Path = tuple[Any, ...]
"""An owner's number, and then the names, keys and indices that lead to a value."""

# A meter lies near the top, and is small. A data set would take long to look through.
_DEEPEST, _MOST_ITEMS = 4, 64
_LIBRARIES = "builtins", "lightning", "torch", "transformers", "numpy", "logging", "ringfold", "jax"

_LIGHTNINGS_OWN = {*vars(LightningModule()), "log", "_hparams", "_hparams_initial"} - {"_buffers"}


class Watch:
    def __init__(self, owners: Sequence[Any]) -> None:
        self._owners = owners
        self._before = {path: (value, _mark(value)) for path, value in values_in(owners)}

    def take(self) -> tuple[dict[Path, list[Any]], str]:
        """Cuts off what has been appended. It also names an attribute that changed otherwise."""
        appended, changed = {}, ""
        for path, value in values_in(self._owners):
            earlier, mark = self._before.get(path, (None, None))
            if _mark(value) == mark:
                continue
            length = 0 if mark is None or not isinstance(earlier, list) else mark[1]
            has_grown = isinstance(value, list) and (earlier is value or mark is None)
            if has_grown and len(value) >= length and can_be_sent(value[length:]):
                appended[path] = value[length:]
                del value[length:]
            else:
                changed = path[2] if path[1] == "_buffers" else path[1]
        return appended, changed


def list_at(owners: Sequence[Any], path: Path) -> list[Any]:
    """It is made if this worker's script has yet to make it."""
    holder: Any = owners
    for depth, key in enumerate(path, 1):
        made = [] if depth == len(path) else dict[Any, Any]()
        is_sequence = isinstance(holder, list | tuple)
        holder = holder[key] if is_sequence else _entries(holder).setdefault(key, made)
    return cast(list[Any], holder)


def can_be_sent(value: Any) -> bool:
    def check(leaf: Any, _: str) -> None:
        if leaf.dtype.hasobject if isinstance(leaf, np.ndarray) else not isinstance(leaf, Tensor):
            raise TypeError

    try:
        objects.encode(value, "", check)
    except (TypeError, ValueError):
        return False
    return True


def values_in(owners: Sequence[Any]) -> Iterator[tuple[Path, Any]]:
    for number, owner in enumerate(owners):
        for name, value in list(vars(owner).items()):
            if name not in _LIGHTNINGS_OWN:
                yield from _values_under((number, name), value)


def _values_under(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """A list comes before its items, so that those which `take` cuts off are not looked at."""
    if not isinstance(value, dict) or len(value) > _MOST_ITEMS:
        yield path, value
    items: Collection[tuple[Any, Any]] = ()
    if isinstance(value, list | tuple):
        items = list(enumerate(value[: _MOST_ITEMS + 1]))
    elif isinstance(value, dict) or _is_users_object(value):
        items = _entries(value).items()
    if len(path) < _DEEPEST and len(items) <= _MOST_ITEMS:
        for key, item in list(items):
            yield from _values_under((*path, key), item)


def _is_users_object(value: Any) -> bool:
    is_plain = hasattr(value, "__dict__") and not callable(value)
    return is_plain and type(value).__module__.partition(".")[0] not in _LIBRARIES


def _entries(holder: Any) -> dict[Any, Any]:
    return holder if isinstance(holder, dict) else vars(holder)


def _mark(value: Any) -> Any:
    """It differs after a change. The watch keeps the value alive, and so its id taken."""
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return id(value), hash(value.flat[: 1 << 16].tobytes())
    if isinstance(value, int | float | str):
        return repr(value), 0
    return id(value), len(value) if isinstance(value, list | set | deque | dict) else 0
