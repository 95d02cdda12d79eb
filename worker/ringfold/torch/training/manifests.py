"""State dicts as JSON and a list of arrays, so that nothing is ever unpickled.

A manifest has two lines: the arrays' dtypes and shapes, and the state, which names them by number.
"""

import json
from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringfold.torch.backend.buffers import host
from ringfold.torch.training.tensors import is_dtensor, sharding_of
from ringfold.values import objects
from ringfold.values.dtypes import Array, Spec, dtype_named
from ringfold.values.leaves import kind_of
from ringfold.values.pool import allocate

_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


class Packed(NamedTuple):
    manifest: bytes
    arrays: list[Array]
    paths: list[str]


def pack(state: Any, *, by_index: bool = False) -> Packed:
    """With `by_index` each array is its tensor as NumPy would show it, and tied ones go once.

    Otherwise a tensor's elements go in the order in which they lie, which keeps its memory format.
    """
    arrays: list[Array] = []
    paths: list[str] = []
    headings: list[Any] = []
    numbers: dict[Hashable, int] = {}

    def numbered(array: Array, path: str, is_tensor: bool) -> int:
        place = array.ctypes.data, array.shape, array.dtype, is_tensor
        if not (by_index and array.size and place in numbers):
            numbers[place] = len(arrays)
            arrays.append(array)
            paths.append(path)
            headings.append([is_tensor, array.dtype.name, array.shape])
        return numbers[place]

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            kind = kind_of(value)
            return ["array", numbered(kind.to_host(value, kind.spec(value)), path, is_tensor=False)]
        if not isinstance(value, Tensor):
            raise TypeError(f"a {type(value).__name__} cannot be sent")
        value = value.detach()
        if is_dtensor(value):
            shard = encode(value.to_local(), path)
            return ["dtensor", shard, sharding_of(value), value.shape, value.stride()]
        if value.layout != torch.strided:
            whole = value.to_sparse_coo().coalesce()
            blocks = value.values().shape[1:3] if value.layout in _BLOCKED else None
            parts = encode(whole.indices(), f"{path}.indices"), encode(whole.values(), path)
            return ["sparse", *parts, value.shape, str(value.layout), blocks]
        order = list(range(value.ndim))
        if not by_index:
            order.sort(key=value.stride, reverse=True)
        return ["tensor", numbered(host(value.permute(order)), path, is_tensor=True), order]

    encoded = objects.encode(state, "stateful", encode)
    return Packed(json.dumps(headings).encode() + b"\n" + encoded, arrays, paths)


class Unpacker:
    """Fill `arrays`, and then ask for the state.

    The `pooled` ones take the pool's memory, which cannot be resized, and so are only to be copied.
    """

    def __init__(self, manifest: bytes, pooled: Container[int] = ()) -> None:
        headings, _, self._encoded = manifest.partition(b"\n")
        self._values = [
            _empty(*heading, is_pooled=number in pooled)
            for number, heading in enumerate(json.loads(headings))
        ]
        self.arrays = [host(each) if isinstance(each, Tensor) else each for each in self._values]

    def state(self, dtensors: Mapping[str, Any]) -> Any:
        """`dtensors` has one of this worker's own for each sharding, to lend its mesh."""

        def decode(item: Any) -> Any:
            match item:
                case ["tensor", number, order]:
                    return self._values[number].permute(np.argsort(order).tolist())
                case ["sparse", indices, values, shape, layout, blocks]:
                    parts = decode(indices), decode(values), shape
                    whole = torch.sparse_coo_tensor(
                        *parts, is_coalesced=True, check_invariants=True
                    )
                    layout = getattr(torch, layout.removeprefix("torch."))
                    return (
                        whole
                        if whole.layout == layout
                        else whole.to_sparse(layout=layout, blocksize=blocks)
                    )
                case ["dtensor", local, sharding, shape, stride]:
                    if (like := dtensors.get(sharding)) is None:
                        raise TypeError(f"sync: this worker has no DTensor that is {sharding}")
                    where = {"shape": torch.Size(shape), "stride": tuple(stride)}
                    return type(like).from_local(
                        decode(local), like.device_mesh, like.placements, **where
                    )
            return self._values[item[1]]

        return objects.decode(self._encoded, decode)


def _empty(is_tensor: bool, dtype: str, shape: list[int], *, is_pooled: bool) -> Any:
    if not is_tensor:
        return np.empty(shape, dtype_named(dtype))
    like = torch.empty(0 if is_pooled else shape, dtype=getattr(torch, dtype), device="cpu")
    if not is_pooled:
        return like
    return kind_of(like).from_host(allocate(Spec(tuple(shape), dtype_named(dtype))), like)
