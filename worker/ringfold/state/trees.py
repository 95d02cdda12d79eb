"""A pytree as a job's state.

Each leaf is saved with a description, since training changes that: a Python 0 turns into a JAX
array, or float32 into float64. A joiner that kept its own kinds would compute other bits.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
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
        leaves, self._tree = self._flatten()
        self._tree.to_host(leaves)  # Refuses now what could not be sent later.
        self.specs = list(self._tree.specs)
        self._marked: tuple[list[Any], Any] = ([], None)
        local = nnx.forward_leaves(unflatten(self._tree.structure, leaves))
        if len(local) != len(leaves):  # It has leaves that are settings, and so is no NNX model.
            local = [False] * len(leaves)
        self._read_only = [index for index, is_local in enumerate(local) if not is_local]
        follows = [isinstance(x, int | float) or own for x, own in zip(leaves, local, strict=True)]
        items = [
            self._item("state", Placement.SAME, [not each for each in follows]),
            self._item("plain values", Placement.RANK_0, follows),
        ]
        lines = self._tree.describe()[: len(leaves)]
        wholes = zip(self._tree.paths, map(_whole_spec, leaves), strict=True)
        whole_lines = [f"{path} = {spec}" for path, spec in wholes]
        self.registry = Registry(items, lines, Codec(), self._is_ready, whole_lines)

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

    def _item(self, name: str, placement: Placement, holds: Sequence[bool]) -> Item:
        indices = [index for index, is_held in enumerate(holds) if is_held]
        return Item(name, placement, functools.partial(self._save, indices), self._load)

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
        leaves, structure = self._leaves()
        for index, (fields, array) in saved.items():
            with self._tree.blaming(index):
                description = Description(*fields)
                if not isinstance(array, np.ndarray):
                    array, description = _own_part(array, description, leaves[index])
                leaves[index] = rebuilt(array, description, leaves[index])
        self.value = nnx.filled_in_place(self.value, unflatten(structure, leaves))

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
