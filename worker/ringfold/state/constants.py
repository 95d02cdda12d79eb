"""The arrays that have not changed since the job began, such as a frozen base model.

They are neither copied nor written again for each checkpoint. No flag tells which they are, since a
script can write to any tensor. So a sample of each is compared every time, which finds nearly all
changes at once, and whoever relies on the rest verifies their digests away from the loop's thread.
"""

from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from ringfold.state.packing import Leaf
from ringfold.values.dtypes import Array, bytes_of
from ringfold.values.portable import host_array

_LEAST_BYTES = 16 << 10
_SAMPLED_ELEMENTS = 256


class _Digests(NamedTuple):
    sample: str
    whole: str


def digest(array: Array) -> str:
    """It finds accidents, and not forgeries."""
    return xxhash.xxh3_128_hexdigest(bytes_of(array).data)


class Constants:
    """Joiners and checkpoints carry it, as an item of the registry."""

    def __init__(self) -> None:
        self._known: dict[str, _Digests] | None = None
        self.are_sure = False
        """Whether a comparison of the whole arrays has left only those that stay as they are."""

    def begin(self, leaves: Mapping[str, Leaf]) -> None:
        """Before the run's first step. A resumed job has those of its first run."""
        if self._known is not None:
            self.among(leaves, is_thorough=True)
            return
        self._known = {
            name: _Digests(_digest_of_sample(leaf), digest(leaf.fetch()))
            for name, leaf in leaves.items()
            if leaf.heading.spec.nbytes >= _LEAST_BYTES
        }

    def among(self, leaves: Mapping[str, Leaf], *, is_thorough: bool = False) -> dict[str, str]:
        """Returns the digests of those that are still constant, and forgets the others."""
        known, found = self._known or {}, {}
        is_thorough = is_thorough or not self.are_sure
        for name in known.keys() & leaves.keys():
            leaf, (sample, whole) = leaves[name], known.pop(name)
            is_alike = _digest_of_sample(leaf) == sample
            if is_alike and (not is_thorough or digest(leaf.fetch()) == whole):
                known[name], found[name] = _Digests(sample, whole), whole
        self.are_sure = True
        return found

    def save(self) -> Mapping[str, tuple[str, str]] | None:
        return self._known and dict(sorted(self._known.items()))

    def load(self, saved: dict[str, tuple[str, str]] | None) -> None:
        self._known = None if saved is None else {k: _Digests(*v) for k, v in saved.items()}
        self.are_sure = False


def _digest_of_sample(leaf: Leaf) -> str:
    """It also covers the dtype and the shape."""
    spec = leaf.heading.spec
    each_axis = max(round(_SAMPLED_ELEMENTS ** (1 / max(len(spec.shape), 1))), 1)
    index = tuple(slice(None, None, max(extent // each_axis, 1)) for extent in spec.shape)
    return f"{spec} {digest(host_array(leaf.value[index]))}"
