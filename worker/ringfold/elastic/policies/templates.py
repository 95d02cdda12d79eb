"""All of an added value but its numbers. A hot spare needs that, to send zeros and get the mean."""

import functools
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from ringfold.elastic.policies.arithmetic import Arithmetic, JaxArithmetic, TorchArithmetic
from ringfold.values import objects
from ringfold.values.portable import Description, rebuilt
from ringfold.values.tree import Structure, Tree, flatten, unflatten

_ARITHMETIC = {"jax": JaxArithmetic(), "torch": TorchArithmetic()}
_ON_HOST = Arithmetic()


class Template:
    def __init__(self, leaves: list[Any], structure: Structure) -> None:
        self.tree = tree = Tree(leaves, structure)
        descriptions = list(map(Description.of, leaves))
        groups: dict[tuple[Arithmetic, frozenset[Any]], list[int]] = defaultdict(list)
        for index, (leaf, description) in enumerate(zip(leaves, descriptions, strict=True)):
            if description.carries.startswith("key"):
                raise TypeError(f"{tree.paths[index]}: a random key cannot be averaged")
            if description.carries != "float0":
                devices = leaf.sharding.device_set if description.kind == "jax" else ()
                groups[_ARITHMETIC.get(description.kind, _ON_HOST), frozenset(devices)].append(
                    index
                )
        self.groups = [(arithmetic, indices) for (arithmetic, _), indices in groups.items()]
        """The leaves that one operation can take together."""
        is_unsharded = all(len(devices) < 2 for _, devices in groups)
        skeleton = _skeleton(structure, len(leaves)) if is_unsharded else None
        self.text = json.dumps([skeleton, descriptions, tree.describe()]).encode()
        """It is the same in every process."""
        self._makers = list(map(_zeros_maker, leaves, descriptions))

    def zeros(self) -> Any:
        return unflatten(self.tree.structure, [make() for make in self._makers])

    def check_fits(self, other: "Template") -> None:
        if other is self:
            return
        mine, theirs = ([*(s.shape for s in t.tree.specs), t.tree.structure] for t in (self, other))
        if mine != theirs:
            lines = zip(self.tree.describe(), other.tree.describe(), strict=False)
            first, now = next(
                (pair for pair in lines if pair[0] != pair[1]), ("one tree", "another")
            )
            raise ValueError(
                f"a step's micro-batches must add values of one shape, but added {first} and then "
                f"{now}. Pass each micro-batch's mean"
            )


def zeros_for(text: bytes) -> Any:
    """For another process's template. None if that has a class or a sharding of the script's."""
    skeleton, descriptions, _ = json.loads(text)
    if skeleton is None:
        return None
    structure = flatten(objects.decode(skeleton.encode()))[1]
    return unflatten(structure, [_zeros(Description(*each)) for each in descriptions])


def _skeleton(structure: Structure, leaves: int) -> str | None:
    """The tree's containers as JSON, if they are all Python's own."""
    try:
        encoded = objects.encode(unflatten(structure, [0] * leaves), "x")
    except (TypeError, ValueError, AttributeError):  # A class may refuse such leaves.
        return None
    return encoded.decode() if flatten(objects.decode(encoded))[1] == structure else None


def _zeros(description: Description) -> Any:
    return rebuilt(np.zeros(description.spec.shape, description.spec.dtype), description)


def _zeros_maker(leaf: Any, description: Description) -> Callable[[], Any]:
    """It keeps the leaf's place, but not its memory."""
    if description.kind == "jax":
        place = leaf.sharding if leaf.committed else None
        return functools.partial(
            sys.modules["jax"].numpy.zeros, leaf.shape, leaf.dtype, device=place
        )
    if description.kind == "torch":
        where = {"dtype": leaf.dtype, "device": leaf.device}
        return functools.partial(sys.modules["torch"].zeros, leaf.shape, **where)
    return functools.partial(_zeros, description)
