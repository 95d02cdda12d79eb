"""Packs torch's tensors beside plain values: dense ones, sparse ones, and DTensors' shards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringfold.state.packing import NOT_SHARDED, Codec, Decode, Heading, Leaf, Named, Packed, Whole
from ringfold.torch.training.tensors import is_dtensor, local, part_of, sharding_of
from ringfold.values.dtypes import Array
from ringfold.values.leaves import kind_of
from ringfold.values.portable import host_array

_BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


class TensorCodec(Codec):
    """`own` returns this worker's tensors, whose DTensors lend their meshes to those received.

    `moments` returns each parameter under the path of an optimizer's state for it.

    With `by_index` each array is its tensor as NumPy would show it, and tied ones go once.
    Otherwise a tensor's elements go in the order in which they lie, which keeps its memory format.
    """

    def __init__(
        self,
        own: Callable[[], Iterable[Tensor]],
        moments: Callable[[], Mapping[str, Tensor]],
        *,
        by_index: bool,
    ) -> None:
        super().__init__()
        self._own, self._moments, self._by_index = own, moments, by_index

    def encode(self, named: Named, path: str, packed: Packed, *, is_pooled: bool) -> Any:
        if not isinstance(named.value, Tensor):
            return super().encode(named, path, packed, is_pooled=is_pooled)

        def dense(tensor: Tensor, suffix: str = "", whole: Any = None) -> Any:
            order = list(range(tensor.ndim))
            if not self._by_index:
                order.sort(key=tensor.stride, reverse=True)
            view, tie = tensor.permute(order), None
            if self._by_index and tensor.numel():
                tie = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            spec = kind_of(view).spec(view)
            heading = Heading(True, spec.dtype.name, spec.shape, is_pooled, named.name + suffix)
            is_shared = view.is_cpu and view.is_contiguous() and not view.is_conj()
            part = part_of(whole) if self._by_index and whole is not None else None
            leaf = Leaf(heading, view, is_shared, part, whole)
            return ["tensor", packed.add(leaf, path + suffix, tie), order]

        value: Any = named.value.detach()
        if is_dtensor(value):
            shard = dense(value.to_local(), whole=value)
            return ["dtensor", shard, sharding_of(value), value.shape, value.stride()]
        if value.layout == torch.strided:
            return dense(value)
        is_pooled, coo = False, value.to_sparse_coo().coalesce()
        blocks = value.values().shape[1:3] if value.layout in _BLOCKED else None
        parts = dense(coo.indices(), ".indices"), dense(coo.values())
        return ["sparse", *parts, value.shape, str(value.layout), blocks]

    def empty(self, heading: Heading) -> tuple[Any, Array]:
        if not heading.is_tensor:
            return super().empty(heading)
        dtype = getattr(torch, heading.dtype)
        tensor = torch.empty(0 if heading.is_pooled else heading.shape, dtype=dtype, device="cpu")
        if heading.is_pooled:
            tensor = kind_of(tensor).from_host(super().empty(heading)[1], tensor)
        return tensor, host_array(tensor)

    def decoder(self, received: Sequence[Any]) -> Decode:
        dtensors: dict[str, Any] = {sharding_of(t): t for t in self._own() if is_dtensor(t)}

        def dense(encoded: Any) -> Any:
            _, number, order = encoded
            return received[number].permute(np.argsort(order).tolist())

        def decode(encoded: Any) -> Any:
            match encoded:
                case ["tensor", *_]:
                    return dense(encoded)
                case ["sparse", indices, values, shape, layout, blocks]:
                    return _sparse(dense(indices), dense(values), shape, layout, blocks)
                case ["dtensor", shard, sharding, shape, stride]:
                    if (like := dtensors.get(sharding)) is None:
                        raise TypeError(f"sync: this worker has no DTensor that is {sharding}")
                    return _sharded_like(like, dense(shard), shape, stride)
            return received[encoded[1]]

        return decode

    def resharder(self, wholes: Sequence[Whole], own: Packed) -> Decode:
        """A tensor is cut as this worker's of the same name is, and a moment as its parameter.

        Any other that has yet to exist follows one that had its sharding.
        """
        by_name, moments = {leaf.heading.name: leaf for leaf in own.leaves}, self._moments()
        trained = {local(each).data_ptr() for each in self._own() if each.requires_grad}
        successors: dict[str, Any] = {}

        def model_for(name: str, sharding: str, shape: Sequence[int]) -> Any:
            """The DTensor that it is cut like, or None if it is to be whole."""
            if name in by_name:
                successors.setdefault(sharding, by_name[name].whole)
                return by_name[name].whole
            parameter = moments.get(name.rpartition("[")[0])
            if parameter is not None and list(parameter.shape) == list(shape):
                return parameter if is_dtensor(parameter) else None
            if sharding and sharding not in successors:
                raise ValueError(f"{name} is {sharding}, and nothing shows how to cut it now")
            return successors[sharding] if sharding else None

        def read(whole: Whole, sharding: str, shape: Sequence[int]) -> Tensor:
            name = whole.heading.name
            like = model_for(name, sharding, shape)
            is_trained = name in by_name and by_name[name].value.data_ptr() in trained
            if whole.differs_by_shard and (is_trained or sharding):
                raise ValueError(f"{name}: {NOT_SHARDED}")
            array = whole.read(None if like is None else part_of(like, shape))
            empty = torch.empty(0, dtype=getattr(torch, whole.heading.dtype), device="cpu")
            tensor: Tensor = kind_of(empty).from_host(array, empty)
            stride = torch.empty(shape, device="meta").stride()
            return tensor if like is None else _sharded_like(like, tensor, shape, stride)

        def unsharded(number: int) -> Tensor:
            return read(wholes[number], "", wholes[number].heading.shape)

        def decode(encoded: Any) -> Any:
            match encoded:
                case ["tensor", number, _]:
                    return unsharded(number)
                case ["sparse", [_, indices, _], [_, values, _], shape, layout, blocks]:
                    return _sparse(unsharded(indices), unsharded(values), shape, layout, blocks)
                case ["dtensor", [_, number, _], sharding, shape, _]:
                    return read(wholes[number], sharding, shape)
            whole = wholes[encoded[1]]
            return whole if whole.heading.is_pooled else whole.read(None)

        return decode


def _sharded_like(like: Any, shard: Tensor, shape: Sequence[int], stride: Sequence[int]) -> Tensor:
    where = {"shape": torch.Size(shape), "stride": tuple(stride)}
    sharded: Tensor = type(like).from_local(shard, like.device_mesh, like.placements, **where)
    return sharded


def _sparse(indices: Tensor, values: Tensor, shape: list[int], name: str, blocks: Any) -> Tensor:
    whole = torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=True, check_invariants=True
    )
    layout = getattr(torch, name.removeprefix("torch."))
    return whole if whole.layout == layout else whole.to_sparse(layout=layout, blocksize=blocks)
