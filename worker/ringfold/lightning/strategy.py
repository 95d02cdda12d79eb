"""`ringfold.lightning.ElasticStrategy`. Lightning's own loop runs, as it would in one process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from ringfold.api.group import Group
from ringfold.elastic.sources.loaders import check_can_be_shared
from ringfold.lightning.state import TrainerProgress
from ringfold.state.store import Location
from ringfold.torch.training.hosted import Hosted, Options, Place, rank_in

_ENDLESS = 2**40


class ElasticStrategy(ParallelStrategy):
    """Makes `Trainer.fit` survive kills, joins and SIGTERM. Its arguments are `ringfold.Elastic`'s.

    The loader's batch is the global one, which the workers share, so `world_size` stays 1.
    """

    is_distributed = True  # Or Lightning would ignore `sync_dist`.

    def __init__(
        self,
        *,
        group: Group | None = None,
        checkpoints: Location | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
    ) -> None:
        super().__init__()
        self._options = Options(group, checkpoints, checkpoint_every, compress)
        self._held = contextlib.ExitStack()
        self._rank = 0
        self._elastic: Hosted | None = None
        self._batches: Iterator[Any] | None = None
        self._running: Hosted | None = None
        """Set from the first batch on. A joiner gets there alone, so until then nothing is sent."""
        self._is_in_training_step = False

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return torch.device(self.parallel_devices[0])

    @property
    def global_rank(self) -> int:
        return self._rank

    local_rank = global_rank

    @property
    def node_rank(self) -> int:
        return 0

    @property
    def world_size(self) -> int:
        return 1

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    # The course of a fit.

    def setup_environment(self) -> None:
        if len(self.parallel_devices or ()) != 1:
            raise ValueError("ElasticStrategy needs devices=1: start a process for each device")
        super().setup_environment()
        self._trainer._accelerator_connector.use_distributed_sampler = False
        if self._trainer.state.fn != "fit":
            return
        if self._trainer.reload_dataloaders_every_n_epochs:
            raise ValueError(
                "ElasticStrategy keeps one loader: drop reload_dataloaders_every_n_epochs"
            )
        loggers = self._trainer.loggers
        self._unversioned = [each for each in loggers if getattr(each, "_version", 0) is None]
        self._group = self._options.attach(self._held)
        self._rank = rank_zero_only.rank = rank_in(self._group)

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def process_dataloader(self, dataloader: Any) -> Any:
        if not self._trainer.training:
            return dataloader
        check_can_be_shared(dataloader)
        return _SharedLoader(dataloader, self._fetch)

    def on_train_start(self) -> None:
        trainer = self._trainer
        loader, *others = trainer.fit_loop._combined_loader.flattened
        if others:
            raise ValueError("ElasticStrategy shares out one training loader, not several")
        # A plateau scheduler must see the same value everywhere, even one without `sync_dist`.
        loop, monitored = (
            trainer.fit_loop.epoch_loop,
            trainer.fit_loop.epoch_loop._get_monitor_value,
        )
        loop._get_monitor_value = lambda key: self.broadcast(monitored(key))
        self._held.callback(delattr, loop, "_get_monitor_value")
        self._progress = TrainerProgress(trainer)
        schedulers = [config.scheduler for config in self.lr_scheduler_configs]
        stateful = [*self.optimizers, *schedulers, self._progress]
        self._elastic = elastic = Hosted(
            trainer.lightning_module,
            stateful,
            self._group,
            self._options,
            self._position,
            self._take_rank,
        )
        self._held.enter_context(elastic)
        epochs = _ENDLESS if trainer.max_epochs == -1 else trainer.max_epochs
        self._batches = elastic.batches(loader.given, epochs=epochs)
        self._progress.move_to(elastic.place(trainer.num_training_batches), has_epoch_begun=False)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._is_in_training_step = True
        try:
            return super().training_step(*args, **kwargs)
        finally:
            self._is_in_training_step = False

    def post_backward(self, closure_loss: Tensor) -> None:
        if self._running is not None:
            self._running.tell_rank()  # If rank 0 was lost in this step, the next logs it.

    def block_backward_sync(self) -> Any:
        return contextlib.nullcontext() if self._elastic is None else self._elastic.no_sync()

    def on_train_end(self) -> None:
        if self._running is not None:
            self._running.gather("the end", [])  # Whoever saves the model next must be alive.
        self._close(None)

    def on_exception(self, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self) -> None:
        self._close(None)
        super().teardown()

    # Collectives.

    def barrier(self, name: str | None = None) -> None:
        if self._running is not None:
            self._running.gather("barrier", [])

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if src != 0:
            raise ValueError("ranks change in an elastic job, so only rank 0 can broadcast")
        if self._running is None:
            return obj
        if isinstance(obj, Tensor):
            return obj.new_tensor(self._running.from_first(obj.tolist()))
        return self._running.from_first(obj)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Every worker validates on the whole set, so only training has anything to gather."""
        if self._running is None or not self._trainer.training:
            return tensor.unsqueeze(0)
        if sync_grads:
            raise ValueError("ElasticStrategy's all_gather has no gradient")
        rows = self._running.gather("all_gather", tensor.flatten().tolist())
        return tensor.new_tensor(rows).reshape(len(rows), *tensor.shape)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._running is None or not isinstance(tensor, Tensor):
            return tensor
        if not self._trainer.training:
            return self.broadcast(tensor)
        op = str(getattr(reduce_op, "name", reduce_op or "sum")).lower().replace("avg", "mean")
        if op not in ("mean", "sum", "max", "min"):
            raise ValueError(f"ElasticStrategy reduces by mean, sum, max or min, not {reduce_op}")
        if op == "mean" and self._is_in_training_step and tensor.is_floating_point():
            return self._running.mean(tensor.detach())
        rows = self._running.gather(op, tensor.flatten().tolist())
        dtype = torch.result_type(tensor, 1.0) if op == "mean" else tensor.dtype
        return tensor.new_tensor(getattr(rows, op)(axis=0), dtype=dtype).reshape(tensor.shape)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._running is None:
            return decision
        votes = self._running.gather("decision", [bool(decision)])
        return bool(votes.all() if all else votes.any())

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        save = super().save_checkpoint
        if self._running is None:
            save(*args, **kwargs)
        else:
            self._running.by_first(lambda: save(*args, **kwargs))

    def _fetch(self) -> Any:
        """A joiner enters here, once all the hooks before its first batch have run."""
        assert self._elastic is not None and self._batches is not None
        self._running = None  # After a preemption, callbacks must find nothing to send to.
        batch = next(self._batches)
        if not self._progress.is_under_way:
            position = self._elastic.place(self._trainer.num_training_batches)
            self._progress.move_to(position, has_epoch_begun=True)
            self._progress.is_under_way = True
        self._running = self._elastic
        return batch

    def _position(self) -> Place:
        trainer = self._trainer
        return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.ready

    def _take_rank(self, rank: int) -> None:
        is_promoted = rank == 0 and self._rank != 0
        self._rank = rank_zero_only.rank = rank
        if not is_promoted:
            return
        # A logger would empty the folder of the version that the lost worker wrote.
        for logger in self._unversioned:
            logger._version = None
        if (bar := self._trainer.progress_bar_callback) is not None:
            bar.enable()
            bar.on_train_start(self._trainer, self.lightning_module)
            bar.on_train_epoch_start(self._trainer, self.lightning_module)

    def _close(self, error: BaseException | None) -> None:
        self._running = self._elastic = self._batches = None
        self._held.__exit__(None if error is None else type(error), error, None)


class _SharedLoader:
    """Lightning counts an epoch's batches by its length, and so never reads past the epoch."""

    def __init__(self, given: Any, fetch: Callable[[], Any]) -> None:
        self.given = given
        self._fetch = fetch

    def __len__(self) -> int:
        return len(self.given)

    def __iter__(self) -> "_SharedLoader":
        return self

    def __next__(self) -> Any:
        return self._fetch()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("given"), name)
