"""Weighs a framework's micro-batches, so that they add up to the loss of their whole batch.

A loss is seldom a mean over rows. A cross entropy leaves out ignored labels, and may weigh classes.
Its node in the autograd graph knows what it has divided by. Where compilation or a fused kernel
hides that, Hugging Face's convention for `labels` tells.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ringfold.elastic.noting import NotedStep
from ringfold.torch.training.hosted import Hosted

_IGNORED = -100
_MEAN = 1  # ATen's number for that reduction.
_CAUSAL_MODELS = "CausalLM", "LMHeadModel"
_ARITHMETIC = "AddBackward", "MulBackward", "DivBackward", "ToCopyBackward", "CloneBackward"
_MOST_OPERATIONS = 5


def count_of_labels(batch: Any, *, is_shifted: bool) -> float | None:
    """None if the batch has no such labels. A causal model predicts all but each row's first."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return None
    return float(((labels[..., 1:] if is_shifted else labels) != _IGNORED).sum())


def is_causal(model: torch.nn.Module) -> bool:
    return any(type(each).__name__.endswith(_CAUSAL_MODELS) for each in model.modules())


class LossWeights:
    """For a step whose loss is the plain mean of its batches' losses."""

    def __init__(self, elastic: Hosted, step: NotedStep, *, is_shifted: bool) -> None:
        self._elastic, self._step, self._is_shifted = elastic, step, is_shifted
        self._totals: dict[int, float] = {}

    def look_at(self, micro_batch: Any) -> None:
        """Before the script has it, since that may take its labels out."""
        self._count = count_of_labels(micro_batch, is_shifted=self._is_shifted)
        self._has_sequences = self._count is not None and micro_batch["labels"].ndim > 1

    def weigh(self, loss: torch.Tensor, *, is_summed: bool = False) -> None:
        """Just before the backward pass. A loss that `is_summed` over labels has its weight."""
        step, piece = self._step, self._step.piece
        if not self._elastic.cuts_batches or piece.size == piece.batch.size:
            return
        by_labels = None if is_summed else self._count, piece.size
        divisor, targets = next(_means_in(loss.grad_fn, _MOST_OPERATIONS), by_labels)
        if divisor is None:
            return
        if len(step.work.batches) == 1:
            if divisor != step.weight:
                step.weigh(divisor)
        elif self._has_sequences and divisor == self._count:
            step.weigh(divisor / self._total() * max(each.size for each in step.work.batches))
        elif divisor != targets:
            raise ValueError(
                "this loss ignores labels or weighs classes, and no worker knows by how much in a "
                "whole batch, so batches cannot be accumulated. Use one larger batch, and "
                "micro_batch= to need no more memory"
            )

    def _total(self) -> float:
        batch = self._step.piece.batch
        if batch.number not in self._totals:
            whole = self._elastic.whole(batch)
            self._totals[batch.number] = count_of_labels(whole, is_shifted=self._is_shifted) or 1
        self._elastic.seed(self._step.seed ^ 1)  # Whether or not loading has seeded them.
        return self._totals[batch.number]


def _means_in(node: Any, operations: int) -> Iterator[tuple[float, int]]:
    """For each cross entropy that the loss is made of: what it divides by, and its targets."""
    kind = type(node).__name__
    if kind.startswith("NllLoss") and node._saved_reduction == _MEAN:
        yield float(node._saved_total_weight), node._saved_target.numel()
    elif kind.startswith(_ARITHMETIC) and operations:
        for earlier, _ in node.next_functions:
            yield from _means_in(earlier, operations - 1)
