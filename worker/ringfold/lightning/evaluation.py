"""Shares out the batches of a validation or a test, and replays all their effects on every worker.

Every worker computes a loader's first batch. If that shows a step to add up its results in a way
that cannot be replayed, each goes on to compute all the others too, as one process would.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from ringfold.elastic.noting import Note
from ringfold.lightning import internals
from ringfold.lightning.effects import Effects, is_users
from ringfold.torch.training.hosted import Hosted

logger = logging.getLogger("ringfold")


class SharedEvaluation:
    """`run` takes the place of the method of that name of Lightning's `loop`."""

    def __init__(self, trainer: Any, loop: Any, elastic: Hosted, effects: Effects) -> None:
        self._trainer, self._loop, self._elastic, self._effects = trainer, loop, elastic, effects
        self._run_whole: Callable[[], Any] = loop.run
        self._has_warned = False

    def run(self) -> Any:
        self._loop.setup_data()
        self._parts = parts = internals.EvaluationParts(self._trainer, self._loop)
        step = getattr(self._trainer.lightning_module, f"{parts.stage}_step")
        reads_itself = is_param_in_hook_signature(step, "dataloader_iter", explicit=True)
        if self._loop.skip or reads_itself or not parts.is_sequential:
            return self._run_whole()
        return parts.run(self._evaluate)

    def _evaluate(self, loader: Any, loader_number: int, most: float) -> None:
        trainer, parts = self._trainer, self._parts
        stock = [each for each in trainer.callbacks if not is_users(each)]
        for number, record in enumerate(self._records(loader, loader_number, most)):
            arguments = parts.arguments(None, number, loader_number).values()
            with parts.counting_batch(loader_number, is_last=number + 1 == most):
                internals.call_hooks(
                    trainer, f"on_{parts.stage}_batch_start", *arguments, callbacks=stock
                )
                self._effects.replay([Note(1, record)])
                internals.call_hooks(
                    trainer, f"on_{parts.stage}_batch_end", None, *arguments, callbacks=stock
                )

    def _records(self, loader: Any, loader_number: int, most: float) -> Iterator[dict[str, Any]]:
        def compute(batch: Any, number: int) -> dict[str, Any]:
            return self._compute(batch, number, loader_number)

        with self._elastic.evaluating(loader) as shared:
            first = [compute(batch, 0) for _, batch in shared.batches(min(1, most))]
            yield from first
            own = first[0]["changed"] if first else ""
            if changed := max(self._elastic.gather("a validation's effects", own)):
                self._warn(changed)
                yield from (compute(loaded, each.number) for each, loaded in shared.batches(most))
                return
            for record in shared.results(compute, most):
                if record["changed"] and self._elastic.group.size > 1:
                    raise RuntimeError(
                        self._complaint(record["changed"], "but not in its first batch")
                    )
                yield record

    def _compute(self, batch: Any, number: int, loader_number: int) -> dict[str, Any]:
        trainer, parts = self._trainer, self._parts
        users = list(filter(is_users, trainer.callbacks))
        batch = internals.transferred(trainer, batch, loader_number)
        arguments = parts.arguments(batch, number, loader_number)

        def call(event: str, *outputs: Any) -> None:
            name = f"on_{parts.stage}_batch_{event}"
            internals.call_hooks(trainer, name, *outputs, *arguments.values(), callbacks=users)
            internals.call_module(trainer, name, *outputs, *arguments.values())

        with self._elastic.on_its_own(), self._effects.recording(batch, None) as record:
            call("start")
            call("end", parts.step(arguments))
        return vars(record)

    def _warn(self, attribute: str) -> None:
        if not self._has_warned and self._trainer.is_global_zero and self._elastic.group.size > 1:
            logger.warning("%s", self._complaint(attribute, "so every worker computes every batch"))
        self._has_warned = True

    def _complaint(self, attribute: str, consequence: str) -> str:
        return (
            f"{self._parts.stage}_step changes self.{attribute}, {consequence}. The workers can "
            "share only what it passes to self.log or to a metric, or appends to a list"
        )
