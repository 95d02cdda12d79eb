"""Finds out whether the workers hold the same state, and makes them if they nearly do.

Mixed CPUs and GPUs differ in the last bits of an update. All apply the same gradients, so that
difference grows only with the number of steps, and rank 0's value may stand for everyone's.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ringfold.api.communicator import Communicator, Records
from ringfold.state import constants
from ringfold.state.handover import Handover
from ringfold.state.packing import Packed
from ringfold.state.registry import ALL, Placement, Registry
from ringfold.values.dtypes import Array, family
from ringfold_protos.errors import MismatchError

# In units of the dtype's epsilon times the array's largest value. Norms, as in clipping, are sums
# whose order differs between devices, so this is well above one.
_ROUNDING_OF_A_STEP = 64
_RARELY = 20
_COMPARED_AT_ONCE = 1 << 20

_CAUSES = (
    "Likely causes are an update that uses something that was not averaged, such as this "
    "worker's own loss or gradients that were assigned by hand; random numbers from a generator "
    "of the script's own; and an object or a counter that training changes, but that Elastic "
    "was not given"
)


class _Digests(NamedTuple):
    same: int
    rank_0: int


def digest(registry: Registry, placements: Collection[Placement] = ALL) -> int:
    return digest_of(registry.pack(placements))


def digest_of(packed: Packed, known: Mapping[str, str] | None = None) -> int:
    """Never 0. `known` has the digests of any arrays that need not be read."""
    hashed, known = xxhash.xxh3_64(packed.manifest), known or {}
    for name, leaf in packed.by_name().items():
        hashed.update((known.get(name) or constants.digest(leaf.fetch())).encode())
    return hashed.intdigest() >> 1 or 1


def _gather_digests(
    communicator: Communicator, registry: Registry, *, is_thorough: bool
) -> Records[_Digests]:
    same = registry.pack([Placement.SAME])
    known = registry.constants.among(same.by_name(), is_thorough=is_thorough)
    own = _Digests(digest_of(same, known), digest(registry, [Placement.RANK_0]))
    return communicator.gather("the state's digests", own)


def _differ(records: Records[Any], field: str) -> bool:
    """Whether any two counterparts have other values in this field of their records."""
    by_index = zip(*records.values(), strict=True)
    return any(len({getattr(record, field) for record in each}) > 1 for each in by_index)


def follow_rank_0(communicator: Communicator, registry: Registry) -> None:
    """For the items that are placed so."""
    _from_rank_0(communicator, registry, Placement.RANK_0).load()


def check(
    communicator: Communicator, registry: Registry, steps: int | None, *, is_thorough: bool
) -> bool:
    """Returns whether the workers had to take rank 0's state, or raises `MismatchError` on all.

    `steps` have been taken since the last check. With None, no difference is too large. Unless it
    `is_thorough`, only a sample of each constant is read.
    """
    digests = _gather_digests(communicator, registry, is_thorough=is_thorough)
    if _differ(digests, "same") and not is_thorough:
        # A worker that writes checkpoints may have found a change that no sample shows.
        digests = _gather_digests(communicator, registry, is_thorough=True)
    if _differ(digests, "rank_0"):
        follow_rank_0(communicator, registry)
    if not _differ(digests, "same"):
        return False
    handover, problem = _from_rank_0(communicator, registry, Placement.SAME), ""
    if handover.received is not None and steps is not None:
        theirs = handover.received.values()
        strict = [each for each in registry.items if each.name in theirs and each.is_strict]
        own_values = registry.pack_items(strict)
        first = registry.codec.pack({item.name: theirs[item.name] for item in strict})
        problem = _difference(own_values, first, steps)
    problems = communicator.gather_bytes("the state's differences", problem.encode())
    for rank, replica in enumerate(problems.values()):
        for text in filter(None, replica):
            raise MismatchError(
                f"the workers' states differ: on rank {rank}, {text.decode()}. {_CAUSES}"
            )
    handover.load()
    return True


def _from_rank_0(communicator: Communicator, registry: Registry, placement: Placement) -> Handover:
    handover = Handover(registry, [placement])
    handover.run(communicator, has_state=communicator.rank == 0)
    return handover


def _difference(own: Packed, first: Packed, steps: int) -> str:
    """Describes the first that rounding cannot explain, if there is one."""
    if odd := min(own.by_path.keys() ^ first.by_path.keys(), default=None):
        has_it = "exists" if odd in own.by_path else "is missing"
        return f"{(own.by_path | first.by_path)[odd].heading.name} {has_it}, unlike on rank 0"
    for path, leaf in own.by_path.items():
        name, array, other = leaf.heading.name, leaf.fetch(), first.by_path[path].fetch()
        if (array.dtype, array.shape) != (other.dtype, other.shape):
            kinds = (f"{each.dtype}{list(each.shape)}" for each in (array, other))
            return f"{name} is {', but on rank 0 it is '.join(kinds)}"
        apart, largest, count = _distance(array.reshape(-1), other.reshape(-1))
        if not apart <= _tolerance(array, steps, count) * largest:
            return f"{name} is up to {apart:.3g} from rank 0's, whose values reach {largest:.3g}"
    return ""


def _distance(array: Array, other: Array) -> tuple[float, float, int]:
    """The largest difference, the largest finite value of `other`, and how many values differ."""
    apart, largest, count = 0.0, 0.0, 0
    wide = complex if family(array.dtype) == "complex" else float
    for start in range(0, len(array), _COMPARED_AT_ONCE):
        a, b = (each[start : start + _COMPARED_AT_ONCE].astype(wide) for each in (array, other))
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        distances = np.nan_to_num(abs(a[differs] - b[differs]), nan=math.inf, posinf=math.inf)
        apart = max(apart, distances.max(initial=0))
        largest = max(largest, abs(b[np.isfinite(b)]).max(initial=0))
        count += len(distances)
    return apart, largest, count


def _tolerance(array: Array, steps: int, differing: int) -> float:
    """However many steps there were, half of the digits must agree.

    A whole update is only a few last bits of a small float. But devices compute those in float32,
    so they round differently only now and then.
    """
    import ml_dtypes

    if family(array.dtype) not in ("float", "complex"):
        return 0.0
    epsilon = float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]
    if array.itemsize < 4:
        return 2 * epsilon if differing <= max(2, array.size // _RARELY) else 0.0
    return min(_ROUNDING_OF_A_STEP * epsilon * max(steps, 1), math.sqrt(epsilon))
