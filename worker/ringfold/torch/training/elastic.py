"""`ringfold.torch.Elastic`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from ringfold.api.group import Group
from ringfold.elastic.base import BaseElastic
from ringfold.elastic.local.settings import Local
from ringfold.elastic.sources.loaders import check_can_be_shared
from ringfold.state.store import Location
from ringfold.torch.training import sharding
from ringfold.torch.training.trainee import TorchTrainee


class Elastic(BaseElastic):
    """`ringfold.Elastic` for a torch model. Inside its loops, the gradients are averaged for you.

    Args:
        model: On its device, and not wrapped in DDP. It may be compiled, or under `fully_shard`.
        stateful: All else that training changes: optimizers, schedulers, scalers, modules, dicts.
        local: With it, each worker trains on by itself, and they merge now and then.
    """

    def __init__(
        self,
        model: nn.Module,
        *stateful: Any,
        group: Group | None = None,
        checkpoints: Location | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
        local: Local | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        trainee = self._make_trainee(model, stateful)
        options = group, checkpoints, checkpoint_every, compress, local
        super().__init__(trainee, lambda: sharding.replica_of(model), *options)
        self._gradients, held = trainee.gradients, self._held
        held.enter_context(self._gradients.hooked())
        held.callback(sharding.UnshardedHooks(trainee.modules, self._gradients.scale).close)
        machine = self._driver.machine
        held.enter_context(
            trainee.optimizers.watched(lambda: machine.is_in_a_step, self._whole_loss)
        )

    def batches(self, loader: DataLoader[Any], *, epochs: int = 1) -> Iterator[Any]:
        """Yields this worker's share of each of the loader's batches, and loads only that."""
        check_can_be_shared(loader)
        return self._shared(self._sources.of(loader), epochs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A batch whose `backward` runs in here forms one step with the next that is averaged."""
        was_syncing, self._gradients.is_syncing = self._gradients.is_syncing, False
        try:
            yield
        finally:
            self._gradients.is_syncing = was_syncing

    def _whole_loss(self, loss: Any) -> Any:
        return loss if self._shared_step is None else self.mean(loss)

    def _make_trainee(self, model: nn.Module, stateful: Sequence[Any]) -> TorchTrainee:
        return TorchTrainee(model, stateful)
