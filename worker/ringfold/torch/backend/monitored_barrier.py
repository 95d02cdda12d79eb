"""A barrier that names the ranks that miss it, and evicts none of them."""

import time

import numpy as np
import torch.distributed as dist

from ringfold.api.group import Group
from ringfold.messages.addressing import MAX_TAG
from ringfold_protos.errors import RingfoldError

_TAG = MAX_TAG  # torch's own tags have 32 bits.


def monitored_barrier(group: Group, seconds: float, *, names_all: bool) -> None:
    """Rank 0 hears from each, and tells all of them who was missing.

    The errors start as Gloo's do, since people search their logs for those words.
    """
    is_missing, others = np.zeros(group.size, bool), range(1, group.size)
    if group.rank == 0:
        deadline = time.monotonic() + seconds
        for rank, handle in [(rank, group.recv_async(0, rank, tag=_TAG)) for rank in others]:
            try:
                handle.result(max(deadline - time.monotonic(), 0))
            except (TimeoutError, RingfoldError):
                is_missing[rank] = True
        for rank in others:
            group.send_async(is_missing, rank, tag=_TAG)
    else:
        group.send_async(0, 0, tag=_TAG)
        is_missing = group.recv(is_missing, 0, tag=_TAG)
    if ranks := np.flatnonzero(is_missing).tolist():
        who = f"Ranks {', '.join(map(str, ranks))}" if names_all else f"Rank {ranks[0]}"
        failure = f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
        reached = f"Rank {group.rank} successfully reached monitoredBarrier, but: "
        raise dist.DistError(reached * (group.rank != 0 and group.rank not in ranks) + failure)
