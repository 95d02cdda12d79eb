"""Takes torchmetrics' states apart and adds them up. Every private name of that library is here.

Each micro-batch updates a fresh state, as a rank of DDP would, so the states merge as those do.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import MeanMetric, Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean

from ringfold.torch.training.releases import require

require(
    torchmetrics, "1.9", {Metric: "_defaults _reductions _update_count _computed _forward_cache"}
)

State = tuple[int, dict[str, Any]]
"""How often a metric has been updated, and the values of its states."""


def state_of(metric: Any) -> State:
    return metric._update_count, {name: getattr(metric, name) for name in metric._defaults}


def load(metric: Any, state: State | None) -> None:
    """None clears it. Its own `reset` would clear the metrics that it is made of too."""

    def placed(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(metric.device, copy=state is None)
        return list(value) if state is None else value

    metric._update_count, values = state or (0, metric._defaults)
    metric._computed = None
    for name, value in values.items():
        setattr(metric, name, placed(value))


def batch_value(metric: Any) -> Any:
    """What its latest `forward` returned."""
    return metric._forward_cache


def running_value(metric: Any) -> Any:
    """What its `compute` has returned since it was last updated."""
    return metric._computed


@contextlib.contextmanager
def afresh(metric: Any) -> Iterator[None]:
    earlier, value = state_of(metric), metric._forward_cache
    load(metric, None)
    metric._forward_cache = None
    try:
        yield
    finally:
        load(metric, earlier)
        metric._forward_cache = value


def add_batch(
    metric: Any, states: Sequence[State], weights: Sequence[float], *, was_called: bool
) -> None:
    """If it `was_called` and not only updated, its `batch_value` becomes that of all `states`."""
    if isinstance(metric, MeanMetric) and all(n == each["weight"] for n, each in states):
        # Each part has given it a mean, which together must count as the batch's one.
        shares = (weight / (sum(weights) or 1) for weight in weights)
        states = [
            (count, {name: value * share for name, value in values.items()})
            for (count, values), share in zip(states, shares, strict=True)
        ]
    batch = _merged(metric, states)
    if was_called:
        with afresh(metric):
            load(metric, batch)
            value = metric.compute()
        metric._forward_cache = value
    load(metric, _merged(metric, [state_of(metric), batch]))


def _merged(metric: Any, states: Sequence[State]) -> State:
    states = [each for each in states if each[0]]
    if len(states) == 1:
        return states[0]
    counts, merged = [count for count, _ in states], dict[str, Any]()
    for name, reduce in metric._reductions.items():
        values = [each[name] for _, each in states]
        if isinstance(values[0], list):
            merged[name] = [item for each in values for item in each]
            continue
        values = [each.to(metric.device) for each in values]
        if reduce is dim_zero_cat:
            merged[name] = dim_zero_cat(values)
        elif reduce is dim_zero_mean:
            merged[name] = sum(n * each for n, each in zip(counts, values, strict=True)) / sum(
                counts
            )
        elif reduce is None:  # Its `compute` takes a row for each rank.
            axes = max(metric._defaults[name].ndim, min(each.ndim for each in values) - 1)
            merged[name] = torch.cat([each if each.ndim > axes else each[None] for each in values])
        else:
            merged[name] = reduce(torch.stack(torch.broadcast_tensors(*values)))
    return sum(counts), merged
