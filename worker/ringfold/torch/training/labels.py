"""Hugging Face's models take the mean of their loss over the labels that are not ignored."""

from collections.abc import Mapping
from typing import Any

import torch

from ringfold.elastic.noting import NotedStep
from ringfold.torch.training.hosted import Hosted

_IGNORED = -100


def count_of_labels(batch: Any, *, is_shifted: bool) -> float | None:
    """None if the batch has no such labels. A causal model predicts all but each row's first."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return None
    return float(((labels[..., 1:] if is_shifted else labels) != _IGNORED).sum())


class LabelWeights:
    """For a step whose loss is the plain mean of its batches' losses, each a mean over labels."""

    def __init__(self, elastic: Hosted, step: NotedStep, *, is_shifted: bool) -> None:
        self._elastic, self._step, self._is_shifted = elastic, step, is_shifted
        self._totals: dict[int, float] = {}

    def weigh(self, micro_batch: Any) -> None:
        step, count = self._step, count_of_labels(micro_batch, is_shifted=self._is_shifted)
        if count is None or not self._elastic.cuts_batches:
            return
        if len(step.work.batches) == 1:
            step.weigh(count)
        elif micro_batch["labels"].ndim > 1:
            step.weigh(count / self._total() * max(each.size for each in step.work.batches))
        elif count != step.piece.size:  # Images would be too dear to load for their labels.
            raise ValueError(
                f"a sample's only label is {_IGNORED}, so accumulated batches cannot be weighed as "
                "in one process. Drop such samples, or use a larger batch with micro_batch="
            )

    def _total(self) -> float:
        batch = self._step.piece.batch
        if batch.number not in self._totals:
            whole = self._elastic.whole(batch)
            self._totals[batch.number] = count_of_labels(whole, is_shifted=self._is_shifted) or 1
            self._elastic.seed(self._step.seed)  # Loading has seeded the generators for itself.
        return self._totals[batch.number]
