"""A checkpoint's format, which docs/training.md gives. Later releases must open every version.

It is a safetensors file. That library takes only local paths, and copies a whole array or file into
memory, so the files are streamed here.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ringfold.state import version_1
from ringfold.state.constants import digest
from ringfold.state.packing import Leaf
from ringfold.state.store import CHUNK_BYTES, NoSuchFile, Reader, Store
from ringfold.values.dtypes import Array
from ringfold.values.parts import Part

FORMAT = "ringfold checkpoint"
VERSION = 2
MANIFEST = "<manifest>"

_LENGTH_BYTES = 8
_LONGEST_HEADER_BYTES = 100_000_000  # That is the limit of safetensors.
# Any other dtype is stored as its bytes.
_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class Damaged(Exception):
    """The file is not a checkpoint as it was written."""


class Stored(NamedTuple):
    """What a checkpoint says of one array."""

    digest: str
    part: Part | None = None
    is_frozen: bool = False


@dataclass(frozen=True)
class Contents:
    arrays: Mapping[str, Stored]
    """By name, in the manifest's order. The manifest itself is the last."""
    job: str = ""
    lineage: str = ""
    """A job's first run draws it, and each run that resumes from it keeps it."""
    lines: Sequence[str] = ()
    whole_lines: Sequence[str] = ()
    frozen_file: str = ""
    time: float = 0.0
    """When it was written, in seconds since 1970."""
    version: int = VERSION


def layout(contents: Contents, leaves: Mapping[str, Leaf]) -> tuple[bytes, list[str]]:
    """The start of the file, and the names of the leaves in the order in which they follow it."""
    text = json.dumps(asdict(contents))
    metadata = {"format": FORMAT, "version": str(contents.version), "contents": text}
    entries: dict[str, Any] = {"__metadata__": metadata | {"xxh3_128": _digest_of_text(text)}}
    specs = {name: leaf.heading.spec for name, leaf in leaves.items()}
    order, end = sorted(specs, key=lambda name: -specs[name].dtype.itemsize), 0  # For alignment.
    for name in order:
        spec, start = specs[name], end
        end, dtype = start + spec.nbytes, _DTYPES.get(spec.dtype.name)
        shape = spec.shape if dtype else [spec.nbytes]
        entries[name] = {"dtype": dtype or "U8", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header, order


class CheckpointFile:
    """Opening it reads only its header, and raises `Damaged` if the file's length is another.

    One of a later version raises `ValueError`.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.name, self._store = name, store
        with _as_damage():
            entries, start, size = self._read_header()
            metadata = entries.pop("__metadata__", {})
            if metadata.get("format") != FORMAT:
                raise Damaged("it was not written by Ringfold")
            self._metadata: dict[str, str] = metadata
            self.contents = self._parse(metadata)
            self._spans: dict[str, range] = {
                name: range(start + entry["data_offsets"][0], start + entry["data_offsets"][1])
                for name, entry in entries.items()
            }
            if start + sum(map(len, self._spans.values())) != size:
                raise Damaged("it is not as long as its header says")

    def read_manifest(self) -> bytes:
        """A file of version 1 has one digest for everything, so this reads all of that."""
        if self.contents.version == 1:
            with _as_damage():
                return self._verify_version_1()
        with _as_damage():
            manifest = np.empty(len(self._spans[MANIFEST]), np.uint8)
        self.fill({MANIFEST: manifest})
        return manifest.tobytes()

    def fill(self, arrays: Mapping[str, Array]) -> None:
        with _as_damage(), self._store.reading(self.name) as reader:
            for name in sorted(arrays, key=lambda name: self._spans[name].start):
                reader.fill(arrays[name], self._spans[name].start)
                if digest(arrays[name]) != self.contents.arrays[name].digest:
                    raise Damaged(f"the digest of {name} is wrong")

    def _read_header(self) -> tuple[dict[str, Any], int, int]:
        """Its entries, where it ends, and where the file does."""
        if (size := self._store.size(self.name)) < _LENGTH_BYTES:
            raise Damaged("it is empty")
        length = int.from_bytes(self._store.read(self.name, 0, _LENGTH_BYTES), "little")
        if not 0 < length <= min(size - _LENGTH_BYTES, _LONGEST_HEADER_BYTES):
            raise Damaged("it has no whole safetensors header")
        entries = json.loads(self._store.read(self.name, _LENGTH_BYTES, length))
        return entries, _LENGTH_BYTES + length, size

    def _parse(self, metadata: dict[str, str]) -> Contents:
        """The version inside the digest counts, since one flipped bit turns a 2 into a 3."""
        text = metadata.get("contents", "")
        is_intact = _digest_of_text(text) == metadata.get("xxh3_128")
        version = json.loads(text)["version"] if is_intact else int(metadata["version"])
        if version > VERSION:
            raise _Later(f"{self._store.url_of(self.name)} has version {version}: upgrade Ringfold")
        fields = json.loads(text)
        if version == 1:
            return Contents({}, lines=fields["lines"], version=1)
        if not is_intact:
            raise Damaged("the digest of its header is wrong")
        arrays = {
            name: Stored(its_digest, part and Part.of(*part), is_frozen)
            for name, (its_digest, part, is_frozen) in fields["arrays"].items()
        }
        return Contents(**fields | {"arrays": arrays})

    def _verify_version_1(self) -> bytes:
        fields, arrays = json.loads(self._metadata["contents"]), {}
        whole = xxhash.xxh3_128(self._metadata["contents"].encode())
        with self._store.reading(self.name) as reader:
            for name in fields["names"]:
                own = xxhash.xxh3_128()
                for chunk in _chunks(reader, self._spans[name]):
                    whole.update(chunk.data)
                    own.update(chunk.data)
                arrays[name] = Stored(own.hexdigest())
        if whole.hexdigest() != self._metadata["xxh3_128"]:
            raise Damaged("its digest is wrong")
        self.contents = replace(self.contents, arrays=arrays)
        return version_1.upgraded(fields["manifest"].encode(), fields["names"])


class _Later(Exception):
    pass


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    """An outage of the store is no damage, and must not send a job back to an older checkpoint."""
    try:
        yield
    except _Later as later:
        raise ValueError(f"the checkpoint {later}") from None
    except NoSuchFile as error:
        raise Damaged(str(error)) from None
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise Damaged("its header cannot be understood") from None


def _chunks(reader: Reader, span: range) -> Iterator[Array]:
    for start in span[::CHUNK_BYTES]:
        reader.fill(chunk := np.empty(min(CHUNK_BYTES, span.stop - start), np.uint8), start)
        yield chunk


def _digest_of_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())
