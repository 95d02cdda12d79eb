"""`all_reduce_devices`: a worker's devices fold among themselves, and one value travels."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ringfold.calls.call import Call
from ringfold.calls.prepared import PreparedCall
from ringfold.collectives.reductions import AllReduceDevices
from ringfold.fold.tracing import TracedReducer, trace
from ringfold.values.dtypes import Array
from ringfold.values.leaves import kind_of
from ringfold.values.out import Out
from ringfold.values.tree import Structure, Tree, flatten, unflatten


class DevicesCall(Call):
    """`by_device` holds the leaves of each device's value, as `on_devices` returns them."""

    def __init__(
        self,
        prepared: PreparedCall,
        membership: int,
        by_device: list[list[jax.Array]],
        out: Any,
        name: str | None,
        *,
        may_defer: bool,
    ) -> None:
        self._by_device = by_device
        self._outs = None if out is None else _checked_outs(out, len(by_device), prepared.tree)
        super().__init__(prepared, membership, name=name, may_defer=may_defer)

    def value(self) -> Any:
        assert self.outputs is not None
        results = []
        for index, originals in enumerate(self._by_device):
            with _on_single_devices():
                pairs = zip(self.outputs, originals, strict=True)
                leaves = [kind_of(x).from_host(total, x).astype(x.dtype) for total, x in pairs]
            if self._outs is None:
                results.append(unflatten(self.structure, leaves))
            else:
                results.append(self._outs[index].fill([np.asarray(leaf) for leaf in leaves]))
        return results

    def _to_host(self, may_defer: bool) -> list[Any]:
        request, specs = self.prepared.request, self.prepared.tree.specs
        assert isinstance(request, AllReduceDevices)
        pairs = zip(specs, zip(*self._by_device, strict=True), strict=True)
        partials = [_fold_on_first_device(trace(request.op, s.dtype), xs) for s, xs in pairs]
        if may_defer:
            self._unready = dict(enumerate(partials))
            return [None] * len(partials)
        return [np.asarray(partial, order="C") for partial in partials]


def on_devices(xs: Sequence[Any]) -> tuple[Structure, list[list[jax.Array]]]:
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
        with tree.blaming(leaf_index), _on_single_devices():
            array: Array = tree.kinds[leaf_index].to_host(leaf, tree.specs[leaf_index])
            on_device: jax.Array = jax.device_put(array, devices[index % len(devices)])
            return on_device

    return trees[0].structure, [
        [placed(index, *numbered) for numbered in enumerate(leaves)]
        for index, (leaves, _) in enumerate(flat)
    ]


@contextlib.contextmanager
def _on_single_devices() -> Iterator[None]:
    """Under the caller's mesh, JAX would refuse an array that lies on only one of its devices."""
    with jax.enable_x64(True), jax.set_mesh(None):
        yield


def _fold_on_first_device(reducer: TracedReducer, leaves: Sequence[jax.Array]) -> Any:
    with _on_single_devices():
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
