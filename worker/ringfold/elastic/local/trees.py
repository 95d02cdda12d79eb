"""The part of a pytree that is merged."""

import math
import re
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ringfold.elastic.local.fragments import Index
from ringfold.state import nnx
from ringfold.state.packing import Leaf
from ringfold.state.trees import TreeState
from ringfold.values.dtypes import Array, Spec, family
from ringfold.values.leaves import kind_of
from ringfold.values.parts import Part
from ringfold.values.portable import Description, host_array, rebuilt
from ringfold.values.tree import flatten

_OPTIMIZERS = "optax", "flax.nnx.training"
# Linen's running statistics. The outer update could take a variance below zero.
_BATCH_STATS = "['batch_stats']", ".batch_stats"
_COUNT = re.compile(r"\.count(\.value)?$")


class TreeParameters:
    """The floats under `key`, or in the whole state."""

    def __init__(self, state: TreeState, key: Hashable, *, extrapolates: bool) -> None:
        self._state = state
        structure = flatten(state.value)[1]
        flags = _in_optimizers(structure.treedef) if structure else ()
        self._optimizers = {index for index, flag in enumerate(flags) if flag}
        if key is None and extrapolates and self._optimizers:
            raise ValueError(
                "the state holds an optimizer's, whose moments must not go through the outer "
                "update. Pass the key of the model's part, as in parameters='params'"
            )
        self._numbers = {
            state.paths[index]: index
            for index in state.indices_under(key)
            if not (state.is_local[index] or any(x in state.paths[index] for x in _BATCH_STATS))
        }
        self._trained = trained = self._floats()
        if not trained:
            raise ValueError("Local needs floats to merge, but the parameters have none")
        parts = (self.part(name) for name in trained)
        self.nbytes = sum(
            math.prod(part.whole if part else spec.shape) * spec.dtype.itemsize
            for part, spec in zip(parts, trained.values(), strict=True)
        )
        state.place_apart({self._numbers[name] for name in trained}, self._optimizers)
        self.note_start()
        self._overtaken: list[weakref.ref[Any]] = []
        """The arrays that merges have replaced since the script last asked for the state."""
        self._is_nnx = bool(nnx.Variables(lambda: state.value, "Variable").current())

    @property
    def are_unseen(self) -> bool:
        """Whether the script has yet to ask for the present ones. NNX's are filled in place."""
        return not (self._is_nnx or self._state.unseen.isdisjoint(self._numbers.values()))

    @property
    def are_earlier_ones_held(self) -> bool:
        return any(leaf() is not None for leaf in self._overtaken)

    def count_one_update_less(self) -> None:
        leaves, paths = self._state.leaves(), self._state.paths
        counts = (index for index in self._optimizers if _COUNT.search(paths[index]))
        self._state.replace({index: leaves[index] - 1 for index in counts})

    def trained(self) -> Iterable[str]:
        return self._trained

    def specs(self) -> dict[str, Spec]:
        if odd := (floats := self._floats()).keys() ^ self._trained.keys():
            raise ValueError(
                f"{min(odd)} has changed its kind of number in a step, so it cannot be merged. "
                "Give it that dtype from the start"
            )
        return floats

    def _floats(self) -> dict[str, Spec]:
        leaves = self._state.leaves()
        specs = {name: kind_of(leaves[i]).spec(leaves[i]) for name, i in self._numbers.items()}
        return {
            name: spec
            for name, spec in specs.items()
            if family(spec.dtype) in ("float", "complex") and not spec.carries
        }

    def part(self, name: str) -> Part | None:
        leaf = self._state.leaves()[self._numbers[name]]
        return kind_of(leaf).part(leaf)

    def note_start(self) -> None:
        arrays = (leaf for leaf in self._state.leaves() if isinstance(leaf, np.ndarray))
        self._first_arrays = weakref.WeakValueDictionary({id(each): each for each in arrays})

    def read(self, indices: Mapping[str, Index]) -> Iterator[tuple[str, Array]]:
        leaves = self._state.leaves()
        for name, index in indices.items():
            leaf = leaves[self._numbers[name]]
            yield name, _on_host(leaf[index]) if _is_on_one_device(leaf) else _on_host(leaf)[index]

    def write(self, indices: Mapping[str, Index], values: Mapping[str, Array]) -> None:
        """In place only if the script updates the leaf in place too, since it may keep old ones."""
        leaves, replaced = self._state.leaves(), {}
        for name, index in indices.items():
            leaf = leaves[number := self._numbers[name]]
            description = Description.of(leaf)
            if description.kind == "torch":
                kind_of(leaf).write(leaf.detach()[index], np.asarray(values[name], order="C"))
            elif id(leaf) in self._first_arrays and leaf.flags.writeable:
                leaf[index] = values[name]
            elif _is_on_one_device(leaf):
                replaced[number] = leaf.at[index].set(np.array(values[name]))
            else:
                array = _on_host(leaf).copy()
                array[index] = values[name]
                replaced[number] = rebuilt(array, description, leaf)
        if replaced:
            held = [leaf() for leaf in self._overtaken] if self.are_unseen else []
            earlier = [*held, *(leaves[number] for number in replaced)]
            self._overtaken = [weakref.ref(x) for x in earlier if type(x).__weakrefoffset__]
            self._state.replace(replaced)

    def among(self, leaves: Sequence[Leaf]) -> Iterator[tuple[int, str]]:
        return ((number, leaf.heading.name) for number, leaf in enumerate(leaves))


def _on_host(leaf: Any) -> Array:
    return host_array(leaf).reshape(kind_of(leaf).spec(leaf).shape)


def _is_on_one_device(leaf: Any) -> bool:
    """Of JAX's. Then only the fragment need leave it."""
    is_jax = Description.of(leaf).kind == "jax"
    return is_jax and leaf.ndim > 0 and len(leaf.sharding.device_set) == 1


def _in_optimizers(treedef: Any) -> list[bool]:
    """For each leaf."""
    node = treedef.node_data()
    if node is None or node[0].__module__.startswith(_OPTIMIZERS):
        return [node is not None] * int(treedef.num_leaves)
    return [flag for child in treedef.children() for flag in _in_optimizers(child)]
