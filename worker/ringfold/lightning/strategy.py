"""`ringfold.lightning.ElasticStrategy`."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from ringfold.api.group import Group
from ringfold.elastic.local.settings import Local
from ringfold.lightning import internals, refusals
from ringfold.lightning.effects import Effects
from ringfold.lightning.evaluation import SharedEvaluation
from ringfold.lightning.fitting import Fitting
from ringfold.lightning.logs import Logs
from ringfold.process import user_files
from ringfold.state.store import Location
from ringfold.torch.training import hosted
from ringfold.torch.training.hosted import Hosted, Options
from ringfold.torch.training.shadows import shadowing

# Each worker runs a tuner's trials alone, and then needs the file that it has put its model in.
_TRIAL_FILE = ".lr_find_"


class ElasticStrategy(ParallelStrategy):
    """Makes `Trainer.fit` survive kills, joins and SIGTERM.

    The loader's batch is the global one, which the workers share, so `world_size` stays 1. The
    arguments are those of `ringfold.Elastic`, and the `micro_batch` of its `steps`.
    """

    is_distributed = True  # Or Lightning would ignore `sync_dist`.

    def __init__(
        self,
        *,
        group: Group | None = None,
        checkpoints: Location | None = None,
        checkpoint_every: float = 600,
        compress: str | None = None,
        micro_batch: int | None = None,
        local: Local | None = None,
    ) -> None:
        super().__init__()
        self._options = Options(group, checkpoints, checkpoint_every, compress, micro_batch, local)
        self._held = contextlib.ExitStack()
        self._logs: Logs | None = None
        self._fitting: Fitting | None = None
        self._leaves_loader_unread = False

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return torch.device(self.parallel_devices[0])

    @property
    def global_rank(self) -> int:
        return self._logs.rank if self._logs else 0

    node_rank = global_rank

    @property
    def local_rank(self) -> int:
        """Workers come and go, so none can count on another of its host, as for `prepare_data`."""
        return 0

    @property
    def world_size(self) -> int:
        return 1

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _elastic(self) -> Hosted | None:
        return self._fitting.elastic if self._fitting else None

    # The course of a fit, a validation or a test.

    def setup_environment(self) -> None:
        if len(self.parallel_devices or ()) != 1:
            raise ValueError("ElasticStrategy needs devices=1: start a process for each device")
        super().setup_environment()
        trainer, held = self._trainer, self._held
        held.enter_context(internals.intercepting(trainer, self._run_stage, self._prepare_data))
        if trainer.state.fn != "fit":
            return
        refusals.check(trainer)
        self._group = self._options.attach(held)
        self._logs = Logs(trainer, hosted.rank_in(self._group))
        self._requeue = held.enter_context(internals.deferring_requeue(trainer, self._note_requeue))
        has_trials = any(isinstance(c, LearningRateFinder) for c in trainer.callbacks)
        if not (has_trials or trainer.fast_dev_run):
            self._leave_loader_unread()

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def process_dataloader(self, dataloader: Any) -> Any:
        return internals.Unread(dataloader) if self._leaves_loader_unread else dataloader

    def on_exception(self, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self) -> None:
        self._close(None)
        super().teardown()

    # Collectives. Each worker has the results of all, so most have nothing left to do.

    def barrier(self, name: str | None = None) -> None:
        if self._elastic is not None:
            self._elastic.gather("barrier")
        elif name == "pre_setup" and self._trainer.state.fn == "fit":
            hosted.founders_barrier(self._group)  # Rank 0 alone may have prepared the data.

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if src != 0:
            raise ValueError("ranks change in an elastic job, so only rank 0 can broadcast")
        return obj if self._elastic is None else self._elastic.gather("broadcast", obj)[0]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._fitting is not None and self._fitting.has_part_of_batch:
            raise ValueError(
                "all_gather cannot work in training_step, which gets only some rows of a batch and "
                "runs another number of times on each worker. Log, use a metric, or append to a "
                "list. For a loss over the whole batch, set micro_batch to the batch size"
            )
        tensors = self._own_values("all_gather", tensor)
        if len({each.shape for each in tensors}) > 1:
            raise ValueError("all_gather: the workers' tensors have different shapes")
        return torch.stack(tensors)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        op = str(getattr(reduce_op, "name", reduce_op or "sum")).lower().replace("avg", "mean")
        if op not in ("mean", "sum", "max", "min"):
            raise ValueError(f"ElasticStrategy reduces by mean, sum, max or min, not {reduce_op}")
        if not isinstance(tensor, Tensor) or len(found := self._own_values(op, tensor)) == 1:
            return tensor
        rows = torch.stack(found)
        if op in ("max", "min"):
            return rows.amax(0) if op == "max" else rows.amin(0)
        return rows.sum(0) / len(rows) if op == "mean" else rows.sum(0)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = (
            [decision] if self._elastic is None else self._elastic.gather("vote", bool(decision))
        )
        return bool(min(votes) if all else max(votes))

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        save = functools.partial(
            self.checkpoint_io.save_checkpoint, checkpoint, filepath, storage_options
        )
        if self._elastic is not None:
            self._elastic.by_first(save)
        elif self._is_own_file(filepath):
            save()

    def remove_checkpoint(self, filepath: Any) -> None:
        if self._is_own_file(filepath):
            self.checkpoint_io.remove_checkpoint(filepath)

    def _is_own_file(self, path: Any) -> bool:
        return self.global_rank == 0 or os.path.basename(path).startswith(_TRIAL_FILE)

    def _own_values(self, name: str, tensor: Tensor) -> list[Tensor]:
        """Each worker's, if training has left values on them that cover only their own parts."""
        fitting = self._fitting
        if not (fitting and fitting.elastic and self._trainer.training):
            return [tensor]
        if not (attribute := fitting.effects.own_attribute):
            return [tensor]
        found = fitting.elastic.gather(name, tensor)
        if name in ("sum", "all_gather") and len(found) > 1 and all(map(found[0].equal, found)):
            raise ValueError(
                f"training_step changes self.{attribute}, so this {name} may be of the whole epoch "
                "or of one worker's part. Keep its results in logs, metrics or lists alone"
            )
        return found

    def _run_stage(self, run_stage: Callable[[], Any]) -> Any:
        trainer = self._trainer
        if trainer.fast_dev_run or trainer.predicting:
            return run_stage()
        if trainer.training:
            assert self._logs is not None
            self._leave_loader_unread()
            self._fitting = Fitting(trainer, self._options, self._group, self._logs, self._requeue)
            with shadowing(trainer.fit_loop, run=self._fitting.run):
                return run_stage()
        with hosted.evaluating_apart_from_training(
            self._options, trainer.lightning_module
        ) as elastic:
            if elastic is None:
                return run_stage()
            loop = internals.evaluation_loop_of(trainer)
            with shadowing(
                loop, run=SharedEvaluation(trainer, loop, elastic, Effects(trainer)).run
            ):
                return run_stage()

    def _leave_loader_unread(self) -> None:
        loop, setup_data = self._trainer.fit_loop, self._trainer.fit_loop.setup_data

        def setup_unread() -> None:
            with shadowing(self, _leaves_loader_unread=True):
                setup_data()
            internals.FitParts(self._trainer).unwrap_loaders()

        self._held.enter_context(shadowing(loop, setup_data=setup_unread))

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        """The workers of a host take turns, so only the first has to download anything."""
        with (user_files.make_private_folder() / "prepare_data.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            prepare()

    def _note_requeue(self, number: int) -> None:
        if self._fitting is not None:
            self._fitting.requeue_signal = number

    def _close(self, error: BaseException | None) -> None:
        self._fitting = None
        self._held.__exit__(None if error is None else type(error), error, None)
