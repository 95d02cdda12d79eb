"""The one table that chooses among the schedules.

`auto` chooses in two stages. The order of the fold, which decides a float result's bits, depends
only on the number of bytes and on where the workers are. The links then choose among schedules of
that order.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ringfold.schedules import barriers, butterfly, direct, gathers, hierarchical, ring
from ringfold.schedules.steps import Layout, Schedule

Algorithm = Callable[[Layout, int], Schedule]
ByPieces = Callable[[Layout, Sequence[int]], Schedule]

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


@dataclass(frozen=True)
class Costs:
    """What the choice needs to know of a plan's links."""

    whole_inputs_bytes: int = 48 << 10
    """The most that one worker takes in when others send it their whole inputs, to save frames."""
    frames_are_cheap: bool = False
    """Whether many frames cost less than one more hop, as in shared memory or on a long link."""
    goes_direct: bool = False
    """Whether bytes go straight to the rank that needs them. Within a host no link is a
    bottleneck, and each hop of a ring waits for one more worker, which may lack a core."""


def all_reduce(layout: Layout, nbytes: int, costs: Costs) -> Algorithm:
    workers = layout.size
    if workers > _SMALL_GROUP:
        return butterfly.doubling if nbytes <= _SMALL_BYTES else large_all_reduce(layout)
    if nbytes > _RANK_ORDER_BYTES:
        return direct.ring_shuffle if _goes_direct(layout, costs) else large_all_reduce(layout)
    if workers == 2 and not costs.frames_are_cheap:
        return direct.exchange  # A pair sends as many bytes either way, and this saves a hop.
    if nbytes * (workers - 1) > costs.whole_inputs_bytes:
        return direct.shuffle
    return direct.exchange if costs.frames_are_cheap else direct.star


def compressed_all_reduce(layout: Layout, nbytes: int) -> Algorithm:
    """Where a value is coded changes its bits, so here the links have no say."""
    if nbytes > _SMALL_BYTES:
        return large_all_reduce(layout)
    workers = layout.size
    is_star = 2 < workers <= _SMALL_GROUP and nbytes * (workers - 1) <= _COMPRESSED_STAR_BYTES
    return direct.star if is_star else butterfly.halving_doubling


def small_all_gather(lengths: Sequence[int], centre: int, costs: Costs) -> ByPieces:
    """`centre` is the rank with the longest input."""
    workers = len(lengths)
    if workers > _SMALL_GROUP:
        return gathers.bruck
    sent_back = (sum(lengths) - lengths[centre]) * (workers - 1)
    if costs.frames_are_cheap or workers == 2 or sent_back > costs.whole_inputs_bytes:
        return gathers.exchange
    return functools.partial(gathers.star, centre=centre)


def reduce_scatter(layout: Layout, nbytes: int, costs: Costs) -> ByPieces:
    if _goes_direct(layout, costs):
        return direct.reduce_scatter
    is_grouped = _has_large_pieces(layout, nbytes)
    return hierarchical.reduce_scatter if is_grouped else ring.reduce_scatter


def all_gather(layout: Layout, nbytes: int, costs: Costs) -> ByPieces:
    if _goes_direct(layout, costs):
        return direct.all_gather
    return hierarchical.all_gather if _has_large_pieces(layout, nbytes) else ring.all_gather


def channels_per_ring(layout: Layout, nbytes: int) -> int:
    """Of the schedule that `reduce_scatter` or `all_gather` chooses."""
    return hierarchical.lane_pairs(layout) if _has_large_pieces(layout, nbytes) else 1


def broadcast(layout: Layout, costs: Costs) -> Callable[[Layout, int, int], Schedule]:
    if _goes_direct(layout, costs):
        return direct.broadcast
    return hierarchical.broadcast if layout.is_hierarchical else ring.broadcast


def barrier(workers: int, costs: Costs) -> Callable[[Layout], Schedule]:
    if workers > _SMALL_GROUP:
        return barriers.dissemination
    return barriers.flat if costs.frames_are_cheap or workers <= 2 else barriers.star


def _goes_direct(layout: Layout, costs: Costs) -> bool:
    return costs.goes_direct and layout.size <= _SMALL_GROUP and len(layout.rings) == 1


def large_all_reduce(layout: Layout) -> Algorithm:
    return hierarchical.all_reduce if layout.is_hierarchical else ring.all_reduce


def _has_large_pieces(layout: Layout, nbytes: int) -> bool:
    """Smaller ones are not worth the further connections of a hierarchical schedule."""
    return layout.is_hierarchical and nbytes > _SMALL_BYTES * layout.size
