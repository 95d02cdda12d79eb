"""Reads one shard of a checkpoint, or cuts this worker's shard from all of them."""

from collections.abc import Mapping, Sequence

import numpy as np

from ringfold.state.checkpoint_files import MANIFEST, CheckpointFile, Damaged
from ringfold.state.constants import digest
from ringfold.state.folder import Folder
from ringfold.state.handover import Handover
from ringfold.state.packing import Heading, Leaf, headings_in, values_in
from ringfold.state.registry import CONSTANTS, Registry
from ringfold.values.dtypes import Array, bytes_of
from ringfold.values.parts import Part


class Unusable(Exception):
    """The checkpoint is whole, but this job cannot take it. The text follows its name."""


class StoredShard:
    def __init__(self, folder: Folder, file: CheckpointFile) -> None:
        self.manifest = file.read_manifest()
        self.contents = file.contents
        names = [name for name in self.contents.arrays if name != MANIFEST]
        self.headings = dict(zip(names, headings_in(self.manifest), strict=True))
        self._folder, self._file = folder, file

    def fits(self, registry: Registry, own: Mapping[str, Leaf]) -> bool:
        """Whether this worker's state is cut as the one that was saved."""
        contents = self.contents
        parts = ((each.part, own[n].part) for n, each in contents.arrays.items() if n in own)
        are_alike = contents.version == 1 or all(stored == mine for stored, mine in parts)
        return are_alike and list(contents.lines) == list(registry.lines)

    def read(self, handover: Handover, own: Mapping[str, Leaf]) -> None:
        arrays = handover.allocate(self.manifest)
        self.fill(dict(zip(self.headings, arrays, strict=True)), own)
        handover.result(arrays)

    def fill(self, arrays: Mapping[str, Array], own: Mapping[str, Leaf]) -> None:
        """A constant that the script has loaded by itself, and that is in `own`, is not read."""
        stored = self.contents.arrays
        frozen = {
            name: array
            for name, array in arrays.items()
            if stored[name].is_frozen and not _copy_if(own.get(name), stored[name].digest, array)
        }
        self._file.fill({name: each for name, each in arrays.items() if not stored[name].is_frozen})
        if frozen:
            try:
                file = self._folder.open(self.contents.frozen_file)
                file.fill(frozen)
            except Damaged as damage:
                raise Damaged(f"it needs {self.contents.frozen_file}, and {damage}") from None
            if any(file.contents.arrays[name].digest != stored[name].digest for name in frozen):
                raise Damaged(f"{self.contents.frozen_file} holds other arrays than it needs")


def check_structure(stored: Sequence[str], own: Sequence[str]) -> None:
    for theirs, mine in zip([*stored, "nothing more"], [*own, "nothing more"], strict=False):
        if theirs != mine:
            raise Unusable(f"has {theirs}, where this job has {mine}: use another folder")


def reshard(shards: Sequence[StoredShard], index: int, registry: Registry) -> None:
    """Loads the state. What is not sharded comes from one shard, which `index` picks."""
    own, first = registry.pack(), shards[index % len(shards)]
    if first.contents.version == 1:
        raise Unusable(
            f"has version 1, and so resumes only on {len(shards)} workers a replica, with the "
            "sharding that it was saved with. The next checkpoint then resumes on any number"
        )
    for shard in shards:
        check_structure(shard.contents.whole_lines, registry.whole_lines)
    was_sharded = any(stored.part for stored in first.contents.arrays.values())
    if not was_sharded and not any(leaf.part for leaf in own.leaves):
        raise Unusable(
            f"is of {len(shards)} workers a replica, and none of its arrays says how it is "
            "sharded. Resume it on as many"
        )
    wholes = [_Whole(name, first, shards) for name in first.headings]
    values = values_in(first.manifest, registry.codec.resharder(wholes, own))
    registry.load(values | {CONSTANTS: None})  # Those were the digests of other shards.


class _Whole:
    def __init__(self, name: str, first: StoredShard, shards: Sequence[StoredShard]) -> None:
        self.heading: Heading = first.headings[name]
        self._name, stored = name, first.contents.arrays[name]
        holders = [first, *(shard for shard in shards if name in shard.headings)]
        digests = {shard.contents.arrays[name].digest for shard in holders}
        self.differs_by_shard = stored.part is None and len(digests) > 1
        self._sources = {stored.part or Part.all_of(self.heading.shape): first}
        for shard in holders if stored.part else ():
            if part := shard.contents.arrays[name].part:
                self._sources.setdefault(part, shard)

    def read(self, part: Part | None) -> Array:
        """It holds only one stored shard's array at a time."""
        whole, dtype = next(iter(self._sources)).whole, self.heading.spec.dtype
        part = part or Part.all_of(whole)
        result, filled = np.empty(part.shape, dtype), 0
        for source, shard in self._sources.items():
            if source.whole == part.whole and (overlaps := list(part.overlaps(source))):
                shard.fill({self._name: (array := np.empty(source.shape, dtype))}, {})
                for own, theirs in overlaps:
                    result[own] = array[theirs]
                    filled += array[theirs].size
        if filled != part.size:
            raise Unusable(f"has shards of {self._name} that do not make up this worker's")
        return result


def _copy_if(leaf: Leaf | None, wanted: str, target: Array) -> bool:
    if leaf is None or digest(array := leaf.fetch()) != wanted:
        return False
    bytes_of(target)[:] = bytes_of(array)
    return True
