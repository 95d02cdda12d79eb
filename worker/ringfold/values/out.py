"""`out=`: results that go into the caller's own arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ringfold.values.dtypes import Array, Spec
from ringfold.values.leaves import kind_of
from ringfold.values.tree import Tree, flatten


class Out:
    """Raises, naming the leaf, unless `value` can take a result like `tree`'s.

    With `may_be_input`, a leaf that is the very memory of its input can take its result directly.
    """

    def __init__(
        self, value: Any, tree: Tree, inputs: Sequence[Array | None], *, may_be_input: bool = False
    ) -> None:
        self.value = value
        self._tree = tree
        self._leaves, structure = flatten(value)
        if structure != tree.structure:
            raise ValueError("out must have the same tree structure as x")
        self._specs: list[Spec] = []
        self._views: list[Array | None] = []
        for index, leaf in enumerate(self._leaves):
            try:
                kind = kind_of(leaf)
                self._specs.append(kind.spec(leaf))
                self._views.append(_checked(kind.writable_view(leaf)))
            except (TypeError, ValueError) as error:
                raise type(error)(f"{self._path(index)}: {error}") from None
        if may_be_input:
            pairs = zip(self._views, inputs, strict=True)
            inputs = [None if _is_same_memory(view, x) else x for view, x in pairs]
        # A call may have to run again, so what it reads must stay intact until it commits.
        self._is_apart = not _overlap(self._views, inputs)

    def check(self, results: Sequence[Spec], *, any_rows: bool = False) -> None:
        for index, (found, result) in enumerate(zip(self._specs, results, strict=True)):
            if found.row != result.row if any_rows else found != result:
                kind = ValueError if found.dtype == result.dtype else TypeError
                raise kind(f"{self._path(index)} is {found}, but the result is {result}")

    def in_place(self, index: int, result: Spec) -> Array | None:
        """The leaf's memory, if the pump can write the result straight into it."""
        view = self._views[index]
        if view is None or not (self._is_apart and self._specs[index] == result):
            return None
        return view if view.flags.c_contiguous and view.dtype == result.dtype else None

    def fill(self, results: Sequence[Array]) -> Any:
        """After the commit, copies in the results that were not written in place."""
        self.check([Spec(result.shape, result.dtype) for result in results])
        for leaf, view, result in zip(self._leaves, self._views, results, strict=True):
            if result is not view:
                kind_of(leaf).write(leaf, result)
        return self.value

    def _path(self, index: int) -> str:
        return "out" + self._tree.paths[index].removeprefix(self._tree.root)


def _checked(view: Array | None) -> Array | None:
    if view is not None and view.size and not view.flags.forc:
        # Sorted by stride, each axis must step over all that the smaller ones span.
        span = view.itemsize
        for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
            if extent > 1 and stride < span:
                raise ValueError("its elements overlap one another")
            span += stride * (extent - 1)
    return view


def _is_same_memory(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None or not (a.flags.c_contiguous and b.flags.c_contiguous):
        return False
    return byte_bounds(a) == byte_bounds(b)


def _overlap(outputs: Sequence[Array | None], inputs: Sequence[Array | None]) -> bool:
    """Whether an output may share memory with an input or another output."""
    if len(outputs) == 1 and outputs[0] is not None and inputs[0] is not None:
        return bool(np.may_share_memory(outputs[0], inputs[0]))
    arrays = itertools.chain(((a, True) for a in outputs), ((a, False) for a in inputs))
    ranges = sorted((*byte_bounds(a), written) for a, written in arrays if a is not None and a.size)
    end_of_any = end_of_outputs = 0
    for start, end, written in ranges:
        if start < (end_of_any if written else end_of_outputs):
            return True
        end_of_any = max(end_of_any, end)
        end_of_outputs = max(end_of_outputs, end if written else 0)
    return False
