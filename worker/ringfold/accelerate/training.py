"""A script's loop over its training loader, as a loop over `steps`.

The script's body runs once for each micro-batch, and its `backward` moves the step on. When that
has ended the averaging, the rest of the body updates the model. Until then the gradients are out of
its sight, so whatever the body does to them between two micro-batches does no harm.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from ringfold.accelerate.internals import Prepared
from ringfold.elastic.noting import NotedStep
from ringfold.torch.training.hosted import Hosted
from ringfold.torch.training.loss_weights import LossWeights, is_causal

_END: Any = object()
_SKIPPED = (
    "the loop has passed over a micro-batch without accelerator.backward, so this worker might "
    "miss the update that the others make. To leave one out, multiply its loss by 0. If this loop "
    "evaluates, call model.eval() before it"
)


class TrainingLoop:
    def __init__(
        self, accelerator: Any, elastic: Hosted, prepared: Prepared, on_update: Callable[[], None]
    ) -> None:
        self._on_update = on_update
        self.is_half_updated = False
        """Whether the step in hand has gradients that no optimizer has used."""
        self._accelerator, self._elastic, self._prepared = accelerator, elastic, prepared
        self._shifts_labels = any(map(is_causal, prepared.models))
        self._hidden = contextlib.ExitStack()
        self._has_moved_on = self._has_gradients = False
        self._next = _END

    def micro_batches(self, loader: Any, first_batch: int) -> Generator[Any, None, None]:
        accumulate = self._accelerator.gradient_accumulation_steps
        steps = self._elastic.steps_of(None, loader, accumulate, first_batch=first_batch)
        with contextlib.ExitStack() as held:
            held.enter_context(contextlib.closing(steps))
            for optimizer in self._prepared.optimizers:
                held.enter_context(optimizer.register_step_post_hook(self._note_update))
            held.callback(setattr, self._accelerator, "sync_gradients", True)
            for step in steps:
                yield from self._run(step)

    def backward(self, loss: torch.Tensor, run: Callable[[], None]) -> None:
        step = self._step
        if self._has_moved_on:
            raise RuntimeError(
                "a micro-batch takes one backward, since a lost worker's must be computed again "
                "before the update. Add the losses up, or use ringfold.torch.Elastic"
            )
        self._hidden.close()
        if not self._has_gradients:
            self._check_last_step_was_used()
            self._elastic.begin_sums()  # The body may have cleared the gradients first.
        self._has_gradients = self.is_half_updated = True
        self._weights.weigh(loss)
        run()
        step.note((float(loss.detach().mean()), step.weight))
        self._move_on()
        if self._next is _END:
            losses = [note.value for notes in step.notes for note in notes]
            total = sum(weight for _, weight in losses) or 1
            loss.detach().fill_(sum(each * weight for each, weight in losses if weight) / total)

    def share(self, value: Any) -> list[Any]:
        """What a `gather` returns. Over a step's calls, that is each micro-batch's value once."""
        if not self._has_moved_on:
            raise RuntimeError(
                "a gather or a reduce before backward would see only this worker's micro-batch. "
                "Make it afterwards. Once sync_gradients is true, `loss` is the whole step's mean"
            )
        own = self._shown.setdefault(self._calls, [])
        self._calls += 1
        own += [value] if self._counts else []
        if self._next is not _END:
            return [value]
        gathered = self._elastic.gather("gather", own)
        gathered[self._elastic.group.rank] = own[-1:] if self._counts else []
        return [each for values in gathered for each in values] or [value]

    def _run(self, step: NotedStep) -> Iterator[Any]:
        step.needs_micro_batch, step.gain = True, len(step.work.batches)
        self._step, self._has_gradients = step, False
        self._weights = LossWeights(self._elastic, step, is_shifted=self._shifts_labels)
        self._shown: dict[int, list[Any]] = {}
        with contextlib.closing(self._elastic.micro_batches(step)) as self._batches, self._hidden:
            self._next = next(self._batches)
            while (batch := self._next) is not _END:
                self._weights.look_at(batch)
                self._has_moved_on, self._counts, self._calls = False, step.counts, 0
                self._elastic.seed(step.seed)  # The last body's end may have drawn numbers.
                yield batch
                if not self._has_moved_on:
                    raise RuntimeError(_SKIPPED)

    def _move_on(self) -> None:
        self._next, self._has_moved_on = next(self._batches, _END), True
        self._accelerator.sync_gradients = self._next is _END
        if self._next is not _END:
            self._hidden.enter_context(self._elastic.hiding_gradients())

    def _note_update(self, *_: Any) -> None:
        self.is_half_updated = False
        self._on_update()

    def _check_last_step_was_used(self) -> None:
        parameters = (each for model in self._prepared.models for each in model.parameters())
        if self.is_half_updated and any(p.grad is not None and p.grad.any() for p in parameters):
            raise RuntimeError(
                "the script accumulates gradients by counting batches, but each worker gets its "
                "own number of micro-batches. Pass gradient_accumulation_steps to the Accelerator, "
                "and call optimizer.step() for every micro-batch"
            )
