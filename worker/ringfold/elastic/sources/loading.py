"""Loads this worker's pieces with the dataset, the collation and the processes of a user's loader.

The processes work ahead on the pieces that are forecast. When the members change, so do the
pieces, and that work is dropped. Each piece is loaded under a seed of its own, so its augmentation
does not depend on who loads it.
"""

import collections
import functools
import itertools
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ringfold.elastic.seeds import Generators


class Request(NamedTuple):
    epoch: int
    seed: int
    rows: list[int]


class Loading:
    def __init__(self, given: DataLoader[Any]) -> None:
        self._is_persistent = given.persistent_workers
        self._requests = _Requests()
        self._batches: Any = None
        self._epoch: int | None = None
        self.fetcher = _Fetcher(given.dataset, given.collate_fn, given.batch_sampler is not None)
        self._loader = loader_like(given, self.fetcher, batch_size=None, sampler=self._requests)

    def warm_up(self, request: Request) -> None:
        """Starts the processes, and has each open whatever the dataset opens on first use."""
        self._restart([request] * max(self._loader.num_workers, 1))
        collections.deque(self._batches, maxlen=0)
        self._requests.asked.clear()

    def load(self, request: Request, forecast: Iterable[Request]) -> Any:
        if self._epoch not in (None, request.epoch) and not self._is_persistent:
            self.close()  # As in torch, new processes see what has changed in the dataset.
        self._epoch = request.epoch
        asked = self._requests.asked
        if not asked or asked[0] != request:
            ahead = forecast if self._loader.num_workers else ()
            if not self._is_persistent:
                ahead = itertools.takewhile(lambda each: each.epoch == request.epoch, ahead)
            self._restart(itertools.chain([request], ahead))
        batch = next(self._batches)
        asked.popleft()
        return batch

    def pause(self) -> None:
        self._requests.asked.clear()
        self._requests.coming = iter(())

    def close(self) -> None:
        self.pause()
        stop_processes(self._batches)
        self._batches = self._loader._iterator = None

    def _restart(self, requests: Iterable[Request]) -> None:
        self._requests.coming = iter(requests)
        self._requests.asked.clear()
        self._batches = start_processes(self._loader)


class Loadings:
    """Keeps the processes of loaders with `persistent_workers` from one loop to the next."""

    def __init__(self) -> None:
        self._idle: weakref.WeakKeyDictionary[DataLoader[Any], Loading] = (
            weakref.WeakKeyDictionary()
        )

    def take(self, loader: DataLoader[Any]) -> Loading:
        return self._idle.pop(loader, None) or Loading(loader)

    def put_back(self, loader: DataLoader[Any], loading: Loading) -> None:
        if loader.persistent_workers and loader not in self._idle:
            loading.pause()
            self._idle[loader] = loading
        else:
            loading.close()

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()


def loader_like(given: DataLoader[Any], dataset: Dataset[Any], **options: Any) -> DataLoader[Any]:
    """With the processes of `given`, but with no collation unless `options` has one."""
    defaults: dict[str, Any] = {
        "collate_fn": _unchanged,
        "pin_memory": given.pin_memory,
        "persistent_workers": given.num_workers > 0,
    }
    return DataLoader(
        dataset,
        num_workers=given.num_workers,
        timeout=given.timeout,
        worker_init_fn=functools.partial(_start_process, given.worker_init_fn),
        multiprocessing_context=given.multiprocessing_context,
        generator=torch.Generator(),
        prefetch_factor=given.prefetch_factor,
        **defaults | options,
    )


def start_processes(loader: DataLoader[Any]) -> Iterator[Any]:
    """A process inherits the mask of signals, and so outlives a notice that comes as it starts."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def stop_processes(batches: Any) -> None:
    if hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()
        for process in batches._workers:
            process.kill()  # One that is stuck has ignored torch's SIGTERM.


class _Requests:
    """The loader's sampler. `asked` is what it has given, and has yet to come back."""

    def __init__(self) -> None:
        self.coming: Iterator[Request] = iter(())
        self.asked: collections.deque[Request] = collections.deque()

    def __iter__(self) -> Iterator[Request]:
        while (request := next(self.coming, None)) is not None:
            self.asked.append(request)
            yield request


class _Fetcher(Dataset[Any]):
    """Each of its items is a whole piece."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], is_batched: bool) -> None:
        self.dataset = dataset
        self._collate, self._is_batched = collate, is_batched

    def __getitem__(self, request: Request) -> Any:
        dataset = self.dataset
        with Generators().seeded(request.seed):
            if not self._is_batched:
                return self._collate(dataset[request.rows[0]])
            if getattr(dataset, "__getitems__", None):
                return self._collate(dataset.__getitems__(request.rows))
            return self._collate([dataset[row] for row in request.rows])


def _unchanged(batch: Any) -> Any:
    return batch


def _start_process(given: Callable[[int], None] | None, number: int) -> None:
    """A preemption notice reaches every process of a job, and the step must still be finished."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    info: Any = get_worker_info()
    if isinstance(info.dataset, _Fetcher):  # The script expects to find its own dataset there.
        object.__setattr__(info, "dataset", info.dataset.dataset)
    if given is not None:
        given(number)
