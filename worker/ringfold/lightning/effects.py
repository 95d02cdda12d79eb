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
    appended: list[tuple[attributes.Path, list[Any]]] = dataclasses.field(default_factory=list)
    changed: str = ""
    """An attribute whose change no other worker can repeat."""
    outputs: Any = None


def is_users(callback: Any) -> bool:
    is_stock = type(callback).__module__.startswith("lightning.")
    return isinstance(callback, LambdaCallback) or not (
        is_stock or isinstance(callback, ProgressBar)
    )


class Effects:
    def __init__(self, trainer: Any) -> None:
        self.has_own_attributes = False
        """Whether training has left values on each worker that cover only its own micro-batches."""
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
            states, calls = zip(*(r.states[name] for r in records if name in r.states), strict=True)
            metrics.add_batch(found[name], states, was_called=any(calls))
        for path, items in (each for record in records for each in record.appended):
            attributes.list_at(self._owners, path).extend(items)
            if path not in self._lists:
                self._lists.append(path)
        for key in dict.fromkeys(key for record in records for key in record.logs):
            logs = [
                (r.logs[key], n.size) for r, n in zip(records, notes, strict=True) if key in r.logs
            ]
            first, options = logs[0][0], logs[0][0]["options"]
            weights, total = _weights(logs, batch_size)
            if "value" not in first:
                value = found[first["metric"]]
            elif "metric" in first and len(notes) > 1:
                value = metrics.batch_value(found[first["metric"]])
            else:
                value = _reduced([log["value"] for log, _ in logs], weights, options)
            with internals.as_hook(self._module, key[0]):
                self._module.log(key[1], value, **options | {"batch_size": total})

    def state(self) -> dict[str, Any]:
        states = {name: metrics.state_of(metric) for name, metric in self._find_metrics().items()}
        lists = ((path, attributes.list_at(self._owners, path)) for path in self._lists)
        return {
            "metrics": {name: state for name, state in states.items() if state[0]},
            "lists": [each for each in lists if attributes.can_be_sent(each[1])],
            "has own attributes": self.has_own_attributes,
        }

    def load(self, state: dict[str, Any]) -> None:
        for name, metric in self._find_metrics().items():
            metrics.load(metric, state["metrics"].get(name))
        self._lists = [path for path, _ in state["lists"]]
        for path, items in state["lists"]:
            attributes.list_at(self._owners, path)[:] = items
        self.has_own_attributes = state["has own attributes"]

    def _find_metrics(self) -> dict[str, Any]:
        def held_by(owner: Any) -> Iterator[tuple[str, Any]]:
            for name, value in vars(owner).items():
                yield from value.named_modules(prefix=name) if isinstance(value, nn.Module) else ()

        named = [*self._module.named_modules()]
        for number, owner in enumerate(self._owners):
            named += ((f"{number}:{name}", each) for name, each in held_by(owner))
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
            if value is metric or (
                isinstance(value, Tensor) and value is metrics.batch_value(metric)
            ):
                log["metric"] = path
        if not isinstance(value, Metric) or "metric" not in log:
            log |= {"value": _number(name, value), "samples": self._size}
            if given is None and self._size is None:
                log["samples"] = extract_batch_size(self._batch)
        hook, logs = internals.hook_in_hand(self._module), self._record.logs
        logs[hook, name, sum(key[:2] == (hook, name) for key in logs)] = log


def merged_outputs(notes: Sequence[Note]) -> Any:
    """As the whole batch would have given them: scalars are means, and rows stand in order."""

    def merged(values: Sequence[Any], sizes: Sequence[int]) -> Any:
        if isinstance(first := values[0], dict):
            return {key: merged([each[key] for each in values], sizes) for key in first}
        if len(values) == 1 or not isinstance(first, Tensor | float):
            return first
        if isinstance(first, float) or (first.ndim == 0 and first.is_floating_point()):
            return sum(each * size for each, size in zip(values, sizes, strict=True)) / sum(sizes)
        if first.ndim == 0:
            return sum(values)
        return torch.cat(list(values)) if len({each.shape[1:] for each in values}) == 1 else values

    found = [(note.value["outputs"], note.size) for note in notes if note.value["outputs"]]
    return merged(*zip(*found, strict=True)) if found else {}


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"self.log({name!r}, ...) needs one number, or a metric that is an attribute of the "
            f"module, and not {value!r:.60}"
        ) from None


def _weights(
    logs: Sequence[tuple[dict[str, Any], int]], batch_size: int | None
) -> tuple[list[float], int]:
    """Each part's weight in the batch's mean, and the batch's in the epoch's."""
    given = [log["batch size"] for log, _ in logs]
    samples = [log.get("samples") or size for log, size in logs]
    if None in given:
        return samples, sum(samples)
    # The script may pass a constant, and not the size of what it was given.
    if len(set(given)) == 1 and given[0] in (1, batch_size) and given != samples:
        return samples, int(given[0])
    return given, int(sum(given))


def _reduced(values: Sequence[float], weights: Sequence[float], options: dict[str, Any]) -> float:
    how = str(options.get("reduce_fx", "mean")).lower()
    if len(values) == 1 or how in ("min", "max", "sum"):
        return float({"min": min, "max": max}.get(how, sum)(values))
    pairs = zip(values, weights, strict=True)
    return sum(value * weight for value, weight in pairs if weight) / (sum(weights) or 1)
