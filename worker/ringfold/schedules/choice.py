"""The one table that chooses among the schedules.

`auto` chooses in two stages. The order of the fold, which decides a float result's bits, depends
only on the number of workers and of bytes. The links then choose among schedules of that order.
"""

from collections.abc import Callable

from ringfold.schedules import barriers, butterfly, direct, ring
from ringfold.schedules.steps import Layout, Schedule

Algorithm = Callable[[Layout, int], Schedule]

NAMED: dict[str, Algorithm] = {
    "ring": ring.all_reduce,
    "halving_doubling": butterfly.halving_doubling,
    "shuffle": direct.shuffle,
}

REPLICATED: dict[Algorithm, Algorithm] = {
    direct.exchange: direct.star,
    butterfly.doubling: butterfly.halving_doubling,
}
"""In the keys every worker computes every element, so all must run the same machine code. Each
value folds in the same order, but one worker computes each element and sends it on."""

# Up to this many workers can afford a link between every two.
_SMALL_GROUP = 8
# Up to here a message costs more than its bytes, so the fewest rounds win.
_SMALL_BYTES = 32 << 10
# Up to here a small group folds in rank order, which takes two hops where the ring takes 2(N-1).
_RANK_ORDER_BYTES = 128 << 10
# The most that a star's centre takes in, before compression.
_COMPRESSED_STAR_BYTES = 48 << 10


def all_reduce(
    workers: int, nbytes: int, *, shares_memory: bool, whole_inputs_bytes: int
) -> Algorithm:
    if workers > _SMALL_GROUP:
        return butterfly.doubling if nbytes <= _SMALL_BYTES else ring.all_reduce
    if nbytes > _RANK_ORDER_BYTES:
        return ring.all_reduce
    if workers == 2 and not shares_memory:
        return direct.exchange  # A pair sends as many bytes either way, and this saves a hop.
    if nbytes * (workers - 1) > whole_inputs_bytes:
        return direct.shuffle
    return direct.exchange if shares_memory else direct.star


def compressed_all_reduce(workers: int, nbytes: int) -> Algorithm:
    """Where a value is coded changes its bits, so here the links have no say."""
    if nbytes > _SMALL_BYTES:
        return ring.all_reduce
    is_star = 2 < workers <= _SMALL_GROUP and nbytes * (workers - 1) <= _COMPRESSED_STAR_BYTES
    return direct.star if is_star else butterfly.halving_doubling


def barrier(workers: int, *, shares_memory: bool) -> Callable[[Layout], Schedule]:
    """A frame costs a cache line in shared memory, and a system call at each end over TCP."""
    if workers > _SMALL_GROUP:
        return barriers.dissemination
    return barriers.flat if shares_memory or workers <= 2 else barriers.star
