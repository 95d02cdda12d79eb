"""Records what a step logs, updates and collects, and repeats that on every worker.

A worker computes only its own micro-batches, or its own batches of an evaluation. After a replay of
all their records, it has the logs, the metrics and the lists that one process would have.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor, nn
from torchmetrics import Metric

from ringfold.elastic.noting import Note
from ringfold.lightning import attributes, internals, metrics
from ringfold.torch.training.shadows import shadowing

_ORDER = "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist"


@dataclasses.dataclass
class Record:
    logs: dict[tuple[str, str, int], dict[str, Any]] = dataclasses.field(default_factory=dict)
    """By the hook, the name, and how often the hook has logged that name before."""
    states: dict[str, tuple[metrics.State, bool]] = dataclasses.field(default_factory=dict)
    appended: dict[attributes.Path, list[Any]] = dataclasses.field(default_factory=dict)
    changed: str = ""
    """An attribute whose change no other worker can repeat."""
    outputs: Any = None
    weight: float = 1.0
    """That of its loss in its batch's."""


def is_users(callback: Any) -> bool:
    is_stock = type(callback).__module__.startswith("lightning.")
    return isinstance(callback, LambdaCallback) or not (
        is_stock or isinstance(callback, ProgressBar)
    )


class Effects:
    def __init__(self, trainer: Any) -> None:
        self.own_attribute = ""
        """One that training has changed, and that so covers only this worker's micro-batches."""
        self._module = trainer.lightning_module
        self._owners = [self._module, *filter(is_users, trainer.callbacks)]
        self._lists: list[attributes.Path] = []
        self._log = torch.compiler.disable(self._record_log)

    @contextlib.contextmanager
    def recording(self, batch: Any, size: int | None) -> Iterator[Record]:
        """`size` counts the samples, if that is known."""
        self._record, self._batch, self._size = Record(), batch, size
        record, self._metrics = self._record, self._find_metrics()
        watch = attributes.Watch(self._owners)
        with contextlib.ExitStack() as held:
            for owner in self._owners:
                held.enter_context(shadowing(owner, log=self._log))
            for metric in self._metrics.values():
                held.enter_context(metrics.afresh(metric))
            yield record
            for name, metric in self._metrics.items():
                if (state := metrics.state_of(metric))[0]:
                    record.states[name] = state, metrics.batch_value(metric) is not None
        record.appended, record.changed = watch.take()
        self._batch = None

    def replay(self, notes: Sequence[Note], batch_size: int | None = None) -> None:
        """Takes the records of one batch's parts. `batch_size` is that of its loader."""
        records, found = [Record(**note.value) for note in notes], self._find_metrics()
        for name in dict.fromkeys(name for record in records for name in record.states):
            parts = [(*r.states[name], r.weight) for r in records if name in r.states]
            states, calls, shares = zip(*parts, strict=True)
            metrics.add_batch(found[name], states, shares, was_called=any(calls))
        for path in dict.fromkeys(path for record in records for path in record.appended):
            attributes.list_at(self._owners, path).extend(_appended(path, notes))
            if path not in self._lists:
                self._lists.append(path)
        for key in dict.fromkeys(key for record in records for key in record.logs):
            logs = [(r.logs[key], r.weight) for r in records if key in r.logs]
            first, options = logs[0][0], logs[0][0]["options"]
            weights, total = _weights(logs, batch_size)
            if "value" not in first:
                value = found[first["metric"]]
            elif first.get("is running") and first["metric"] in records[0].states:
                value = found[first["metric"]].compute()
            elif first.get("is running") is False and len(notes) > 1:
                value = metrics.batch_value(found[first["metric"]])
            else:
                value = _reduced([log["value"] for log, _ in logs], weights, options)
            with internals.as_hook(self._module, key[0]):
                self._module.log(key[1], value, **options | {"batch_size": total})

    def state(self) -> dict[str, Any]:
        states = {name: metrics.state_of(metric) for name, metric in self._find_metrics().items()}
        lists = (each for each in attributes.values_in(self._owners) if each[0] in self._lists)
        return {
            "metrics": {name: state for name, state in states.items() if state[0]},
            "lists": [
                (p, v) for p, v in lists if isinstance(v, list) and attributes.can_be_sent(v)
            ],
            "own attribute": self.own_attribute,
        }

    def load(self, state: dict[str, Any]) -> None:
        for name, metric in self._find_metrics().items():
            metrics.load(metric, state["metrics"].get(name))
        self._lists = [path for path, _ in state["lists"]]
        for path, items in state["lists"]:
            with contextlib.suppress(IndexError):  # The epoch's first hook has yet to make it.
                attributes.list_at(self._owners, path)[:] = items
        self.own_attribute = state["own attribute"]

    def _find_metrics(self) -> dict[str, Any]:
        named = [*self._module.named_modules()]
        for path, value in attributes.values_in(self._owners):
            named += value.named_modules(prefix=repr(path)) if isinstance(value, nn.Module) else ()
        once = {
            id(each): (name, each) for name, each in reversed(named) if isinstance(each, Metric)
        }
        return dict(once.values())

    def _record_log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        options |= dict(zip(_ORDER, arguments, strict=False)) | {"sync_dist": False}
        options.pop("sync_dist_group", None)
        if callable(reduce := options.get("reduce_fx")):
            options["reduce_fx"] = reduce.__name__
        given = options.pop("batch_size", None)
        log: dict[str, Any] = {
            "options": options,
            "batch size": None if given is None else float(given),
        }
        for path, metric in self._metrics.items():
            is_running = isinstance(value, Tensor) and value is metrics.running_value(metric)
            is_of_batch = isinstance(value, Tensor) and value is metrics.batch_value(metric)
            if value is metric or is_running or is_of_batch:
                log |= {"metric": path, "is running": is_running}
        if not isinstance(value, Metric) or "metric" not in log:
            log |= {"value": _number(name, value), "samples": self._size}
            if given is None and self._size is None:
                log["samples"] = extract_batch_size(self._batch)
        hook, logs = internals.hook_in_hand(self._module), self._record.logs
        logs[hook, name, sum(key[:2] == (hook, name) for key in logs)] = log


def merged_outputs(notes: Sequence[Note]) -> Any:
    records = (Record(**note.value) for note in notes)
    found = [(record.outputs, record.weight) for record in records if record.outputs]
    return _merged(*zip(*found, strict=True)) if found else {}


def _merged(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """As the whole batch would have given them: scalars are means, and rows stand in order."""
    if isinstance(first := values[0], dict):
        return {key: _merged([each[key] for each in values], weights) for key in first}
    if len(values) == 1 or not isinstance(first, Tensor | float):
        return first
    if isinstance(first, float) or (first.ndim == 0 and first.is_floating_point()):
        pairs = zip(values, weights, strict=True)
        return sum(each * weight for each, weight in pairs if weight) / (sum(weights) or 1)
    if first.ndim == 0:
        return sum(values)
    return torch.cat(list(values)) if len({each.shape[1:] for each in values}) == 1 else values


def _appended(path: attributes.Path, notes: Sequence[Note]) -> list[Any]:
    """Where each part has appended one result, the whole batch would have appended one too."""

    def is_result(value: Any) -> bool:
        if isinstance(value, dict):
            return all(map(is_result, value.values()))
        return isinstance(value, float) or (isinstance(value, Tensor) and value.ndim == 0)

    parts = [note.value["appended"].get(path, []) for note in notes]
    # With parts of one sample, those may as well be a value for each sample.
    if max(note.size for note in notes) > 1 and all(len(p) == 1 and is_result(p[0]) for p in parts):
        return [_merged([each[0] for each in parts], [note.value["weight"] for note in notes])]
    return [item for each in parts for item in each]


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"self.log({name!r}, ...) needs one number, or a metric that is an attribute of the "
            f"module, and not {value!r:.60}"
        ) from None


def _weights(
    logs: Sequence[tuple[dict[str, Any], float]], batch_size: int | None
) -> tuple[list[float], int]:
    """Each part's weight in the batch's mean, and the batch's in the epoch's."""
    given, samples = ([log.get(key) for log, _ in logs] for key in ("batch size", "samples"))
    as_the_loss = [weight for _, weight in logs]
    if None in given or given == samples:
        return as_the_loss, int(sum(filter(None, samples))) or 1
    # The script may pass a constant, and not the size of what it was given.
    if len(set(given)) == 1 and given[0] in (1, batch_size):
        return as_the_loss, int(given[0] or 1)
    return [each or 0.0 for each in given], int(sum(filter(None, given)))


def _reduced(values: Sequence[float], weights: Sequence[float], options: dict[str, Any]) -> float:
    how = str(options.get("reduce_fx", "mean")).lower()
    if len(values) == 1 or how in ("min", "max", "sum"):
        return float({"min": min, "max": max}.get(how, sum)(values))
    pairs = zip(values, weights, strict=True)
    return sum(value * weight for value, weight in pairs if weight) / (sum(weights) or 1)
