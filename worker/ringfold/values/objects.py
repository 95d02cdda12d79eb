"""Plain Python values as JSON, so that nothing is ever unpickled.

JSON's own values stand for themselves. Anything else is a list that starts with its type's name.
"""

import base64
import collections
import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ringfold.values.dtypes import dtype_named, family

_CONTAINERS: dict[str, Any] = {
    each.__name__: each
    for each in (collections.Counter, collections.OrderedDict, dict, list, tuple)
}
# Python refuses to read a long integer in decimal.
_LONGEST_DECIMAL_BITS = 64


def _refuse(value: Any, path: str = "") -> Any:
    raise TypeError(
        f"a {type(value).__name__} cannot be sent: "
        "pass None, numbers, strings, bytes, and lists and dicts of them"
    )


def encode(value: Any, root: str, encode_other: Callable[[Any, str], Any] = _refuse) -> bytes:
    """`encode_other` gets any other type and its path, and returns JSON's values or raises."""
    try:
        return json.dumps(_encoded(encode_other, value, root)).encode()
    except RecursionError:
        raise ValueError(f"{root} contains itself, or is nested too deeply") from None


def decode(data: bytes, decode_other: Callable[[Any], Any] = _refuse) -> Any:
    return _decoded(decode_other, json.loads(data))


# A closure that called itself would be a cycle, and keep a whole state until the collector ran.


def _encoded(encode_other: Callable[[Any, str], Any], value: Any, path: str) -> Any:
    if isinstance(value, np.generic) and family(value.dtype):
        return ["scalar", value.dtype.name, value.tobytes().hex()]
    if isinstance(value, int) and value.bit_length() > _LONGEST_DECIMAL_BITS:
        return ["int", hex(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    visit = functools.partial(_encoded, encode_other)
    container = next((n for n, each in _CONTAINERS.items() if isinstance(value, each)), None)
    if isinstance(value, dict):
        items = [[visit(k, path), visit(v, f"{path}[{k!r}]")] for k, v in value.items()]
        # A torch module's state dict keeps its versions in this attribute.
        return [container, items, visit(getattr(value, "_metadata", None), path)]
    if container is not None:
        return [container, [visit(item, f"{path}[{i}]") for i, item in enumerate(value)]]
    try:
        return ["other", encode_other(value, path)]
    except TypeError as error:
        raise TypeError(f"{path}: {error}") from None


def _decoded(decode_other: Callable[[Any], Any], item: Any) -> Any:
    visit = functools.partial(_decoded, decode_other)
    match item:
        case ["scalar", name, digits]:
            return np.frombuffer(bytes.fromhex(digits), dtype_named(name))[0]
        case ["int", digits]:
            return int(digits, 16)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytes", digits]:
            return base64.b64decode(digits)
        case ["other", details]:
            return decode_other(details)
        case [container, items]:
            return _CONTAINERS[container](map(visit, items))
        case [container, items, metadata]:
            mapping = _CONTAINERS[container]({visit(k): visit(v) for k, v in items})
            if metadata is not None:
                mapping._metadata = visit(metadata)
            return mapping
    return item
