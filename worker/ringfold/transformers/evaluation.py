"""Shares out an evaluation's batches. The `Trainer`'s own loop then goes over all their results."""

import contextlib
import itertools
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderStateMixin
from transformers.trainer_pt_utils import find_batch_size

from ringfold.torch.training.hosted import Hosted
from ringfold.torch.training.shadows import shadowing
from ringfold.transformers.internals import TrlCounters


class _Found(NamedTuple):
    size: int | None
    inputs: Any
    """Only if the metrics want them."""
    outputs: tuple[Any, Any, Any]
    trl: list[Any]


class SharedEvaluation(DataLoaderStateMixin):
    """Takes the place of the loader. Accelerate asks it how long the last batch is."""

    def __init__(
        self, trainer: Any, elastic: Hosted, loader: Any, is_loss_only: bool, ignore_keys: Any
    ) -> None:
        self.gradient_state = trainer.accelerator.gradient_state
        self.dataset = getattr(loader, "dataset", None)
        self._trainer, self._elastic, self._loader = trainer, elastic, loader
        self._is_loss_only, self._ignore_keys = is_loss_only, ignore_keys
        self._predict, self._preprocess = (
            trainer.prediction_step,
            trainer.preprocess_logits_for_metrics,
        )
        self._trl = TrlCounters(trainer)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def prediction_step(*_: Any, **__: Any) -> Any:
            return self._outputs

        with (
            shadowing(
                self._trainer, prediction_step=prediction_step, preprocess_logits_for_metrics=None
            ),
            self._elastic.evaluating(
                getattr(self._loader, "base_dataloader", self._loader)
            ) as self._map,
        ):
            self.begin()
            try:
                yield
            finally:
                self.end()
                self._trainer.callback_handler.eval_dataloader = self._loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        args = self._trainer.args
        # That setting is for logits that do not all fit in memory.
        results = self._map.results(self._compute, batches_a_worker=args.batch_eval_metrics or None)
        for result, following in itertools.pairwise(itertools.chain(results, [None])):
            found = _Found(*result or ())
            self.end_of_dataloader = following is None
            # A collator may make several rows of a sample, as of a pair of preferences.
            rows = len(self.dataset) if isinstance(self.dataset, Sized) else found.size or 0
            self.remainder = 0 if args.dataloader_drop_last else rows % args.eval_batch_size
            self._outputs = found.outputs
            self._trl.add_batch([found.trl], [1.0])
            yield found.inputs or ({} if found.size is None else {"": torch.empty(found.size, 0)})

    def _compute(self, inputs: Any, _: int) -> _Found:
        trainer, size = self._trainer, find_batch_size(inputs)
        kept = dict(inputs) if "inputs" in trainer.args.include_for_metrics else None
        with self._elastic.on_its_own(), self._trl.captured(inputs) as trl:
            loss, logits, labels = self._predict(
                trainer.model, inputs, self._is_loss_only, ignore_keys=self._ignore_keys
            )
        if logits is not None and self._preprocess is not None:
            logits = self._preprocess(logits, labels)
        return _Found(size, kept, (loss, logits, labels), trl)
