"""Packs torch's tensors beside plain values: dense ones, sparse ones, and DTensors' shards."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringfold.state.packing import Codec, Heading, Packed
from ringfold.torch.training.tensors import is_dtensor, sharding_of
from ringfold.values.dtypes import Array
from ringfold.values.leaves import kind_of
from ringfold.values.portable import host_array

_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


class TensorCodec(Codec):
    """`own` returns this worker's tensors, whose DTensors lend their meshes to those received.

    With `by_index` each array is its tensor as NumPy would show it, and tied ones go once.
    Otherwise a tensor's elements go in the order in which they lie, which keeps its memory format.
    """

    def __init__(self, own: Callable[[], Iterable[Tensor]], *, by_index: bool) -> None:
        self._own, self._by_index = own, by_index

    def encode(self, value: Any, path: str, packed: Packed, *, is_pooled: bool) -> Any:
        if not isinstance(value, Tensor):
            return super().encode(value, path, packed, is_pooled=is_pooled)

        def part(tensor: Tensor, path: str) -> Any:
            return self.encode(tensor, path, packed, is_pooled=False)

        value = value.detach()
        if is_dtensor(value):
            shard = part(value.to_local(), path)
            return ["dtensor", shard, sharding_of(value), value.shape, value.stride()]
        if value.layout != torch.strided:
            whole = value.to_sparse_coo().coalesce()
            blocks = value.values().shape[1:3] if value.layout in _BLOCKED else None
            parts = part(whole.indices(), f"{path}.indices"), part(whole.values(), path)
            return ["sparse", *parts, value.shape, str(value.layout), blocks]
        order = list(range(value.ndim))
        if not self._by_index:
            order.sort(key=value.stride, reverse=True)
        array, tie = host_array(value.permute(order)), None
        if self._by_index and array.size:
            tie = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
        heading = Heading(True, array.dtype.name, array.shape, is_pooled)
        return ["tensor", packed.add(array, path, heading, tie), order]

    def empty(self, heading: Heading) -> tuple[Any, Array]:
        if not heading.is_tensor:
            return super().empty(heading)
        dtype = getattr(torch, heading.dtype)
        tensor = torch.empty(0 if heading.is_pooled else heading.shape, dtype=dtype, device="cpu")
        if heading.is_pooled:
            tensor = kind_of(tensor).from_host(super().empty(heading)[1], tensor)
        return tensor, host_array(tensor)

    def decoder(self, received: Sequence[Any]) -> Callable[[Any], Any]:
        dtensors: dict[str, Any] = {sharding_of(t): t for t in self._own() if is_dtensor(t)}

        def decode(encoded: Any) -> Any:
            match encoded:
                case ["tensor", number, order]:
                    return received[number].permute(np.argsort(order).tolist())
                case ["sparse", indices, values, shape, layout, blocks]:
                    return _sparse(decode(indices), decode(values), shape, layout, blocks)
                case ["dtensor", local, sharding, shape, stride]:
                    if (like := dtensors.get(sharding)) is None:
                        raise TypeError(f"sync: this worker has no DTensor that is {sharding}")
                    where = {"shape": torch.Size(shape), "stride": tuple(stride)}
                    return type(like).from_local(
                        decode(local), like.device_mesh, like.placements, **where
                    )
            return received[encoded[1]]

        return decode


def _sparse(indices: Tensor, values: Tensor, shape: list[int], name: str, blocks: Any) -> Tensor:
    whole = torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=True, check_invariants=True
    )
    layout = getattr(torch, name.removeprefix("torch."))
    return whole if whole.layout == layout else whole.to_sparse(layout=layout, blocksize=blocks)
