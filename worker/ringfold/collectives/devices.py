"""`all_reduce_devices`: a worker's devices fold among themselves, and one value travels."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ringfold.collectives.base import Call
from ringfold.collectives.reductions import AllReduce
from ringfold.execution.executor import Executor
from ringfold.execution.lowering import Site, Transfer, lower
from ringfold.fold.reducer import Op, check_op
from ringfold.fold.tracing import TracedReducer, trace
from ringfold.values.dtypes import Array
from ringfold.values.out import Out
from ringfold.values.tree import Tree, flatten, unflatten


class AllReduceDevices(AllReduce):
    """Reduces partial results, whose dtype may be wider than that of the `original` values."""

    word = "all_reduce_devices"

    def __init__(self, partials: Tree, original: Tree, name: str | None, op: Op) -> None:
        self._original = original
        super().__init__(partials, None, name, op, "auto", None)
        self._count = AllReduce(Tree([0], None), None, None, "sum", "auto", None)

    def _describe(self, tree: Tree) -> list[str]:
        return self._original.describe()

    def run(self, call: Call, executor: Executor) -> None:
        assert isinstance(call, DevicesCall)
        site, count = executor.site, np.zeros(1, np.int64)
        if any(fold.reducer.finish for fold in self._folds.values()):
            counting = lower(site, self._count.transfers(site), closes=False)
            executor.run(counting, [np.array([len(call.originals)], np.int64), count])
        executor.run(lower(site, self._counting(site, int(count[0]))), call.arrays(self.results))

    def _counting(self, site: Site, devices: int) -> list[Transfer]:
        return [replace(transfer, contributors=devices) for transfer in self.transfers(site)]


class DevicesCall(Call):
    __slots__ = ("_outs", "originals")

    def __init__(self, xs: Sequence[Any], op: Op, name: str | None, out: Any, told: int) -> None:
        check_op(op)
        tree, self.originals = _on_devices(xs)
        partials = []
        for index, leaves in enumerate(zip(*self.originals, strict=True)):
            with tree.blaming(index):
                partials.append(_fold_on_first_device(trace(op, tree.specs[index].dtype), leaves))
        collective = AllReduceDevices(Tree(partials, tree.structure), tree, name, op)
        super().__init__(collective, partials, None, told)
        self._outs = None if out is None else _checked_outs(out, len(xs), tree)

    def value(self) -> Any:
        assert self.outputs is not None
        tree, results = self.collective.tree, []
        for index, originals in enumerate(self.originals):
            with jax.enable_x64(True):
                parts = zip(tree.kinds, self.outputs, originals, strict=True)
                leaves = [kind.from_host(total, x).astype(x.dtype) for kind, total, x in parts]
            if self._outs is None:
                results.append(unflatten(tree.structure, leaves))
            else:
                results.append(self._outs[index].fill([np.asarray(leaf) for leaf in leaves]))
        return results


def _on_devices(xs: Sequence[Any]) -> tuple[Tree, list[list[jax.Array]]]:
    """The leaves of each value. One that is on no device goes to the local device of its index."""
    if not isinstance(xs, list | tuple) or not xs:
        raise TypeError("xs must be a list with one value for each local device")
    flat = [flatten(x) for x in xs]
    trees = [Tree(*parts, root=f"xs[{index}]") for index, parts in enumerate(flat)]
    for index, tree in enumerate(trees):
        if tree.structure != trees[0].structure:
            raise ValueError(f"xs[{index}] has another tree structure than xs[0]")
        for path, spec, first in zip(tree.paths, tree.specs, trees[0].specs, strict=True):
            if spec != first:
                raise ValueError(f"{path} is {spec}, but in xs[0] it is {first}")

    def placed(index: int, leaf_index: int, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            return leaf
        tree, devices = trees[index], jax.local_devices()
        with tree.blaming(leaf_index), jax.enable_x64(True):
            array: Array = tree.kinds[leaf_index].to_host(leaf, tree.specs[leaf_index])
            on_device: jax.Array = jax.device_put(array, devices[index % len(devices)])
            return on_device

    return trees[0], [
        [placed(index, *numbered) for numbered in enumerate(leaves)]
        for index, (leaves, _) in enumerate(flat)
    ]


def _fold_on_first_device(reducer: TracedReducer, leaves: Sequence[jax.Array]) -> Any:
    with jax.enable_x64(True):
        return _fold(reducer, [jax.device_put(leaf, leaves[0].sharding) for leaf in leaves])


@functools.partial(jax.jit, static_argnums=0)
def _fold(reducer: TracedReducer, leaves: list[jax.Array]) -> Any:
    terms = [leaf.astype(reducer.dtype).ravel() for leaf in leaves]
    return functools.reduce(reducer.fold, terms).reshape(leaves[0].shape)


def _checked_outs(out: Any, count: int, tree: Tree) -> list[Out]:
    if not isinstance(out, list | tuple) or len(out) != count:
        raise ValueError(f"out must be a list of {count} values, as xs is")
    outs = [Out(each, tree, [None] * len(tree.specs)) for each in out]
    for each in outs:
        each.check(tree.specs)
    return outs
