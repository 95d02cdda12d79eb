"""Pytrees: their leaves, and a description of them that is the same in every process."""

import contextlib
import functools
import re
import sys
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ringfold import _native
from ringfold.values import dict_keys, plain_trees
from ringfold.values.dtypes import Array, Spec
from ringfold.values.kinds import NUMPY, Kind
from ringfold.values.leaves import kind_of


@dataclass(eq=False, slots=True)
class Containers:
    """Wraps a `PyTreeDef`, or the `PlainTreeDef` that stands for one until JAX is imported."""

    treedef: Any
    keys: dict_keys.Keys = None
    """They are this value's own, and no part of what workers must agree on."""
    _converted: Any = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Containers):
            return False
        if type(self.treedef) is type(other.treedef):
            return bool(self.treedef == other.treedef)
        return bool(self._as_jax_has_it() == other._as_jax_has_it())

    def __hash__(self) -> int:
        return hash(self.treedef.num_leaves)

    def _as_jax_has_it(self) -> Any:
        if not isinstance(treedef := self.treedef, plain_trees.PlainTreeDef):
            return treedef
        if self._converted is None:
            self._converted = _jax_tree().structure(treedef.unflatten([0] * treedef.num_leaves))
        return self._converted


Structure = Containers | None
"""None for a lone array."""

_NUMBERS = {bool, int, float, complex}


def flatten(value: Any, *, copies_values: bool = False) -> tuple[list[Any], Structure]:
    """`copies_values` is that of the call's request."""
    if type(value) is np.ndarray:
        return [value], None
    keys = dict_keys.keys_of(value)
    if "jax" not in sys.modules:  # Nobody can then have registered a container with it.
        with contextlib.suppress(plain_trees.NotPlain):
            leaves, plain = plain_trees.flatten(value)
            return leaves, None if plain.node_data() is None else Containers(plain, keys)
    leaves, treedef = _jax_tree().flatten(value)
    if len(leaves) == 1 and leaves[0] is value:
        return leaves, None
    are_arrays = set(map(type, leaves)) == {np.ndarray}
    others = set() if are_arrays else {type(leaf) for leaf in leaves if not hasattr(leaf, "dtype")}
    if others and ("equinox" in sys.modules or not others <= _NUMBERS):
        from ringfold.values.statics import without_statics

        value = without_statics(leaves, treedef, sends_numbers=copies_values)
        leaves, treedef = _jax_tree().flatten(value)
    return leaves, Containers(treedef, keys)


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    if structure is None:
        return leaves[0]
    return dict_keys.restore(structure.treedef.unflatten(leaves), structure.keys)


def cache_key(leaves: list[Any], structure: Structure) -> tuple[Any, ...]:
    """Equal only for values that one `Tree` can stand for. It is far cheaper to make than one."""
    if (described := _native.describe_each(leaves)) is not None:
        return structure, described
    return structure, *[
        (
            type(leaf),
            getattr(leaf, "shape", None),
            getattr(leaf, "dtype", None),
            getattr(leaf, "sharding", None),
        )
        for leaf in leaves
    ]


class Tree:
    """All of a value but its numbers. Raises, naming the leaf, if the value cannot be sent."""

    def __init__(self, leaves: Sequence[Any], structure: Structure, root: str = "x") -> None:
        self.structure = structure
        self.root = root
        self.paths = [root + path for path in _paths(structure)][: len(leaves)]
        self.kinds: list[Kind] = []
        self.specs: list[Spec] = []
        for index, leaf in enumerate(leaves):
            with self.blaming(index):
                self.kinds.append(kind_of(leaf))
                self.specs.append(self.kinds[-1].spec(leaf))
        self.is_plain = all(
            kind is NUMPY and leaf.dtype == spec.dtype
            for kind, leaf, spec in zip(self.kinds, leaves, self.specs, strict=True)
        )
        """Whether every leaf is a NumPy array that is sent in its own dtype."""

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs)

    def is_ready(self, leaves: Sequence[Any]) -> bool:
        """Whether `to_host` would wait for no computation."""
        return all(kind.is_ready(leaf) for kind, leaf in zip(self.kinds, leaves, strict=True))

    def to_host(self, leaves: Sequence[Any], but: Container[int] = ()) -> list[Any]:
        """The leaves whose indices are in `but` give None."""
        if self.is_plain:
            return list(map(np.ascontiguousarray, leaves))
        arrays: list[Array | None] = []
        try:
            for kind, leaf, spec in zip(self.kinds, leaves, self.specs, strict=True):
                arrays.append(None if len(arrays) in but else kind.to_host(leaf, spec))
        except (TypeError, ValueError) as error:
            raise _blame(self.paths[len(arrays)], error) from None
        return arrays

    def from_host(self, arrays: list[Array], leaves: Sequence[Any], structure: Structure) -> Any:
        """A value like the one that has these `leaves` and this `structure`."""
        if not self.is_plain:
            parts = zip(self.kinds, arrays, leaves, strict=True)
            arrays = [kind.from_host(array, like) for kind, array, like in parts]
        return unflatten(structure, arrays)

    def check_is_dense(self, word: str) -> None:
        """A sparse array's leaves are its values and its indices, which mean nothing apart."""
        if self.structure is None or "jax.experimental.sparse" not in sys.modules:
            return
        if found := _sparse_class(self.structure.treedef):
            raise TypeError(f"{self.root}: {word} cannot take a {found.__name__}: make it dense")

    def describe(self, *, any_rows: bool = False) -> list[str]:
        pairs = zip(self.paths, self.specs, strict=True)
        lines = [f"{path} = {spec.text(any_rows=any_rows)}" for path, spec in pairs]
        if self.structure is not None:
            lines.append(f"the structure {_outline(self.structure.treedef)}")
        return lines

    @contextlib.contextmanager
    def blaming(self, index: int) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise _blame(self.paths[index], error) from error.__cause__


@contextlib.contextmanager
def blaming_leaf(structure: Structure, index: int) -> Iterator[None]:
    """For leaves that no `Tree` stands for yet."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise _blame(f"x{_paths(structure)[index]}", error) from None


def _blame(path: str, error: Exception) -> Exception:
    return (TypeError if isinstance(error, TypeError) else ValueError)(f"{path}: {error}")


@functools.cache
def _jax_tree() -> Any:
    import jax

    return jax.tree


def _paths(structure: Structure) -> list[str]:
    if structure is None:
        return [""]
    if isinstance(structure.treedef, plain_trees.PlainTreeDef):
        return ["".join(map(_show_step, path)) for path in structure.treedef.paths()]
    # Static leaves come back with the structure, and a marker tells the others from them.
    marked = unflatten(structure, [marker := object()] * structure.treedef.num_leaves)
    paths = [path for path, leaf in _jax_tree().leaves_with_path(marked) if leaf is marker]
    return ["".join(map(_show_key, path)) for path in paths]


def _sparse_class(treedef: Any) -> type | None:
    if (node := treedef.node_data()) is None:
        return None
    container: type = node[0]
    if issubclass(container, sys.modules["jax.experimental.sparse"].JAXSparse):
        return container
    return next(filter(None, map(_sparse_class, treedef.children())), None)


def _show_step(step: list[Any] | str) -> str:
    return f".{step}" if isinstance(step, str) else f"[{_literal(step[0])}]"


def _show_key(entry: Any) -> str:
    return f"[{_literal(entry.key)}]" if hasattr(entry, "key") else _without_addresses(str(entry))


def _outline(treedef: Any) -> str:
    """Names every container, which key paths alone do not: a list and a tuple share theirs."""
    node = treedef.node_data()
    if node is None:
        return "*"
    container, details = node
    if container.__module__ == "ringfold.values.statics":
        return _without_addresses(str(details))
    children = [_outline(child) for child in treedef.children()]
    if container is dict:
        children = [f"{_literal(k)}: {c}" for k, c in zip(details, children, strict=True)]
    return f"{container.__name__}({', '.join(children)})"


def _literal(key: Any) -> str:
    return _without_addresses(repr(key.item() if isinstance(key, np.generic) else key))


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-f]+>", ">", text)
