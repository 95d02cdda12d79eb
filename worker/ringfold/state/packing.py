"""Nested values as JSON and a list of arrays, so that nothing is ever unpickled.

A manifest's first line has the arrays' dtypes and shapes, and its second the items' names. Each
further line is one item's value, which refers to the arrays by number.
"""

import collections
import functools
import json
import mmap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ringfold.values import objects
from ringfold.values.dtypes import Array, Spec, bytes_of, dtype_named
from ringfold.values.parts import Part
from ringfold.values.pool import allocate
from ringfold.values.portable import host_array

Decode = Callable[[Any], Any]

NOT_SHARDED = (
    "each worker of a replica had values of its own in it, but it is no sharded array. So the "
    "checkpoint resumes only with the sharding that it was saved with"
)


@dataclass(frozen=True)
class Named:
    """An array that goes into checkpoints under this name, and not under its path.

    Whoever loads it must copy it or keep it as it is, since it arrives in the pool's memory.
    """

    name: str
    value: Any
    part: Part | None = None
    is_immutable: bool = False


class Heading(NamedTuple):
    is_tensor: bool
    dtype: str
    shape: Sequence[int]
    is_pooled: bool = False
    name: str = ""

    @property
    def spec(self) -> Spec:
        return Spec(tuple(self.shape), dtype_named(self.dtype))

    @property
    def layout(self) -> Hashable:
        """Equal if the memory of one can serve the other."""
        return self.is_tensor, self.dtype, tuple(self.shape), self.is_pooled


@dataclass(frozen=True)
class Leaf:
    """One array of a state. A tensor stays on its device until it is fetched."""

    heading: Heading
    value: Any
    is_shared: bool = True
    """Whether training may change the memory that `fetch` returns."""
    part: Part | None = None
    whole: Any = None
    """The DTensor of which it is a shard."""

    @classmethod
    def of(cls, array: Array) -> "Leaf":
        return cls(Heading(False, array.dtype.name, array.shape), array)

    def fetch(self) -> Array:
        return host_array(self.value)


class Whole(Protocol):
    """An array of a checkpoint that was sharded in another way than this worker's state is."""

    @property
    def heading(self) -> Heading: ...

    @property
    def differs_by_shard(self) -> bool:
        """Whether each worker had values of its own in it, though it was not sharded."""

    def read(self, part: Part | None) -> Array:
        """With None, all of it."""


@dataclass
class Packed:
    manifest: bytes = b""
    leaves: list[Leaf] = field(default_factory=list)
    by_path: dict[str, Leaf] = field(default_factory=dict)
    """It has tied ones under each of their paths."""
    numbers: dict[Hashable, int] = field(default_factory=dict)

    def add(self, leaf: Leaf, path: str, tie: Hashable = None) -> int:
        """Returns its number. Leaves with the same `tie`, other than None, are stored once."""
        self.by_path[path] = leaf
        if tie is None or tie not in self.numbers:
            self.numbers[tie] = len(self.leaves)
            self.leaves.append(leaf)
        return self.numbers[tie]

    def exchange(self, number: int, leaf: Leaf) -> None:
        earlier, self.leaves[number] = self.leaves[number], leaf
        self.by_path |= {path: leaf for path, each in self.by_path.items() if each is earlier}

    @functools.cached_property
    def arrays(self) -> list[Array]:
        return [leaf.fetch() for leaf in self.leaves]

    def by_name(self) -> dict[str, Leaf]:
        """Two paths can print alike, and then the later ones get a number."""
        named, seen = {}, collections.Counter[str]()
        for leaf in self.leaves:
            seen[name := leaf.heading.name] += 1
            named[name if seen[name] == 1 else f"{name} #{seen[name]}"] = leaf
        return named


@dataclass(frozen=True)
class Incoming:
    """Fill `arrays`, and then `values` returns each item's."""

    manifest: bytes
    arrays: list[Array]
    values: Callable[[], dict[str, Any]]


class Codec:
    """For plain values and NumPy's arrays. A subclass adds a framework's."""

    def __init__(self) -> None:
        self._reserved: dict[Hashable, list[tuple[Any, Array]]] = {}

    def reserve(self, headings: Iterable[Heading]) -> None:
        """For the next `allocate`. New memory takes longer to fault in than to fill."""
        for heading in headings:
            value, array = self.empty(heading)
            bytes_of(array)[:: mmap.PAGESIZE] = 0
            self._reserved.setdefault(heading.layout, []).append((value, array))

    def pack(self, values: Mapping[str, Any]) -> Packed:
        packed = Packed()

        def encode(value: Any, path: str) -> Any:
            if isinstance(value, Named):
                return self.encode(value, path, packed, is_pooled=True)
            return self.encode(Named(path, value), path, packed, is_pooled=False)

        lines = [objects.encode(value, name, encode) for name, value in values.items()]
        headings = [leaf.heading for leaf in packed.leaves]
        packed.manifest = manifest_of(headings, dict(zip(values, lines, strict=True)))
        return packed

    def allocate(self, manifest: bytes, own: Mapping[str, Leaf]) -> Incoming:
        """An array arrives in the memory of the leaf in `own` that has its name, if it fits."""

        def target(heading: Heading) -> tuple[Any, Array]:
            leaf = unused.pop(heading.name, None)
            if leaf is not None and leaf.is_shared and leaf.heading.spec == heading.spec:
                return leaf.value, leaf.fetch()
            return each.pop() if (each := reserved.get(heading.layout)) else self.empty(heading)

        def values() -> dict[str, Any]:
            return values_in(manifest, self.decoder([value for value, _ in targets]))

        unused, reserved, self._reserved = dict(own), self._reserved, {}
        targets = list(map(target, headings_in(manifest)))
        return Incoming(manifest, [array for _, array in targets], values)

    def encode(self, named: Named, path: str, packed: Packed, *, is_pooled: bool) -> Any:
        if not isinstance(named.value, np.ndarray):
            raise TypeError(f"a {type(named.value).__name__} cannot be sent")
        array = host_array(named.value)
        heading = Heading(False, array.dtype.name, array.shape, is_pooled, named.name)
        return ["array", packed.add(Leaf(heading, array, not named.is_immutable, named.part), path)]

    def empty(self, heading: Heading) -> tuple[Any, Array]:
        """A value to receive into, and its memory."""
        spec = heading.spec
        array = allocate(spec) if heading.is_pooled else np.empty(spec.shape, spec.dtype)
        return array, array

    def decoder(self, received: Sequence[Any]) -> Decode:
        """The function undoes `encode`."""
        return lambda encoded: received[encoded[1]]

    def resharder(self, wholes: Sequence[Whole], own: Packed) -> Decode:
        """As `decoder`. A `Named` array stays a `Whole`, of which its item reads a part."""

        def decode(encoded: Any) -> Any:
            whole = wholes[encoded[1]]
            return whole if whole.heading.is_pooled else whole.read(None)

        return decode


def manifest_of(headings: Sequence[Any], items: Mapping[str, bytes]) -> bytes:
    tables = (json.dumps(each).encode() for each in (headings, list(items)))
    return b"\n".join([*tables, *items.values()])


def headings_in(manifest: bytes) -> list[Heading]:
    return [Heading(*heading) for heading in json.loads(manifest.partition(b"\n")[0])]


def values_in(manifest: bytes, decode: Decode) -> dict[str, Any]:
    _, names, *lines = manifest.split(b"\n")
    pairs = zip(json.loads(names), lines, strict=True)
    return {name: objects.decode(line, decode) for name, line in pairs}
