"""One call of `Trainer.train`: the `Trainer`'s own parts and events, in a loop over `steps`."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR
from transformers.trainer_callback import DefaultFlowCallback, TrainerControl

from ringfold.elastic.local.wishes import Topic
from ringfold.elastic.noting import NotedStep
from ringfold.torch.training.hosted import Hosted, Options, rank_in
from ringfold.torch.training.loss_weights import LossWeights
from ringfold.torch.training.shadows import shadowing
from ringfold.transformers.internals import Parts, TrlCounters
from ringfold.transformers.roles import Roles
from ringfold.transformers.state import TrainerProgress


class _Found(NamedTuple):
    """A micro-batch's note."""

    loss: float
    weight: float
    operations: float
    tokens: int
    trl: list[Any]


class Training:
    def __init__(self, trainer: Any, ignore_keys: Any) -> None:
        self.elastic: Hosted | None = None
        self._trainer, self._ignore_keys = trainer, ignore_keys
        self._parts, self._trl = Parts(trainer), TrlCounters(trainer)

    def run(self, options: Options, resume: str | None) -> Any:
        trainer, parts = self._trainer, self._parts
        with contextlib.ExitStack() as held:
            group = options.attach(held)
            roles = held.enter_context(contextlib.closing(Roles(trainer)))
            trainer.accelerator.free_memory()
            loader = trainer.get_train_dataloader()  # Its seeds must not depend on the rank.
            roles.take_rank(rank_in(group))
            epochs, steps, _, samples, _, self._batches_an_epoch, max_steps = (
                trainer.set_initial_training_values(trainer.args, loader)
            )
            place = parts.begin_state(max_steps, steps, epochs, resume)
            # Under a launcher that sets LOCAL_RANK, Accelerate would otherwise wrap it in DDP.
            bare = functools.partial(trainer.accelerator.prepare_model, evaluation_mode=True)
            with shadowing(trainer.accelerator, prepare_model=bare):
                self._model = parts.prepared_model(max_steps, loader, resume)
            self._model.zero_grad()

            self._progress = TrainerProgress(trainer, roles)
            optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
            stateful = optimizer, trainer.lr_scheduler, trainer.accelerator.scaler, self._progress
            given = [each for each in stateful if each is not None]
            self.elastic = elastic = Hosted(trainer.model, given, group, options, roles.take_rank)
            held.enter_context(elastic)
            self._start_time = time.time()
            parts.begin_counting_speed()
            roles.begin()
            if elastic.is_afresh:
                elastic.start_at(*place)
                if trainer.args.eval_on_start:
                    parts.evaluate_at_start(self._ignore_keys)
            for epoch in elastic.epochs_of(self):
                self._run_epoch(elastic, epoch, loader)
            elastic.gather("the end")  # Whoever saves the model next must be alive.
            return parts.finish(samples, self._start_time)

    def has_epoch(self, epoch: int) -> bool:
        is_over = self._progress.decisions.has_stopped_early or self.is_at_limit()
        return epoch < self._trainer.state.num_train_epochs and not is_over

    def is_epoch_cut_short(self) -> bool:
        return self._progress.decisions.cuts_epoch or self._progress.decisions.has_stopped_early

    def is_at_limit(self) -> bool:
        return bool(self._trainer.state.global_step >= self._trainer.state.max_steps)

    def _run_epoch(self, elastic: Hosted, epoch: int, loader: Any) -> None:
        self._epoch, plain = epoch, getattr(loader, "base_dataloader", loader)
        self._tell("on_epoch_begin")
        if hasattr(loader, "set_epoch"):
            loader.set_epoch(epoch)
        accumulate = self._trainer.args.gradient_accumulation_steps
        with contextlib.closing(elastic.steps_of(self, plain, accumulate)) as steps:
            for step in steps:
                if step.work.is_extra:
                    self._compute(elastic, step)
                    self._step_optimizer()
                    continue
                if self._progress.decisions.evaluates:
                    elastic.before_evaluation()
                    self._evaluate_and_save(elastic)
                    if self.is_epoch_cut_short():
                        break
                self._tell("on_step_begin")
                self._compute(elastic, step)
                self._update(elastic, step)
                self._decide_and_log(elastic)
                if not self._progress.decisions.evaluates:
                    self._evaluate_and_save(elastic)
        self._evaluate_and_save(elastic)
        self._tell("on_epoch_end")
        self._decide_and_log(elastic)
        self._evaluate_and_save(elastic)
        self._progress.decisions.cuts_epoch = False

    # A step.

    def _compute(self, elastic: Hosted, step: NotedStep) -> None:
        """Each micro-batch's loss is a mean of its own, and its weight makes up the step's."""
        trainer, parts = self._trainer, self._parts
        trainer.current_gradient_accumulation_steps = 1
        self._model.train()  # A hot spare has no `training_step` to do these.
        getattr(trainer.optimizer, "train", lambda: None)()
        weights = LossWeights(elastic, step, is_shifted=parts.shifts_labels)
        for inputs in elastic.micro_batches(step):
            weights.look_at(inputs)
            if (count := parts.counted_labels(inputs)) is not None:
                step.weigh(float(count))
            operations, tokens = trainer.floating_point_ops(inputs), parts.input_tokens(inputs)
            backward = functools.partial(self._backward, weights, count is not None)
            with (
                self._trl.captured(inputs) as trl,
                shadowing(trainer.accelerator, backward=backward),
            ):
                divisor = None if count is None else torch.as_tensor(count).clamp(min=1)
                loss = trainer.training_step(self._model, inputs, divisor)
            step.note(_Found(float(loss), step.weight, float(operations), tokens, trl))

        batches = [[_Found(*note.value) for note in notes] for notes in step.notes]
        if step.work.is_extra:
            return
        found = [each for batch in batches for each in batch]
        total = sum(each.weight for each in found)
        loss = sum(each.loss * each.weight for each in found if each.weight) / (total or 1)
        is_filtered = trainer.args.logging_nan_inf_filter and not math.isfinite(loss)
        parts.add_loss(None if is_filtered or not found else loss)
        # Under local steps the notes cover only this site's samples, which stand for the rest.
        noted = sum(note.size for notes in step.notes for note in notes)
        factor = sum(batch.size for batch in step.work.batches) / (noted or 1)
        trainer.current_flos += factor * sum(each.operations for each in found)
        trainer.state.num_input_tokens_seen += round(factor * sum(each.tokens for each in found))
        for batch in filter(None, batches):
            self._trl.add_batch([each.trl for each in batch], [each.weight for each in batch])
        for _ in batches[1:]:
            self._tell("on_substep_end")

    def _backward(self, weights: LossWeights, is_summed: bool, loss: Any, **options: Any) -> None:
        accelerator = self._trainer.accelerator
        weights.weigh(loss, is_summed=is_summed)
        type(accelerator).backward(accelerator, loss, **options)

    def _step_optimizer(self, tell: Callable[[str], None] = lambda event: None) -> None:
        trainer, parts = self._trainer, self._parts
        trainer.accelerator.sync_gradients = True
        norm = parts.clip(self._model)
        tell("on_pre_optimizer_step")
        trainer.optimizer.step()
        tell("on_optimizer_step")
        self._progress.last = [norm, parts.learning_rate()]
        self._model.zero_grad()

    def _update(self, elastic: Hosted, step: NotedStep) -> None:
        trainer = self._trainer
        self._step_optimizer(self._tell)
        follows_metric = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        # Under local steps, one site's overflow must not put its schedule behind the others'.
        is_skipped = trainer.accelerator.optimizer_step_was_skipped and not elastic.is_local
        if not (follows_metric or is_skipped):
            trainer.lr_scheduler.step()
        trainer.state.global_step += 1
        batches = step.work.batches[-1].number + 1
        trainer.state.epoch = self._epoch + batches / self._batches_an_epoch
        self._tell("on_step_end")

    # What the callbacks ask for.

    def _decide_and_log(self, elastic: Hosted) -> None:
        """A callback may go by the clock, or run on rank 0 alone, so the workers must agree."""
        control, decisions = self._trainer.control, self._progress.decisions
        asked = control.should_evaluate, control.should_save, control.should_log
        if elastic.is_unmerged:  # Logging makes no call, so each worker may do it or not.
            later, logs = self._agree(elastic, *asked[:2], expected=self._planned()), asked[2]
        else:
            *later, logs = self._agree(elastic, *asked)
        expected = tuple(later)
        if logs:

            def put_off(control: Any) -> None:
                later[:] = later[0] or control.should_evaluate, later[1] or control.should_save
                control.should_evaluate = control.should_save = False

            with self._hearing("on_log", put_off):
                self._act(logs=True)
        if logs or elastic.is_unmerged:
            later = self._agree(elastic, *later, expected=expected)
        decisions.evaluates, decisions.saves = later

    def _planned(self) -> tuple[bool, bool]:
        """Whether the arguments call for an evaluation and a save, and no callback could differ."""
        trainer = self._trainer
        control = DefaultFlowCallback().on_step_end(trainer.args, trainer.state, TrainerControl())
        return control.should_evaluate, control.should_save

    def _hearing(self, event: str, react: Callable[[Any], None]) -> AbstractContextManager[None]:
        """The `Trainer` acts at once on what callbacks ask for in that event."""
        handler = self._trainer.callback_handler
        tell = getattr(handler, event)

        def told(*arguments: Any, **options: Any) -> Any:
            react(control := tell(*arguments, **options))
            return control

        return shadowing(handler, **{event: told})

    def _evaluate_and_save(self, elastic: Hosted) -> None:
        decisions = self._progress.decisions
        if decisions.evaluates or decisions.saves:

            def agree_on_saving(control: Any) -> None:
                (control.should_save,) = self._agree(elastic, control.should_save)

            with self._hearing("on_evaluate", agree_on_saving):
                self._act(evaluates=decisions.evaluates, saves=decisions.saves)
            decisions.evaluates = decisions.saves = False
            self._agree(elastic)

    def _agree(self, elastic: Hosted, *flags: bool, expected: Sequence[bool] = ()) -> list[bool]:
        control, decisions = self._trainer.control, self._progress.decisions
        stops_early = control.should_training_stop and not self.is_at_limit()
        own = stops_early, control.should_epoch_stop, *flags
        stops, cuts, *agreed = elastic.decide(Topic.END, own, (False, False, *expected))
        decisions.has_stopped_early |= stops
        decisions.cuts_epoch |= cuts
        return agreed

    def _act(self, *, logs: bool = False, evaluates: bool = False, saves: bool = False) -> None:
        control = self._trainer.control
        control.should_log, control.should_evaluate, control.should_save = logs, evaluates, saves
        self._parts.log_evaluate_and_save(
            self._model, self._epoch, self._ignore_keys, self._start_time, self._progress.last
        )

    def _tell(self, event: str) -> None:
        trainer = self._trainer
        handle = getattr(trainer.callback_handler, event)
        trainer.control = handle(trainer.args, trainer.state, trainer.control)
