"""One call of `Trainer.fit`: Lightning's own parts and hooks, in a loop over `steps`.

`training_step` runs for each micro-batch, on the worker that has it. Every other hook runs on every
worker as often as in one process. The micro-batches of accumulated batches are computed together,
so all those batches' hooks for the start come before them, and all those for the end after.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils._pytree import tree_leaves

from ringfold.api.group import Group
from ringfold.elastic.local.wishes import Topic
from ringfold.elastic.noting import NotedShare, NotedStep
from ringfold.elastic.sources.base import Batch
from ringfold.lightning import attributes, internals
from ringfold.lightning.effects import Effects, is_users, merged_outputs
from ringfold.lightning.evaluation import SharedEvaluation
from ringfold.lightning.logs import Logs
from ringfold.lightning.state import Averages, TrainerProgress
from ringfold.torch.training.hosted import Hosted, Options
from ringfold.torch.training.loss_weights import LossWeights, is_causal
from ringfold.torch.training.shadows import shadowing

Step = NotedStep | NotedShare


class Fitting:
    """`run` takes the place of the method of that name of Lightning's loop."""

    def __init__(
        self,
        trainer: Any,
        options: Options,
        group: Group,
        logs: Logs,
        requeue: Callable[[int], None],
    ) -> None:
        self.elastic: Hosted | None = None
        self.effects = Effects(trainer)
        self.requeue_signal = 0
        """Slurm's, until the workers next agree, and then all `requeue`."""
        self.has_part_of_batch = self._has_agreed_to_stop = False
        self._requeue = requeue
        self._trainer, self._module = trainer, trainer.lightning_module
        self._options, self._group, self._logs = options, group, logs
        self._parts, self._is_causal = internals.FitParts(trainer), is_causal(self._module)

    def run(self) -> None:
        trainer, parts = self._trainer, self._parts
        parts.fit.setup_data()
        if parts.fit.skip:
            return
        torch.set_grad_enabled(True)
        place = parts.restored_place()
        parts.fit.on_run_start()
        self._progress = TrainerProgress(trainer, self.effects, self._logs)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        stateful = [*trainer.optimizers, *schedulers, self._progress]
        elastic = Hosted(self._module, stateful, self._group, self._options, self._logs.take_rank)
        loop = internals.evaluation_loop_of(trainer)
        evaluation = SharedEvaluation(trainer, loop, elastic, self.effects)
        averages = Averages(trainer)
        share_averages = functools.partial(
            elastic.follow_first, "averages", averages.save, averages.load
        )

        def validate() -> Any:
            share_averages()
            return evaluation.run()

        with (
            elastic,
            shadowing(self, elastic=elastic),
            shadowing(loop, run=validate),
            parts.monitoring_alike(trainer.strategy.broadcast, savers_too=elastic.is_local),
        ):
            if elastic.is_afresh:
                elastic.start_at(*place)
            for epoch in elastic.epochs_of(self):
                self._run_epoch(elastic, epoch)
            share_averages()
            elastic.gather("the end")  # Whoever saves the model next must be alive.
            parts.fit.on_run_end()

    def has_epoch(self, epoch: int) -> bool:
        self._parts.stand_before_epoch(epoch)
        return not self._parts.fit.done

    def is_epoch_cut_short(self) -> bool:
        stops = self._trainer.should_stop and self._parts.may_stop
        return bool(stops or self._progress.is_epoch_cut_short)

    def is_at_limit(self) -> bool:
        return bool(0 <= self._trainer.max_steps <= self._trainer.global_step)

    def _run_epoch(self, elastic: Hosted, epoch: int) -> None:
        trainer, parts, progress = self._trainer, self._parts, self._progress
        parts.stand_before_epoch(epoch)
        parts.fit.on_advance_start()
        parts.begin_batches(is_in_mid_epoch=elastic.is_in_mid_epoch)
        loader, *others = parts.loaders
        if others:
            raise ValueError("ElasticStrategy shares out one training loader, not several")
        self._batch_size = getattr(loader, "batch_size", None)
        most, accumulate = trainer.num_training_batches, trainer.accumulate_grad_batches
        steps: Any = (
            elastic.steps_of(self, loader, accumulate, most)
            if self._module.automatic_optimization
            else elastic.shares_of(self, loader, most)
        )
        with contextlib.closing(steps):
            for step in steps:
                if step.work.is_extra:
                    self._run_extra_step(elastic, step)
                    continue
                if progress.is_validation_due:
                    elastic.before_evaluation()
                    self._validate(elastic)
                if self.is_epoch_cut_short() or not self._run_step(elastic, step):
                    break
        is_cut_short = self.is_epoch_cut_short() or self.is_at_limit()
        if not (parts.has_seen_last_batch or is_cut_short):  # A stream shows its end only now.
            parts.note_last_batch()
            parts.step_schedulers("epoch")
            if trainer.val_check_batch == float("inf") and not progress.is_validation_due:
                parts.end_batch(validates=parts.is_validation_due(), counts=False)
        self._validate(elastic)
        parts.fit.on_advance_end()
        progress.is_epoch_cut_short = False
        self._agree(elastic)

    # A step.

    def _run_step(self, elastic: Hosted, step: Step) -> bool:
        """Returns False if a hook has ended the epoch first."""
        parts, batches = self._parts, step.work.batches
        self._step, self._has_replayed, self._shown = step, False, dict[int, Any]()
        for batch in batches:
            if not self._begin_batch(elastic, batch):
                return False
        last = batches[-1]
        if isinstance(step, NotedStep):
            step.gain = len(batches)
            parts.step_optimizer(last.number, functools.partial(self._closure, elastic, step))
        else:
            for piece in elastic.micro_batches(step):
                self._compute(piece, last, size=step.size, run=parts.step_manually)
            self._replay(step.notes[0])
        self._stand_at(last, is_processed=True)
        parts.step_schedulers("step", "epoch")
        self._end_batch(last)
        is_due, is_counted = parts.is_validation_due(), self._is_counted_validation_due()
        (self._progress.is_validation_due,) = self._agree(elastic, is_due, expected=[is_counted])
        parts.write_logs()
        if not self._progress.is_validation_due:
            parts.end_batch(validates=False)
        return True

    def _run_extra_step(self, elastic: Hosted, step: NotedStep) -> None:
        """It only repeats a lost worker's micro-batches, so Lightning must not count it."""
        parts, counters = self._parts, self._parts.counters()
        self._step, self._has_replayed, step.gain = step, True, len(step.work.batches)
        closure = functools.partial(self._closure, elastic, step)
        parts.step_optimizer(step.work.batches[-1].number, closure)
        parts.load_counters(counters)

    def _begin_batch(self, elastic: Hosted, batch: Batch) -> bool:
        trainer, parts = self._trainer, self._parts
        shown = None
        if self._is_read("batch", "on_train_batch_start") or self._is_read(
            "batch", "on_train_batch_end"
        ):
            shown = internals.transferred(trainer, elastic.whole(batch))
        self._shown[batch.number], versions = shown, _versions(shown)
        self._stand_at(batch, is_processed=False)
        parts.begin_logs(shown, batch.size if elastic.cuts_batches else None)
        internals.call_hooks(trainer, "on_train_batch_start", shown, batch.number)
        ends = internals.call_module(trainer, "on_train_batch_start", shown, batch.number) == -1
        if _versions(shown) != versions:
            raise RuntimeError(
                "on_train_batch_start has changed the batch, but training_step gets micro-batches "
                "that are loaded apart. Change them in on_after_batch_transfer"
            )
        if (
            self._hooks("on_train_batch_start", [self._module])
            and elastic.decide(Topic.START, [ends])[0]
        ):
            parts.note_last_batch()
            parts.step_schedulers("epoch")
            parts.stand_after_batch(batch.number)
            self._progress.is_epoch_cut_short = True
        elif batch is not self._step.work.batches[-1] and self._is_counted_validation_due():
            parts.end_batch(validates=True, counts=False)  # The weights are the same after it.
            self._agree(elastic)
        return not self.is_epoch_cut_short()

    def _closure(self, elastic: Hosted, step: NotedStep) -> Any:
        """An optimizer such as L-BFGS calls it several times."""
        parts, batches = self._parts, step.work.batches
        weights = LossWeights(elastic, step, is_shifted=self._is_causal)
        run = functools.partial(parts.forward_and_backward, weights.weigh)
        with torch.enable_grad():
            parts.zero_grad()
            for piece in elastic.micro_batches(step):
                self._stand_at(batch := step.piece.batch, is_processed=False)
                size = step.piece.size if elastic.cuts_batches else None
                weights.look_at(piece)
                self._compute(piece, batch, size=size, run=run)
            for batch, notes in zip(batches, step.notes, strict=True):
                self._stand_at(batch, is_processed=False)
                self._replay(notes)
                if self._outputs:
                    internals.call_hooks(self._trainer, "on_after_backward")
                    internals.call_module(self._trainer, "on_after_backward")
                if batch is not batches[-1] and not self._has_replayed:
                    with elastic.before_update():
                        self._end_batch(batch)
        self._has_replayed = True
        return self._outputs.get("loss")

    def _compute(self, piece: Any, batch: Batch, size: int | None, run: Callable[..., Any]) -> None:
        if piece is None:  # Lightning passes over such a batch.
            return
        piece = internals.transferred(self._trainer, piece)
        is_part = size is not None and size != batch.size
        with (
            shadowing(self, has_part_of_batch=is_part),
            self.effects.recording(piece, size) as record,
        ):
            outputs = run(piece, batch.number)
        is_wanted = self._is_read("outputs", "on_train_batch_end")
        record.outputs = {
            key: value
            for key, value in outputs.items()
            if key == "loss" or (is_wanted and attributes.can_be_sent(value))
        }
        record.weight = self._step.weight if isinstance(self._step, NotedStep) else size or 1
        self._step.note(vars(record))

    def _replay(self, notes: Any) -> None:
        self.effects.replay(notes, self._batch_size)
        changed = (note.value["changed"] for note in notes)
        self.effects.own_attribute = max(self.effects.own_attribute, *changed, "")
        self._outputs = merged_outputs(notes)

    def _end_batch(self, batch: Batch) -> None:
        arguments = self._outputs, self._shown.pop(batch.number), batch.number
        self._stand_at(batch, is_processed=True)
        internals.call_hooks(self._trainer, "on_train_batch_end", *arguments)
        internals.call_module(self._trainer, "on_train_batch_end", *arguments)
        self._parts.end_logs()
        self._parts.stand_after_batch(batch.number)

    def _stand_at(self, batch: Batch, *, is_processed: bool) -> None:
        trainer, batches = self._trainer, self._step.work.batches
        ends_stream = batch is batches[-1] and len(batches) < trainer.accumulate_grad_batches
        is_last = ends_stream or batch.number + 1 == trainer.num_training_batches
        self._parts.stand_at_batch(batch.number, is_last=is_last, is_processed=is_processed)

    # Validation, and what the workers must agree on.

    def _is_counted_validation_due(self) -> bool:
        """One that goes by the clock can wait for the step's end, where the workers agree."""
        return self._trainer.val_check_batch is not None and self._parts.is_validation_due()

    def _validate(self, elastic: Hosted) -> None:
        if self._progress.is_validation_due:
            self._parts.end_batch(validates=True)
            self._progress.is_validation_due = False
            self._agree(elastic)

    def _agree(self, elastic: Hosted, *flags: bool, expected: Sequence[bool] = ()) -> list[bool]:
        """A callback may go by the clock, or run on rank 0 alone."""
        trainer, own = self._trainer, (self.requeue_signal > 0, self._trainer.should_stop, *flags)
        stops = self._has_agreed_to_stop and trainer.should_stop
        requeues, stops, *agreed = elastic.decide(Topic.END, own, (False, stops, *expected))
        trainer.should_stop = self._has_agreed_to_stop = stops
        if requeues:
            number, self.requeue_signal = max(elastic.gather("the signal", self.requeue_signal)), 0
            if number:
                self._requeue(number)
        return agreed

    def _hooks(self, name: str, owners: list[Any]) -> list[Any]:
        unchanged = getattr(LightningModule, name), getattr(Callback, name)
        found = (getattr(owner, name) for owner in owners)
        return [each for each in found if getattr(each, "__func__", None) not in unchanged]

    def _is_read(self, parameter: str, name: str) -> bool:
        """Whether a hook of the user's looks at it. Otherwise it need not be loaded, or sent."""
        owners = [self._module, *filter(is_users, self._trainer.callbacks)]
        from_end = 2 if parameter == "batch" else 3
        return any(
            _reads(getattr(hook, "__func__", hook), from_end) for hook in self._hooks(name, owners)
        )


@functools.cache
def _reads(function: Any, from_end: int) -> bool:
    """Whether it may use its positional parameter at that distance from the last."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return True
    code, kinds = function.__code__, inspect.signature(function).parameters.values()
    names = [each.name for each in kinds if each.kind is each.VAR_POSITIONAL]
    plain = [each.name for each in kinds if each.kind is each.POSITIONAL_OR_KEYWORD]
    if names or any(each.default is not each.empty for each in kinds):
        names += plain[1:]
    else:
        names = plain[-from_end:][:1]
    used = (each.argval for each in dis.get_instructions(code) if "LOAD" in each.opname)
    mentioned = {
        name
        for each in used
        for name in (each if isinstance(each, tuple) else [each])
        if isinstance(name, str)
    }
    return any(name in mentioned or name in code.co_cellvars for name in names)


def _versions(batch: Any) -> list[Any]:
    return [
        (id(each), getattr(each, "_version", 0))
        for each in tree_leaves(batch)
        if torch.is_tensor(each)
    ]
