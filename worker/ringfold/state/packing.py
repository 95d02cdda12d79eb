"""Nested values as JSON and a list of arrays, so that nothing is ever unpickled.

A manifest's first line has the arrays' dtypes and shapes, and its second the items' names. Each
further line is one item's value, which refers to the arrays by number.
"""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ringfold.values import objects
from ringfold.values.dtypes import Array, Spec, dtype_named
from ringfold.values.pool import allocate
from ringfold.values.portable import host_array


@dataclass(frozen=True)
class Named:
    """An array that goes into checkpoints under this name, and not under its path.

    Whoever loads it must copy it or keep it as it is, since it arrives in the pool's memory.
    """

    name: str
    value: Any


class Heading(NamedTuple):
    is_tensor: bool
    dtype: str
    shape: Sequence[int]
    is_pooled: bool = False


@dataclass
class Packed:
    manifest: bytes = b""
    arrays: list[Array] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    headings: list[Heading] = field(default_factory=list)
    leaves: dict[str, Array] = field(default_factory=dict)
    """Every array by its path, and tied ones under each of theirs."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The name at each path that holds a `Named`."""
    numbers: dict[Hashable, int] = field(default_factory=dict)

    def add(self, array: Array, path: str, heading: Heading, tie: Hashable = None) -> int:
        """Returns its number. Arrays with the same `tie`, other than None, are stored once."""
        self.leaves[path] = array
        if tie is None or tie not in self.numbers:
            self.numbers[tie] = len(self.arrays)
            self.arrays.append(array)
            self.names.append(self.name_at(path))
            self.headings.append(heading)
        return self.numbers[tie]

    def name_at(self, path: str) -> str:
        return self.aliases.get(path, path)

    def by_name(self) -> dict[str, Array]:
        """Two paths can print alike, and then every name gets its number."""
        names = self.names
        if len(set(names)) < len(names):
            names = [f"{name} #{number}" for number, name in enumerate(names)]
        return dict(zip(names, self.arrays, strict=True))


@dataclass(frozen=True)
class Incoming:
    """Fill `arrays`, and then `values` returns each item's."""

    manifest: bytes
    arrays: list[Array]
    values: Callable[[], dict[str, Any]]


class Codec:
    """For plain values and NumPy's arrays. A subclass adds a framework's."""

    def pack(self, values: Mapping[str, Any]) -> Packed:
        packed = Packed()

        def encode(value: Any, path: str) -> Any:
            if isinstance(value, Named):
                packed.aliases[path] = value.name
                return self.encode(value.value, path, packed, is_pooled=True)
            return self.encode(value, path, packed, is_pooled=False)

        lines = [objects.encode(value, name, encode) for name, value in values.items()]
        packed.manifest = manifest_of(packed.headings, dict(zip(values, lines, strict=True)))
        return packed

    def allocate(self, manifest: bytes) -> Incoming:
        headings, names, *lines = manifest.split(b"\n")
        empties = [self.empty(Heading(*heading)) for heading in json.loads(headings)]

        def values() -> dict[str, Any]:
            decode = self.decoder([value for value, _ in empties])
            pairs = zip(json.loads(names), lines, strict=True)
            return {name: objects.decode(line, decode) for name, line in pairs}

        return Incoming(manifest, [array for _, array in empties], values)

    def encode(self, value: Any, path: str, packed: Packed, *, is_pooled: bool) -> Any:
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a {type(value).__name__} cannot be sent")
        array = host_array(value)
        heading = Heading(False, array.dtype.name, array.shape, is_pooled)
        return ["array", packed.add(array, path, heading)]

    def empty(self, heading: Heading) -> tuple[Any, Array]:
        """A value to receive into, and its memory."""
        spec = Spec(tuple(heading.shape), dtype_named(heading.dtype))
        array = allocate(spec) if heading.is_pooled else np.empty(spec.shape, spec.dtype)
        return array, array

    def decoder(self, received: Sequence[Any]) -> Callable[[Any], Any]:
        """The function undoes `encode`."""
        return lambda encoded: received[encoded[1]]


def manifest_of(headings: Sequence[Any], items: Mapping[str, bytes]) -> bytes:
    tables = (json.dumps(each).encode() for each in (headings, list(items)))
    return b"\n".join([*tables, *items.values()])
