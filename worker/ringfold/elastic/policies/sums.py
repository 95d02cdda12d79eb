"""The weighted sum of what a step's micro-batches `add`."""

from collections.abc import Callable, Hashable
from typing import Any

from ringfold.elastic.policies.arithmetic import Arithmetic, is_small_float
from ringfold.elastic.policies.templates import Template, zeros_for
from ringfold.values.dtypes import Dtype
from ringfold.values.tree import cache_key, flatten, unflatten

_MOST_TEMPLATES = 8


class Sums:
    """One worker's. From step to step it keeps only the templates that it has met."""

    def __init__(self) -> None:
        self._templates: dict[Hashable, Template] = {}
        self._template: Template | None = None
        self.totals: list[Any] = []

    @property
    def is_empty(self) -> bool:
        return self._template is None

    @property
    def is_ready(self) -> bool:
        """False while JAX is still computing them."""
        return all(total.is_ready() for total in self.totals if hasattr(total, "is_ready"))

    def clear(self) -> None:
        self._template, self.totals = None, []

    def add(self, x: Any, factor: float) -> None:
        leaves, structure = flatten(x)
        if is_new := (key := cache_key(leaves, structure)) not in self._templates:
            self._templates = dict(list(self._templates.items())[1 - _MOST_TEMPLATES :])
            self._templates[key] = Template(leaves, structure)
        if self._template is not None:
            self._template.check_fits(self._templates[key])
            self._add(leaves, factor)
            return
        self._template, self.totals = self._templates[key], list(leaves)
        self._scale(factor)
        if is_new:  # This compiles now what would otherwise be compiled when a worker is lost.
            self._add(leaves, 0.0)

    def describe(self) -> bytes:
        return b"" if self._template is None else self._template.text

    def become_zeros(self, text: bytes) -> bool:
        """For another worker's `describe`. Returns False if this one cannot make such a value."""
        known = next((each for each in self._templates.values() if each.text == text), None)
        if (zeros := known.zeros() if known else zeros_for(text)) is None:
            return False
        self.add(zeros, 0.0)
        return True

    def wait(self) -> None:
        for total in self.totals:
            if hasattr(total, "block_until_ready"):
                total.block_until_ready()

    def to_send(self) -> Any:
        """Of the small floats, only bfloat16 has the range to travel in its own dtype."""
        return self._value(lambda dtype: dtype.name == "bfloat16") if self._template else None

    def mean(self, received: Any, scale: float) -> Any:
        """`received` is the workers' mean of `to_send`. The sums are then cleared."""
        self.totals = flatten(received)[0]
        if scale != 1:
            self._scale(scale)
        mean = self._value(is_small_float)
        self.clear()
        return mean

    def _scale(self, factor: float) -> None:
        self._update(lambda arithmetic, totals, _: arithmetic.scaled(totals, factor))

    def _add(self, leaves: list[Any], factor: float) -> None:
        self._update(
            lambda a, totals, indices: a.added(totals, [leaves[i] for i in indices], factor)
        )

    def _update(self, operation: Callable[[Arithmetic, list[Any], list[int]], list[Any]]) -> None:
        assert self._template is not None
        for arithmetic, indices in self._template.groups:
            results = operation(arithmetic, [self.totals[index] for index in indices], indices)
            for index, result in zip(indices, results, strict=True):
                self.totals[index] = result

    def _value(self, is_narrowed: Callable[[Dtype], bool]) -> Any:
        assert self._template is not None
        leaves, tree = list(self.totals), self._template.tree
        for arithmetic, indices in self._template.groups:
            for index in indices:
                if is_narrowed(dtype := tree.specs[index].dtype):
                    leaves[index] = arithmetic.cast(leaves[index], dtype)
        return unflatten(tree.structure, leaves)
