"""Every private name of Lightning's that the adapter relies on."""

import collections
import contextlib
import csv
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from ringfold.torch.training.releases import importing, require
from ringfold.torch.training.shadows import shadowing

_TESTED = "2.6"
_DECIDING = "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation"

with importing(lightning, _TESTED):
    from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _TrainingEpochLoop
    from lightning.pytorch.loops.loop import _Loop
    from lightning.pytorch.loops.optimization import _AutomaticOptimization, _ManualOptimization
    from lightning.pytorch.loops.progress import _BaseProgress
    from lightning.pytorch.loops.utilities import _no_grad_context
    from lightning.pytorch.trainer import call
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
    from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
    from lightning.pytorch.trainer.connectors.logger_connector.result import (
        _ResultCollection,
        _ResultMetric,
    )
    from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

require(
    lightning,
    _TESTED,
    {
        Trainer: """
            _run_stage() _results _logger_connector _checkpoint_connector _data_connector
            _signal_connector _accelerator_connector _evaluation_loop
        """,
        LightningModule: "_current_fx_name _on_before_batch_transfer(batch,dataloader_idx)",
        ParallelStrategy: "_layer_sync",
        _FitLoop: """
            run() setup_data() reset() on_run_start() on_advance_start() on_advance_end()
            on_run_end() on_iteration_done() _combined_loader _data_fetcher _can_stop_early
        """,
        _TrainingEpochLoop: """
            reset() on_advance_end(data_fetcher) _should_check_val_fx(data_fetcher)
            update_lr_schedulers(interval,update_plateau_schedulers) _num_ready_batches_reached()
            _build_kwargs(kwargs,batch,batch_idx) _get_monitor_value(key) _batches_that_stepped
            _results
        """,
        _AutomaticOptimization: """
            _training_step(kwargs) _make_zero_grad_fn(batch_idx,optimizer)
            _optimizer_step(batch_idx,train_step_and_backward_closure)
        """,
        _ManualOptimization: "run(kwargs)",
        _EvaluationLoop: """
            run setup_data() reset() on_run_start() on_run_end() _store_dataloader_outputs()
            _build_kwargs(batch,batch_idx,dataloader_idx) _is_sequential _combined_loader _has_run
            _build_step_args_from_hook_kwargs(hook_kwargs,step_hook_name)
            _seen_batches_per_dataloader
        """,
        _LoggerConnector: """
            on_batch_start(batch,dataloader_idx) on_batch_end() update_train_step_metrics()
            update_eval_step_metrics(step) _first_loop_iter _callback_metrics
        """,
        _ResultCollection: "log batch_size",
        _ResultMetric: "has_reset _forward_cache cumulated_batch_size",
        _CheckpointConnector: "dump_checkpoint(weights_only)",
        _SignalConnector: "_slurm_sigusr_handler_fn(signum,_)",
        call: """
            _call_callback_hooks _call_lightning_module_hook _call_strategy_hook
            _call_callbacks_on_load_checkpoint _call_callbacks_load_state_dict
        """,
        ModelCheckpoint: " ".join([*_DECIDING, "_monitor_candidates(trainer)"]),
        WeightAveraging: "_average_model",
        CSVLogger: "_version _experiment",
        TensorBoardLogger: "_version _experiment",
        ExperimentWriter: "_check_log_dir_exists() _fs",
    },
)

_LOG_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("enable_graph", "add_dataloader_idx", "metric_attribute"),
)


# Setting up.


@contextlib.contextmanager
def intercepting(
    trainer: Any, run_stage: Callable[[Callable[[], Any]], Any], prepare: Callable[..., None]
) -> Iterator[None]:
    """Each function is given the one whose place it takes. A tuner's trials come before a stage."""
    trainer._accelerator_connector.use_distributed_sampler = False
    stock_stage, stock_prepare = trainer._run_stage, trainer._data_connector.prepare_data
    with (
        shadowing(trainer, _run_stage=lambda: run_stage(stock_stage)),
        shadowing(trainer._data_connector, prepare_data=lambda: prepare(stock_prepare)),
    ):
        yield


@contextlib.contextmanager
def deferring_requeue(trainer: Any, note: Callable[[int], None]) -> Iterator[Callable[[int], None]]:
    """Under Slurm, Lightning saves in a signal handler. Yields it, and installs `note`."""
    connector = trainer._signal_connector
    stock = connector._slurm_sigusr_handler_fn
    with shadowing(connector, _slurm_sigusr_handler_fn=lambda number, _: note(number)):
        yield lambda number: stock(number, None)


def syncs_batch_norm(trainer: Any) -> bool:
    return trainer.strategy._layer_sync is not None


def evaluation_loop_of(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop if trainer.training else trainer._evaluation_loop


def hook_in_hand(module: Any) -> str:
    return str(module._current_fx_name)


def as_hook(module: Any, name: str) -> contextlib.AbstractContextManager[None]:
    return shadowing(module, _current_fx_name=name)


def call_hooks(trainer: Any, name: str, *arguments: Any, callbacks: Any = None) -> None:
    """Of these callbacks, or of all."""
    with shadowing(trainer, callbacks=trainer.callbacks if callbacks is None else callbacks):
        call._call_callback_hooks(trainer, name, *arguments)


def call_module(trainer: Any, name: str, *arguments: Any) -> Any:
    return call._call_lightning_module_hook(trainer, name, *arguments)


def transferred(trainer: Any, batch: Any, loader_number: int = 0) -> Any:
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, loader_number)
    return call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=loader_number)


class Unread:
    """Lightning begins to read a loader as soon as it has one, which costs a stream a batch."""

    def __init__(self, given: Any) -> None:
        self.given = given

    def __len__(self) -> int:
        return len(self.given)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class FitParts:
    """The pieces of which Lightning makes its training loop."""

    def __init__(self, trainer: Any) -> None:
        self.fit, self._trainer = trainer.fit_loop, trainer
        self._epoch, self._logs = trainer.fit_loop.epoch_loop, trainer._logger_connector

    @property
    def loaders(self) -> list[Any]:
        combined = self.fit._combined_loader
        return [] if combined is None else list(combined.flattened)

    def unwrap_loaders(self) -> None:
        if self.loaders:
            self.fit._combined_loader.flattened = [
                each.given if isinstance(each, Unread) else each for each in self.loaders
            ]

    def restored_place(self) -> tuple[int, int]:
        """The epoch and the batch that one of Lightning's own checkpoints stands at."""
        epochs, batches = self.fit.epoch_progress.current, self._epoch.batch_progress
        place = epochs.processed, batches.current.processed * (epochs.started > epochs.processed)
        if self._trainer.lightning_module.automatic_optimization:
            self._epoch._batches_that_stepped = self._trainer.global_step
        else:
            self._epoch._batches_that_stepped = batches.total.processed
        self.stand_after_batch(batches.current.processed - 1, batches.total.processed)
        self._epoch._results.clear()
        for loop in _loops(self.fit):
            loop.on_iteration_done()  # It forgets that it is restarting.
        return place

    def stand_before_epoch(self, epoch: int) -> None:
        for count in (self.fit.epoch_progress.total, self.fit.epoch_progress.current):
            count.ready = count.started = count.processed = count.completed = epoch

    def begin_batches(self, *, is_in_mid_epoch: bool) -> None:
        if is_in_mid_epoch:
            self._logs._first_loop_iter = False  # Or its first log would clear the epoch's sums.
        else:
            self._epoch.reset()

    def stand_at_batch(self, number: int, *, is_last: bool, is_processed: bool) -> None:
        progress = self._epoch.batch_progress
        earlier_epochs = progress.total.completed - progress.current.completed
        for count, before in (progress.total, earlier_epochs + number), (progress.current, number):
            count.ready = count.started = before + 1
            count.processed, count.completed = before + is_processed, before
        progress.is_last_batch = is_last

    def stand_after_batch(self, number: int, total: int | None = None) -> None:
        progress = self._epoch.batch_progress
        if total is None:
            total = progress.total.completed - progress.current.completed + number + 1
        for count, done in (progress.total, total), (progress.current, number + 1):
            count.ready = count.started = count.processed = count.completed = done

    @property
    def batches_done(self) -> int:
        return int(self._epoch.batch_progress.current.completed)

    @property
    def has_seen_last_batch(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    def note_last_batch(self) -> None:
        self._epoch.batch_progress.is_last_batch = True

    @property
    def may_stop(self) -> bool:
        return bool(self.fit._can_stop_early)

    def begin_logs(self, batch: Any, size: int | None) -> None:
        self._logs.on_batch_start(batch)
        self._trainer._results.batch_size = size

    def end_logs(self) -> None:
        self._logs.on_batch_end()

    def write_logs(self) -> None:
        self._logs.update_train_step_metrics()

    def zero_grad(self) -> None:
        automatic = self._epoch.automatic_optimization
        if zero := automatic._make_zero_grad_fn(0, self._trainer.optimizers[0]):
            zero()

    def forward_and_backward(
        self, weigh: Callable[[Tensor], None], batch: Any, number: int
    ) -> dict[str, Any]:
        """Returns what `on_train_batch_end` would get. The loss is divided for accumulation."""
        trainer, module = self._trainer, self._trainer.lightning_module
        result = self._epoch.automatic_optimization._training_step(self._arguments(batch, number))
        if result.closure_loss is None:
            return {}
        weigh(result.closure_loss)
        loss = trainer.precision_plugin.pre_backward(result.closure_loss, module)
        trainer.precision_plugin.backward(loss, module, trainer.optimizers[0])
        return dict(result.asdict())

    def step_optimizer(self, number: int, closure: Callable[[], Any]) -> None:
        self._epoch.automatic_optimization._optimizer_step(number, closure)

    def step_manually(self, batch: Any, number: int) -> dict[str, Any]:
        return dict(self._epoch.manual_optimization.run(self._arguments(batch, number)))

    def step_schedulers(self, *intervals: str) -> None:
        for interval in intervals:
            if interval == "step" or self.has_seen_last_batch:
                self._epoch.update_lr_schedulers(interval, update_plateau_schedulers=False)

    def is_validation_due(self) -> bool:
        return bool(self._epoch._should_check_val_fx(self.fit._data_fetcher))

    def end_batch(self, *, validates: bool, counts: bool = True) -> None:
        """Unless it `counts`, it only validates."""
        others: dict[str, Any] = {}
        if not counts:
            others = {"update_lr_schedulers": lambda *_, **__: None}
            others["_batches_that_stepped"] = self._epoch._batches_that_stepped
        with shadowing(self._epoch, _should_check_val_fx=lambda _: validates, **others):
            self._epoch.on_advance_end(self.fit._data_fetcher)

    @contextlib.contextmanager
    def monitoring_alike(self, agree: Callable[[Any], Any], *, savers_too: bool) -> Iterator[None]:
        """A plateau scheduler must see the same value on every worker, and so must a saver."""
        readers = [(self._epoch, "_get_monitor_value")]
        if savers_too:
            savers = (each for each in self._trainer.callbacks if isinstance(each, ModelCheckpoint))
            readers += [(each, "_monitor_candidates") for each in savers]
        with contextlib.ExitStack() as held:
            for owner, name in readers:
                held.enter_context(shadowing(owner, **{name: _Agreed(owner, name, agree)}))
            yield

    def _arguments(self, batch: Any, number: int) -> Any:
        return self._epoch._build_kwargs(collections.OrderedDict(), batch, number)

    # State.

    def counters(self) -> dict[str, Any]:
        return {
            "trackers": {name: each.state_dict() for name, each in _trackers(self.fit).items()},
            "stepped": self._epoch._batches_that_stepped,
            "accumulation": self._trainer.accumulate_grad_batches,
        }

    def load_counters(self, counters: Mapping[str, Any]) -> None:
        for name, tracker in _trackers(self.fit).items():
            tracker.load_state_dict(counters["trackers"][name])
        self.stand_after_batch(self.batches_done - 1)  # It may have been saved as a step began.
        self._epoch._batches_that_stepped = counters["stepped"]
        self._trainer.accumulate_grad_batches = counters["accumulation"]

    @property
    def latest_metrics(self) -> dict[str, Tensor]:
        metrics: dict[str, Tensor] = self._logs._callback_metrics
        return metrics

    def sums(self) -> list[Any]:
        """What `self.log` has added up in this epoch."""
        return [
            [
                {name: getattr(each.meta, name) for name in _LOG_OPTIONS}
                | {"reduce_fx": each.meta.reduce_fx.__name__, "sync_dist": each.meta.sync.should}
                | {"rank_zero_only": each.meta.sync.rank_zero_only},
                {n: vars(each).get(n) for n in ("value", "cumulated_batch_size", "_forward_cache")}
                if each.is_tensor
                else {},
            ]
            for each in self._epoch._results.values()
            if not each.has_reset
        ]

    def load_sums(self, sums: list[Any]) -> None:
        results, module = self._epoch._results, self._trainer.lightning_module
        results.clear()
        for options, values in sums:
            value = values["value"] if values else module.get_submodule(options["metric_attribute"])
            reduce = self._trainer.strategy.reduce
            results.log(**options, value=value, batch_size=1, sync_dist_fn=reduce)
            restored = results[f"{options['fx']}.{options['name']}"]
            vars(restored).update({name: each for name, each in values.items() if each is not None})
            restored.to(module.device)

    def checkpoint(self) -> dict[str, Any]:
        """Lightning's own, by way of all the hooks that add to it."""
        return dict(self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False))

    def restore_callbacks(self, checkpoint: dict[str, Any]) -> None:
        call._call_callbacks_on_load_checkpoint(self._trainer, checkpoint)
        call._call_callbacks_load_state_dict(self._trainer, checkpoint)


class _Agreed:
    """Stands in for a method. A copy or a pickle of its owner gets the plain one."""

    def __init__(self, owner: Any, name: str, agree: Callable[[Any], Any]) -> None:
        self._plain, self._agree = functools.partial(getattr(type(owner), name), owner), agree

    def __call__(self, argument: Any) -> Any:
        return self._agree(self._plain(argument))

    def __reduce__(self) -> Any:
        return functools.partial, (self._plain.func, *self._plain.args)


def average_models(trainer: Any) -> list[Any]:
    return [each._average_model for each in trainer.callbacks if isinstance(each, WeightAveraging)]


def decisions_of(callback: Any) -> dict[str, Any]:
    """A `ModelCheckpoint` goes by these in making its calls, and leaves them out of its state."""
    return {name: getattr(callback, name) for name in _DECIDING if hasattr(callback, name)}


def note_saved(callback: Any, step: int) -> None:
    callback._last_global_step_saved = step


class EvaluationParts:
    """The pieces of which Lightning makes its loop of validation or of testing."""

    def __init__(self, trainer: Any, loop: Any) -> None:
        self._trainer, self._loop, self._logs = trainer, loop, trainer._logger_connector
        self.stage = "test" if trainer.testing else "validation"

    @property
    def is_sequential(self) -> bool:
        return bool(self._loop._is_sequential)

    def run(self, evaluate: Callable[[Any, int, float], None]) -> Any:
        """`evaluate` gets each loader, its number, and how many of its batches to take."""

        def run(loop: Any) -> Any:
            loop._results.clear()  # Lightning refuses a name that its own loop logged otherwise.
            loaders = list(loop._combined_loader.flattened)
            loop._combined_loader.flattened = list(map(Unread, loaders))
            try:
                loop.reset()
            finally:
                loop._combined_loader.flattened = loaders
            loop.on_run_start()
            for number, (loader, most) in enumerate(zip(loaders, loop.max_batches, strict=True)):
                evaluate(loader, number, most)
                loop._store_dataloader_outputs()
            results = loop.on_run_end()
            loop._results.clear()
            return results

        return _no_grad_context(run)(self._loop)

    def arguments(self, batch: Any, number: int, loader_number: int) -> Any:
        return self._loop._build_kwargs(batch, number, self._named(loader_number))

    def step(self, arguments: Any) -> Any:
        name = f"{self.stage}_step"
        values = self._loop._build_step_args_from_hook_kwargs(arguments, name)
        return call._call_strategy_hook(self._trainer, name, *values)

    @contextlib.contextmanager
    def counting_batch(self, loader_number: int, *, is_last: bool) -> Iterator[None]:
        loop, progress = self._loop, self._loop.batch_progress
        progress.is_last_batch = is_last
        progress.increment_ready()
        self._logs.on_batch_start(None, self._named(loader_number))
        progress.increment_started()
        progress.increment_processed()
        yield
        self._logs.on_batch_end()
        progress.increment_completed()
        loop._has_run = True
        self._logs.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader_number])
        loop._seen_batches_per_dataloader[loader_number] += 1

    def _named(self, loader_number: int) -> int | None:
        return loader_number if self._loop.num_dataloaders > 1 else None


# Loggers that write into a folder for each version.


def has_versions(logger: Any) -> bool:
    return isinstance(logger, CSVLogger | TensorBoardLogger)


def picks_its_version(logger: Any) -> bool:
    return has_versions(logger) and logger._version is None


def set_version(logger: Any, version: int | str) -> None:
    logger._version, logger._experiment = version, None


def append_to_logs(logger: Any) -> None:
    """A `CSVLogger` would otherwise delete the file that it finds."""
    if isinstance(logger, CSVLogger) and logger._experiment is None:
        logger._experiment = _AppendingWriter(logger.log_dir)


class _AppendingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])


def _loops(loop: Any) -> Iterator[Any]:
    yield loop
    for value in vars(loop).values():
        if isinstance(value, _Loop):
            yield from _loops(value)


def _trackers(loop: Any, prefix: str = "") -> dict[str, Any]:
    found = {}
    for name, value in vars(loop).items():
        if isinstance(value, _BaseProgress):
            found[prefix + name] = value
        elif isinstance(value, _Loop):
            found |= _trackers(value, f"{prefix}{name}.")
    return found
