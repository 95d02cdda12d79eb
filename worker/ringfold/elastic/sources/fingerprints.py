"""A digest of a batch, which is the same in every process that has read the same data."""

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from ringfold.values.dtypes import bytes_of
from ringfold.values.portable import host_array

_PLAIN = str, bytes, numbers.Number, type(None)


def fingerprint(batch: Any) -> int:
    """Never 0. Of an object that is no array, container or plain value, only its type counts."""
    hashed = xxhash.xxh3_64()
    for chunk in _chunks(batch):
        hashed.update(chunk)
    return hashed.intdigest() >> 1 or 1


def _chunks(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, Mapping):
        yield from _chunks(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        if set(map(type, value)) <= {int, float, str}:  # Such as a text's tokens.
            yield ascii(value).encode()
        else:
            yield from (chunk for each in value for chunk in _chunks(each))
    elif isinstance(value, _PLAIN):
        yield value if isinstance(value, bytes) else ascii(value).encode()
    elif dataclasses.is_dataclass(value):
        yield from _chunks([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        yield from _chunks_of_array(value)
    else:
        yield type(value).__name__.encode()


def _chunks_of_array(value: Any) -> Iterator[bytes | memoryview]:
    try:
        yield bytes_of(host_array(value)).data
    except TypeError:  # It is an image, a table or an array of strings, or else it is sparse.
        if not hasattr(value, "layout"):
            array = np.asarray(value, order="C")
            yield from _chunks(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
