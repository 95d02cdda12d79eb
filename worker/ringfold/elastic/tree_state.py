"""A pytree as a job's state.

Its manifest says what each leaf has become, since training changes that: a Python 0 turns into a
JAX array, or float32 into float64. A joiner that kept its own kinds would compute other bits.
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringfold.elastic.handover import Incoming, unique
from ringfold.values.dtypes import Array, Spec, dtype_named, narrowed
from ringfold.values.leaves import kind_of
from ringfold.values.pool import allocate
from ringfold.values.tree import Tree, flatten, unflatten

# Checkpoints hold these names.
_KINDS = {
    "Kind": "numpy",
    "NumpyScalar": "scalar",
    "PythonNumber": "python",
    "JaxArray": "jax",
    "TorchTensor": "torch",
}


class TreeStateful:
    def __init__(self, value: Any) -> None:
        self.value = value
        leaves, tree = self._flatten()
        tree.to_host(leaves)  # Refuses now what could not be sent later.
        self.lines: Sequence[str] = tree.describe()[: len(leaves)]
        self.specs = list(tree.specs)
        self._paths = tree.paths
        self._marked: tuple[list[Any], Any] = ([], None)

    def is_ready(self) -> bool:
        leaves, tree = self._flatten()
        return tree.is_ready(leaves)

    def export(self) -> tuple[bytes, dict[str, Array]]:
        leaves, tree = self._flatten_alike()
        entries = [
            [
                _KINDS.get(type(kind).__name__),
                spec.shape,
                spec.dtype.name,
                spec.carries,
                spec.part,
                bool(getattr(leaf, "weak_type", False)),
            ]
            for leaf, kind, spec in zip(leaves, tree.kinds, tree.specs, strict=True)
        ]
        arrays = (a.reshape(s.shape) for a, s in zip(tree.to_host(leaves), tree.specs, strict=True))
        return json.dumps(entries).encode(), dict(zip(unique(tree.paths), arrays, strict=True))

    def allocate(self, manifest: bytes) -> Incoming:
        entries = json.loads(manifest)
        specs = [
            Spec(tuple(shape), dtype_named(dtype), *rest) for _, shape, dtype, *rest, _ in entries
        ]
        arrays = list(map(allocate, specs))

        def load() -> None:
            own, tree = self._flatten_alike()
            leaves = []
            for index, (kind, *_, is_weak) in enumerate(entries):
                with tree.blaming(index):
                    leaf = _leaf(arrays[index], kind, specs[index], own[index])
                leaves.append(kind_of(leaf).with_weak_type(leaf, is_weak))
            self.value = unflatten(tree.structure, leaves)

        return Incoming(arrays, load)

    def mark(self) -> None:
        self._marked = flatten(self.value, copies_values=True)

    def rewind(self, *, may_be_updated: bool) -> bool:
        leaves, structure = self._marked
        current = set(map(id, flatten(self.value, copies_values=True)[0]))
        for leaf in leaves:
            is_mutable = _KINDS[type(kind_of(leaf)).__name__] in ("numpy", "torch")
            is_donated = hasattr(leaf, "is_deleted") and leaf.is_deleted()
            if is_donated or (may_be_updated and is_mutable and id(leaf) in current):
                return False
        self.value = unflatten(structure, leaves)
        return True

    def settings_digest(self) -> int:
        return 0

    def has_drifted(self) -> bool:
        return False

    def align(self) -> None:
        """The script alone changes a tree."""

    def _flatten(self) -> tuple[list[Any], Tree]:
        leaves, structure = flatten(self.value, copies_values=True)
        return leaves, Tree(leaves, structure, "state")

    def _flatten_alike(self) -> tuple[list[Any], Tree]:
        leaves, tree = self._flatten()
        if tree.paths != self._paths:
            odd = min(set(tree.paths) ^ set(self._paths), default="the order of its leaves")
            raise ValueError(
                f"the state must keep the structure that Elastic was given, but {odd} has changed"
            )
        return leaves, tree


def _leaf(array: Array, kind: str, spec: Spec, own: Any) -> Any:
    """A leaf of the source's kind and dtype. Where it can, it has `own`'s device and sharding."""
    own_kind = kind_of(own)
    own_spec, is_own_kind = own_kind.spec(own), _KINDS[type(own_kind).__name__] == kind
    if own_spec.part != spec.part:
        raise ValueError(f"this worker holds {own_spec}, but the run's counterparts hold {spec}")
    if is_own_kind and own_spec.text() == spec.text():
        return own_kind.from_host(array, own)
    dtype = dtype_named(spec.carries) if spec.carries else spec.dtype
    if kind == "jax":
        import jax

        from ringfold.values.jax_arrays import JaxArray

        keeps_place = is_own_kind and own.committed and own_spec.shape == spec.shape
        shape, sharding = (own.shape, own.sharding) if keeps_place else (spec.shape, None)
        place = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)  # type: ignore[no-untyped-call]
        return JaxArray().from_host(array, place)
    if kind == "torch" and (torch := sys.modules.get("torch")):
        device = own.device if is_own_kind else None
        like = torch.empty(0, dtype=getattr(torch, dtype.name), device=device)
        return kind_of(like).from_host(array, like)
    value = narrowed(array, np.dtype(dtype))
    return value.item() if kind == "python" else value[()] if kind == "scalar" else value
