"""A barrier that names the ranks that miss it, and evicts none of them.

Rank 0 invites each rank, waits for the answers, and tells all of them who was missing. So a barrier
passes only if all ranks are in one at once, whichever earlier ones they have skipped.
"""

import time

import numpy as np
import torch.distributed as dist

from ringfold.api.group import Group
from ringfold.api.handles import Handle
from ringfold.messages.addressing import MAX_TAG
from ringfold.values.dtypes import Array
from ringfold_protos.errors import RingfoldError

_TAG = MAX_TAG  # torch's own tags have 32 bits.


class MonitoredBarrier:
    def __init__(self, group: Group) -> None:
        self._group, self._count = group, 0
        self._invitation: Handle | None = None
        """The next that this rank has yet to answer."""

    def run(self, seconds: float, *, names_all: bool) -> None:
        """The errors start as Gloo's do, since people search their logs for those words."""
        rank = self._group.rank
        is_missing = self._attend(seconds) if rank else self._host(seconds)
        if ranks := np.flatnonzero(is_missing).tolist():
            who = f"Ranks {', '.join(map(str, ranks))}" if names_all else f"Rank {ranks[0]}"
            failure = f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
            reached = f"Rank {rank} successfully reached monitoredBarrier, but: "
            raise dist.DistError(reached * (rank != 0 and rank not in ranks) + failure)

    def _host(self, seconds: float) -> Array:
        group, deadline = self._group, time.monotonic() + seconds
        is_missing, others = np.zeros(group.size, bool), range(1, group.size)
        self._count += 1
        for rank in others:
            group.send_async(np.array([self._count, seconds], float), rank, tag=_TAG)
        for rank, answer in [
            (rank, group.recv_async(np.zeros(()), rank, tag=_TAG)) for rank in others
        ]:
            try:
                while answer.result(max(deadline - time.monotonic(), 0)) != self._count:
                    answer = group.recv_async(np.zeros(()), rank, tag=_TAG)
            except (TimeoutError, RingfoldError):
                is_missing[rank] = True
        for rank in others:
            group.send_async(is_missing, rank, tag=_TAG)
        return is_missing

    def _attend(self, seconds: float) -> Array:
        """A missed barrier with another timeout was skipped. One with the same may be this one."""
        group, missed = self._group, None
        while True:
            self._invitation = self._invitation or group.recv_async(np.zeros(2), 0, tag=_TAG)
            try:
                number, its_seconds = self._invitation.result(None if missed is None else seconds)
            except TimeoutError:
                if missed is None:
                    raise
                return missed
            if missed is not None and its_seconds != seconds:
                return missed
            self._invitation = None
            group.send_async(np.array(number), 0, tag=_TAG)
            is_missing: Array = group.recv(np.zeros(group.size, bool), 0, tag=_TAG)
            if not is_missing[group.rank]:
                return is_missing
            if its_seconds == seconds:
                missed = is_missing
