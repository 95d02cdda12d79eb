"""JAX's arrays, and the `ShapeDtypeStruct`s that say where one should go.

Of an array that spans processes, a worker sends and receives only its own process's shards.
"""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.array import ArrayImpl
from jax._src.interpreters import pxla
from jax._src.lax.lax import _convert_element_type  # Nothing public makes a weak type.
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from ringfold.values.dtypes import Array, Spec, family, narrowed
from ringfold.values.kinds import Kind
from ringfold.values.parts import Part


class JaxArray(Kind):
    def spec(self, leaf: Any) -> Spec:
        spec = spec_of(leaf)
        if not _spans_processes(leaf):
            return spec
        block = _Block(spec.shape, leaf.sharding)
        has_all_rows = block.shape[:1] == spec.shape[:1]
        return replace(spec, shape=block.shape, part=str(block), has_all_rows=has_all_rows)

    def part(self, leaf: Any) -> Part | None:
        return _Block(spec_of(leaf).shape, leaf.sharding).part if _spans_processes(leaf) else None

    def is_ready(self, leaf: Any) -> bool:
        return not _has_data(leaf) or leaf.is_deleted() or bool(_words(leaf).is_ready())

    def snapshot(self, leaf: Any) -> Any:
        """The caller may donate the leaf to its next program."""
        return None if self.is_ready(leaf) else jax.device_put(leaf, may_alias=False)

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("it is being traced: inside jax.jit or jax.grad, use ringfold.jax")
        if not _has_data(leaf):
            raise TypeError(f"a {type(leaf).__name__} is no NumPy, JAX or torch array")
        if leaf.is_deleted():
            raise ValueError("it has been deleted, or donated")
        words = _words(leaf)
        if words.is_fully_addressable or words.is_fully_replicated:
            return super().to_host(words, spec)
        return _Block(words.shape, words.sharding).assembled(words, spec)

    def host_view(self, leaf: Any) -> Array | None:
        if not _is_plain_on_cpu(leaf):
            return None
        try:
            return np.asarray(leaf, order="C")
        except RuntimeError:  # It has been deleted, or the program that was to compute it failed.
            return None

    def from_host(self, array: Array, like: Any) -> Any:
        if _is_plain_on_cpu(like) and array.dtype == like.dtype:
            # `jax.device_put` takes ten times as long, to find out what is known here.
            aval = (
                like.aval
                if array.shape == like.shape
                else like.aval.update(shape=array.shape, sharding=None)
            )
            sharding = like.sharding
            devices = sharding._device_assignment
            return pxla.batched_device_put(
                aval, sharding, [array], devices, like.committed, enable_x64=True
            )
        if not is_key(like):
            array = narrowed(array, like.dtype)
        with jax.enable_x64(True):
            result = _placed(array, spec_of(like).shape, like)
        if is_key(like):
            return jax.random.wrap_key_data(result, dtype=like.dtype)
        return self.with_weak_type(result, like.weak_type)

    def with_weak_type(self, leaf: Any, is_weak: bool) -> Any:
        if is_key(leaf) or leaf.weak_type == is_weak:
            return leaf
        with jax.enable_x64(True):
            return _convert_element_type(leaf, leaf.dtype, weak_type=is_weak)


def spec_of(aval: Any) -> Spec:
    """Of the whole array. Random keys travel as their raw words."""
    if not is_key(aval):
        return Spec.of(tuple(aval.shape), aval.dtype)
    words = aval.dtype._impl.key_shape
    return Spec(
        (*aval.shape, *words), np.dtype(np.uint32), str(aval.dtype), element_axes=len(words)
    )


def is_tracing() -> bool:
    """Whether this thread is inside `jax.jit`, `jax.grad` or another transformation."""
    return not core.trace_state_clean()


def has_devices(leaf: Any) -> bool:
    sharding = None if isinstance(leaf, jax.core.Tracer) else leaf.sharding
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return sharding is not None and not is_abstract


def kept_partitions(
    sharding: NamedSharding, given: tuple[int, ...], result: tuple[int, ...]
) -> PartitionSpec:
    """A collective adds, drops or resizes only axis 0, so the other axes keep their sharding."""
    axes = [None, *sharding.spec, *[None] * (len(given) - len(sharding.spec))]
    axes = axes[len(axes) - len(result) :]
    if axes and axes[0] is not None:
        names = axes[0] if isinstance(axes[0], tuple) else [axes[0]]
        if result[0] % math.prod(sharding.mesh.shape[name] for name in names):
            axes[0] = None
    while axes and axes[-1] is None:
        axes.pop()
    return PartitionSpec(*axes)


class _Block:
    """This process's shards of an array, pushed together into one smaller array."""

    def __init__(self, shape: tuple[int, ...], sharding: Any) -> None:
        self._whole = shape
        self._boxes = {
            device: tuple(part.indices(n)[:2] for part, n in zip(index, shape, strict=True))
            for device, index in sharding.addressable_devices_indices_map(shape).items()
        }
        self._ranges = [sorted(set(axis)) for axis in zip(*self._boxes.values(), strict=True)]
        if len(set(self._boxes.values())) != math.prod(map(len, self._ranges)):
            raise ValueError(
                "this process's shards form no grid: pass their data, from addressable_shards"
            )
        self.part = Part.of(shape, self._ranges)
        self.shape = self.part.shape

    def __str__(self) -> str:
        axes = (" and ".join(f"{a}:{b}" for a, b in axis) for axis in self._ranges)
        is_whole = self.shape == self._whole
        return "" if is_whole else f"the part [{', '.join(axes)}] of {list(self._whole)}"

    def assembled(self, array: Any, spec: Spec) -> Array:
        block = np.empty(spec.shape, spec.dtype)
        for shard in {self._boxes[s.device]: s for s in array.addressable_shards}.values():
            block[self._place_of(shard.device)] = shard.data
        return block

    def shards_of(self, block: Array) -> list[jax.Array]:
        return [jax.device_put(block[self._place_of(each)], each) for each in self._boxes]

    def _place_of(self, device: Any) -> tuple[Any, ...]:
        places = []
        for own, axis in zip(self._boxes[device], self._ranges, strict=True):
            start = sum(b - a for a, b in itertools.takewhile(own.__ne__, axis))
            places.append(slice(start, start + own[1] - own[0]))
        return (*places, ...)


def _placed(array: Array, given: tuple[int, ...], like: Any) -> jax.Array:
    """`given` is the shape of `like`'s whole array, as it is sent."""
    sharding = like.sharding
    if not has_devices(like):
        placed: jax.Array = jax.device_put(array, may_alias=True)
    elif _spans_processes(like):
        # jax.device_put would gather the other processes' shards, to compare them.
        own = _Block(given, sharding).shape
        # Counted from the last axis, since a call may have added or dropped the first.
        split_axes = {-1 - i: n for i, n in enumerate(reversed(given)) if own[-1 - i] != n}
        shape = tuple(split_axes.get(i - array.ndim, n) for i, n in enumerate(array.shape))
        sharding = _kept_sharding(sharding, given, shape)
        shards = _Block(shape, sharding).shards_of(array)
        placed = jax.make_array_from_single_device_arrays(shape, sharding, shards)
    else:
        # An uncommitted input gets an uncommitted result, so that no jitted caller recompiles.
        is_committed = getattr(like, "committed", True)
        target = _kept_sharding(sharding, given, array.shape) if is_committed else None
        with jax.default_device(min(sharding.addressable_devices, key=lambda device: device.id)):
            placed = jax.device_put(array, target, may_alias=True)
    return placed


def _kept_sharding(sharding: Any, given: tuple[int, ...], result: tuple[int, ...]) -> Any:
    if result == given or isinstance(sharding, SingleDeviceSharding):
        return sharding
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=kept_partitions(sharding, given, result))
    return NamedSharding(Mesh(sharding._device_assignment, ("devices",)), PartitionSpec())


def _is_plain_on_cpu(leaf: Any) -> bool:
    if type(leaf) is not ArrayImpl or type(leaf.sharding) is not SingleDeviceSharding:
        return False
    return _is_cpu(leaf.sharding) and _is_sent_as_it_is(leaf.dtype)


@functools.cache
def _is_cpu(sharding: Any) -> bool:
    return bool(sharding._device.platform == "cpu" and sharding.is_fully_addressable)


@functools.cache
def _is_sent_as_it_is(dtype: Any) -> bool:
    return family(dtype) is not None


def _has_data(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _spans_processes(leaf: Any) -> bool:
    return has_devices(leaf) and not leaf.sharding.is_fully_addressable


def is_key(leaf: Any) -> bool:
    return not isinstance(leaf.dtype, np.dtype)


def _words(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf
