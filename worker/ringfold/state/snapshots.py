"""The state of one whole step, as a checkpoint's writer needs it."""

from dataclasses import dataclass, replace

import numpy as np

from ringfold.state.packing import Leaf
from ringfold.state.registry import Registry
from ringfold.values.dtypes import Array

# Below this, a second file costs more than it saves.
_LEAST_FROZEN_BYTES = 4 << 20


@dataclass(frozen=True)
class Snapshot:
    manifest: bytes
    leaves: dict[str, Leaf]
    frozen: dict[str, str]
    """The digests of the constants, whose leaves are never copies."""
    copies: dict[str, Array]
    """The memory that is its own, for a later one to use again."""

    @classmethod
    def view(cls, registry: Registry) -> "Snapshot":
        """It holds good only while nothing changes the state."""
        packed = registry.pack()
        leaves = packed.by_name()
        frozen = registry.constants.among(leaves)
        if sum(leaves[name].heading.spec.nbytes for name in frozen) < _LEAST_FROZEN_BYTES:
            frozen = {}
        return cls(packed.manifest, leaves, frozen, {})

    @classmethod
    def copy(cls, registry: Registry, spare: dict[str, Array]) -> "Snapshot":
        """It takes memory from `spare`, since faulting in new pages takes longer than a copy."""
        view = cls.view(registry)
        for name, leaf in view.leaves.items():
            if name in view.frozen:
                continue
            array = leaf.fetch()
            if leaf.is_shared:
                own = spare.pop(name, None)
                if own is None or (own.shape, own.dtype) != (array.shape, array.dtype):
                    own = np.empty_like(array)
                np.copyto(own, array)
                array = view.copies[name] = own
            view.leaves[name] = replace(leaf, value=array, whole=None)
        return view
