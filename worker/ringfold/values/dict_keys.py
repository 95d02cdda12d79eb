"""Gives a rebuilt tree's dicts the original's keys, in the original's order.

Leaves travel in the order of the sorted keys, as JAX has it, and `1` is the same key as `True`. A
script that unpacks a result's `values()` must not notice either.
"""

import collections
from typing import Any

Keys = dict[Any, Any] | None
"""For each key of a dict, and each index that leads to one, the `Keys` of what stands there."""

_DICTS = {dict, collections.OrderedDict, collections.defaultdict}


def keys_of(value: Any) -> Keys:
    """None if it holds no dict."""
    if type(value) in _DICTS:
        return dict.fromkeys(value) | _keys_within(value, value.values())
    if type(value) is list or (isinstance(value, tuple) and _is_plain(value)):
        return _keys_within(range(len(value)), value) or None
    return None


def restore(value: Any, keys: Keys) -> Any:
    """It changes the dicts in place."""
    for key, inner in (keys or {}).items():
        if isinstance(value, dict):
            value[key] = value.pop(key)
        if inner:
            restore(value[key], inner)
    return value


def _keys_within(places: Any, items: Any) -> dict[Any, Keys]:
    if not any(issubclass(kind, dict | list | tuple) for kind in set(map(type, items))):
        return {}
    found = zip(places, map(keys_of, items), strict=True)
    return {place: keys for place, keys in found if keys}


def _is_plain(value: tuple[Any, ...]) -> bool:
    return type(value) is tuple or hasattr(value, "_fields")
