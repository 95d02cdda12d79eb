"""`ringfold.torch.Elastic`."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ringfold.api.group import Group
from ringfold.elastic.base import BaseElastic, Folder
from ringfold.elastic.exchange import checked_weight
from ringfold.elastic.orders import Order, checked_count
from ringfold.elastic.shares import STAND_INS, Share
from ringfold.torch.training import sharding
from ringfold.torch.training.loader_order import LoaderOrder
from ringfold.torch.training.loading import Loading
from ringfold.torch.training.reducer import Reducer
from ringfold.torch.training.training_state import TrainingState


class Elastic(BaseElastic):
    """`ringfold.Elastic` for a torch model. Inside its loop, `backward` averages the gradients.

    Args:
        model: On its device, and not wrapped in DDP. It may be compiled, or under `fully_shard`.
        stateful: All else that training changes: optimizers, schedulers, scalers, modules, dicts.
        compress: "bf16" or "int8", for the gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        *stateful: Any,
        group: Group | None = None,
        checkpoints: Folder | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        modules = [
            m for each in (model, *stateful) if isinstance(each, nn.Module) for m in each.modules()
        ]
        sharding.check_wrappers(modules)
        sharding.reshard(modules)
        self._state = state = TrainingState(model, stateful)
        options = group, checkpoints, checkpoint_every, compress
        super().__init__(
            state, sharding.split_of(modules), lambda: sharding.replica_of(model), *options
        )
        state.buffers.exchange = self._steps.exchange
        self._reducer = Reducer(self._steps, state.slots, state.buffers)
        self._held.callback(self._reducer.close)
        self._held.callback(sharding.UnshardedHooks(modules, self._reducer.scale).close)

    def batches(self, loader: DataLoader[Any], *, epochs: int = 1) -> Iterator[Any]:
        """Yields this worker's share of each of the loader's batches, and loads only that."""
        return self._batches(loader, LoaderOrder(loader), checked_count("epochs", epochs, 0))

    def weigh(self, n: float) -> None:
        """On every worker, before `backward`: this loss is a mean over `n` things, like tokens."""
        weight = checked_weight(n)
        if self._share is None:
            raise RuntimeError("weigh belongs inside the loop over batches() or shares()")
        with self._steps.rescuing():
            self._reducer.weigh(self._steps.exchange.weigh(0.0 if self._share.is_empty else weight))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A batch whose `backward` runs in here forms one step with the next that is averaged."""
        was_syncing, self._reducer.is_syncing = self._reducer.is_syncing, False
        try:
            yield
        finally:
            self._reducer.is_syncing = was_syncing

    def _batches(
        self, loader: DataLoader[Any], order: LoaderOrder, epochs: int
    ) -> Generator[Any, None, None]:
        self._check_open()
        steps = self._steps
        loading = Loading(loader, steps.forecast)
        self._held.callback(loading.close)
        loading.seed(torch.initial_seed(), *steps.stream, steps.run_progress.step)
        with contextlib.closing(loading), contextlib.closing(self._loop(order, epochs)) as shares:
            if steps.is_joining:
                loading.warm_up(order.epoch(order.terms.seed, 0).batch(0)[:STAND_INS])
            for share in shares:
                yield loading.load(share)

    def _loop(self, order: Order, epochs: int) -> Generator[Share, None, None]:
        self._state.check_model()
        return super()._loop(order, epochs)

    def _step(self) -> Iterator[Share]:
        steps, reducer = self._steps, self._reducer
        self._state.check_optimizers()
        reducer.begin_step()
        while True:
            self._share = steps.take()
            reducer.begin_batch(self._share)
            try:
                yield self._share
            finally:
                reducer.end_batch()
            if not reducer.is_accumulating:
                return
            if not steps.has_more:
                # The script may still step its optimizer, and all must then have one gradient.
                reducer.average()
                steps.finish_step(counts=False)
                return
