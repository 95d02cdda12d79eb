"""Loads this worker's shares with the dataset, the collation and the processes of a user's loader.

The processes work ahead on the shares that are forecast. When the members change, so do the
shares, and that work is dropped.
"""

import collections
import functools
import itertools
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ringfold.elastic.shares import Share
from ringfold.values.dtypes import Array


class Loading:
    def __init__(self, given: DataLoader[Any], forecast: Callable[[], Iterable[Share]]) -> None:
        self._forecast = forecast
        self._is_persistent = given.persistent_workers
        self._requests = _Requests()
        self._batches: Any = None
        self._epoch: int | None = None
        self._loader = DataLoader(
            given.dataset,
            batch_sampler=self._requests,
            num_workers=given.num_workers,
            collate_fn=given.collate_fn,
            pin_memory=given.pin_memory,
            timeout=given.timeout,
            worker_init_fn=functools.partial(_start_process, given.worker_init_fn),
            multiprocessing_context=given.multiprocessing_context,
            generator=torch.Generator(),
            prefetch_factor=given.prefetch_factor,
            persistent_workers=given.num_workers > 0,
        )

    def seed(self, *entropy: int) -> None:
        """For the processes, whose augmentations should differ from worker to worker."""
        seed = np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0]
        self._loader.generator.manual_seed(int(seed))

    def warm_up(self, indices: Array) -> None:
        """Starts the processes, and has each open whatever the dataset opens on first use."""
        self._restart([indices] * max(self._loader.num_workers, 1))
        collections.deque(self._batches, maxlen=0)
        self._requests.asked.clear()

    def load(self, share: Share) -> Any:
        if self._epoch not in (None, share.epoch) and not self._is_persistent:
            self.close()  # As in torch, new processes see what has changed in the dataset.
        self._epoch = share.epoch
        asked = self._requests.asked
        if not asked or not np.array_equal(asked[0], share.indices):
            ahead = self._forecast() if self._loader.num_workers else ()
            if not self._is_persistent:
                ahead = itertools.takewhile(lambda each: each.epoch == share.epoch, ahead)
            self._restart(each.indices for each in itertools.chain([share], ahead))
        batch = next(self._batches)
        asked.popleft()
        return batch

    def close(self) -> None:
        self._requests.asked.clear()
        if self._batches is not None and self._loader.num_workers:
            self._batches._shutdown_workers()
            for process in self._batches._workers:
                process.kill()  # One that is stuck has ignored torch's SIGTERM.
        self._batches = self._loader._iterator = None

    def _restart(self, shares: Iterable[Array]) -> None:
        self._requests.shares = iter(shares)
        self._requests.asked.clear()
        # A process inherits the mask, and so outlives a notice that comes while it starts.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            self._batches = iter(self._loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Requests:
    """The loader's batch sampler. `asked` is what it has given, and has yet to come back."""

    def __init__(self) -> None:
        self.shares: Iterator[Array] = iter(())
        self.asked: collections.deque[Array] = collections.deque()

    def __iter__(self) -> Iterator[list[int]]:
        for indices in self.shares:
            self.asked.append(indices)
            yield indices.tolist()


def _start_process(given: Callable[[int], None] | None, number: int) -> None:
    """A preemption notice reaches every process of a job, and the step must still be finished."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if given is not None:
        given(number)
