"""A pytree as a job's state.

Each leaf is saved with a description, since training changes that: a Python 0 turns into a JAX
array, or float32 into float64. A joiner that kept its own kinds would compute other bits.
"""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ringfold.state import nnx
from ringfold.state.packing import NOT_SHARDED, Codec, Named, Whole
from ringfold.state.registry import Item, Placement, Registry
from ringfold.values.dtypes import Array, Spec
from ringfold.values.leaves import kind_of
from ringfold.values.portable import Description, host_array, rebuilt
from ringfold.values.tree import Tree, flatten, unflatten


class TreeState:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.unseen: set[int] = set()
        """The leaves that have been replaced since the script last asked for the state."""
        leaves, self._tree = self._flatten()
        self._tree.to_host(leaves)  # Refuses now what could not be sent later.
        self.specs = list(self._tree.specs)
        self._marked: tuple[list[Any], Any] = ([], None)
        local = nnx.forward_leaves(unflatten(self._tree.structure, leaves))
        if len(local) != len(leaves):  # It has leaves that are settings, and so is no NNX model.
            local = [False] * len(leaves)
        self.paths, self.is_local = self._tree.paths, local
        """The second says of each leaf whether a forward pass changes it."""
        self._read_only = [index for index, is_local in enumerate(local) if not is_local]
        pairs = enumerate(zip(leaves, local, strict=True))
        self._following = {
            i for i, (x, is_local) in pairs if is_local or isinstance(x, int | float)
        }
        items = self._items(set(range(len(leaves))) - self._following, self._following)
        lines = self._tree.describe()[: len(leaves)]
        wholes = zip(self._tree.paths, map(_whole_spec, leaves), strict=True)
        whole_lines = [f"{path} = {spec}" for path, spec in wholes]
        self.registry = Registry(items, lines, Codec(), self._is_ready, whole_lines)

    def leaves(self) -> list[Any]:
        return self._leaves()[0]

    def replace(self, by_index: Mapping[int, Any]) -> None:
        leaves, structure = self._leaves()
        self.unseen.update(by_index)
        leaves = [by_index.get(index, leaf) for index, leaf in enumerate(leaves)]
        self.value = nnx.filled_in_place(self.value, unflatten(structure, leaves))

    def indices_under(self, key: Hashable) -> list[int]:
        """Of the leaves in the state's item or attribute `key`. With None, of all."""
        roots = ["state"] if key is None else [f"state[{key!r}]", f"state.{key}"]
        starts = tuple(root + after for root in roots for after in "[.")
        found = [i for i, path in enumerate(self.paths) if path in roots or path.startswith(starts)]
        if not found:
            raise ValueError(f"parameters={key!r:.60}, but the state has no arrays under that key")
        return found

    def place_apart(self, merged: Collection[int], sites_own: Collection[int]) -> None:
        """For local steps. Any other leaf follows rank 0."""
        following = set(range(len(self.paths))).difference(merged, sites_own)
        self.registry.items[:3] = self._items(merged, following)

    def read_only_parts(self) -> dict[str, Any]:
        leaves, paths = self._leaves()[0], self._tree.paths
        live = (index for index in self._read_only if not _is_donated(leaves[index]))
        return {paths[index]: host_array(leaves[index]) for index in live}

    def mark(self) -> None:
        self._marked = flatten(self.value, copies_values=True)

    @contextlib.contextmanager
    def at_mark(self) -> Iterator[bool]:
        """Nothing tells whether the script has written to an array that can be changed in place."""
        leaves, structure = self._marked
        if any(_is_donated(x) or Description.of(x).kind in ("numpy", "torch") for x in leaves):
            yield False
            return
        value, (present, its_structure) = self.value, flatten(self.value, copies_values=True)
        self.value = nnx.filled_in_place(value, unflatten(structure, leaves))
        try:
            yield True
        finally:
            nnx.filled_in_place(self.value, unflatten(its_structure, present))
            self.value = value

    def _items(self, same: Collection[int], following: Collection[int]) -> list[Item]:
        rest = set(range(len(self.paths))).difference(same, following)
        return [
            Item(name, placement, functools.partial(self._save, sorted(indices)), self._load)
            for name, placement, indices in [
                ("state", Placement.SAME, same),
                ("plain values", Placement.RANK_0, following),
                ("a site's own", Placement.SITE, rest),
            ]
        ]

    def _is_ready(self) -> bool:
        leaves, tree = self._flatten()
        return tree.is_ready(leaves)

    def _save(self, indices: Sequence[int]) -> dict[int, Any]:
        leaves, saved = self._leaves()[0] if indices else [], {}
        for index in indices:
            with self._tree.blaming(index):
                leaf, path = leaves[index], self._tree.paths[index]
                description, part = Description.of(leaf), kind_of(leaf).part(leaf)
                array = Named(path, host_array(leaf), part, is_immutable=description.kind == "jax")
                saved[index] = [description, array]
        return saved

    def _load(self, saved: dict[int, Any]) -> None:
        if not saved:
            return
        leaves, loaded = self.leaves(), {}
        for index, (fields, array) in saved.items():
            with self._tree.blaming(index):
                description = Description(*fields)
                if not isinstance(array, np.ndarray):
                    array, description = _own_part(array, description, leaves[index])
                loaded[index] = rebuilt(array, description, leaves[index])
        self.replace(loaded)

    def _flatten(self) -> tuple[list[Any], Tree]:
        leaves, structure = flatten(self.value, copies_values=True)
        return leaves, Tree(leaves, structure, "state")

    def _leaves(self) -> tuple[list[Any], Any]:
        leaves, structure = flatten(self.value, copies_values=True)
        if structure != self._tree.structure:
            paths, given = Tree(leaves, structure, "state").paths, self._tree.paths
            if paths != given:
                odd = min(set(paths) ^ set(given), default="the order of its leaves")
                raise ValueError(
                    "the state must keep the structure that Elastic was given, "
                    f"but {odd} has changed"
                )
        return leaves, structure


def _whole_spec(leaf: Any) -> Spec:
    spec, part = kind_of(leaf).spec(leaf), kind_of(leaf).part(leaf)
    return replace(spec, shape=part.whole, part="") if part else spec


def _own_part(whole: Whole, description: Description, own: Any) -> tuple[Array, Description]:
    if whole.differs_by_shard:
        raise ValueError(NOT_SHARDED)
    array = whole.read(kind_of(own).part(own))
    return array, description._replace(shape=list(array.shape), part=Description.of(own).part)


def _is_donated(leaf: Any) -> bool:
    return hasattr(leaf, "is_deleted") and leaf.is_deleted()
