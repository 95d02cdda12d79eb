"""Puts a received state into a tensor or a dict, keeping every object that can take its value."""

import collections
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ringfold.torch.training.tensors import is_dtensor, layout_of, local


class _Pair(NamedTuple):
    target: Any
    state: Any
    path: str
    is_live: bool
    """Whether something else uses the target, so that replacing it would change nothing there."""


def fill(target: Any, state: Any, path: str) -> None:
    """Raises `ValueError`, having changed nothing, if a model's tensor cannot take its value."""
    by_place: dict[Hashable, list[_Pair]] = collections.defaultdict(list)
    for pair in _pairs(target, state, path, is_live=isinstance(target, Tensor)):
        by_place[_place_of(pair.target)].append(pair)
    replaced: set[int] = set()
    for first, *others in by_place.values():
        if any(not _is_same(first.state, other.state) for other in others):
            problem = f"shares its memory with {others[0].path} here, but not on the source"
        elif not all(_fits(pair.target, pair.state) for pair in (first, *others)):
            problem = "has another shape, dtype or layout here than on the source"
        else:
            continue
        if any(pair.is_live for pair in (first, *others)):
            raise ValueError(f"sync: {first.path} {problem}, so it cannot be filled in place")
        replaced.update(id(pair.target) for pair in (first, *others))
    _filled(target, state, replaced)


def _pairs(target: Any, state: Any, path: str, *, is_live: bool) -> Iterator[_Pair]:
    # Only a module's state dict has this attribute.
    is_live = is_live or isinstance(target, torch.nn.Parameter) or hasattr(target, "_metadata")
    kind = _common_kind(target, state)
    if kind is not None and kind is not tuple:
        yield _Pair(target, state, path, is_live)
    if kind in (dict, list, tuple):
        keys = state.keys() & target.keys() if kind is dict else range(min(len(target), len(state)))
        for key in keys:
            yield from _pairs(target[key], state[key], f"{path}[{key!r}]", is_live=is_live)


def _filled(target: Any, state: Any, replaced: set[int]) -> Any:
    kind = _common_kind(target, state)
    if kind is None or id(target) in replaced:
        return state.to(target.device) if kind is Tensor else state
    if kind is Tensor:
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            if target.layout not in (torch.strided, torch.sparse_coo):
                target.resize_as_sparse_(state)
            # A sparse tensor's copy replaces its parts, which a detached alias would not share.
            (local(target) if is_dtensor(target) else target).copy_(local(state))
    elif kind is np.ndarray:
        np.copyto(target, state)
    elif kind is dict:
        items = {key: _filled(target.get(key), value, replaced) for key, value in state.items()}
        target.clear()
        for key, value in items.items():
            target[key] = value
    else:
        values = [_filled(*pair, replaced) for pair in zip(target, state, strict=False)]
        values += state[len(target) :]
        if kind is tuple:
            return getattr(target, "_make", tuple)(values)
        target[:] = values
    return target


def _common_kind(target: Any, state: Any) -> type | None:
    kinds = (Tensor, np.ndarray, dict, list, tuple)
    return next(
        (each for each in kinds if isinstance(target, each) and isinstance(state, each)), None
    )


def _place_of(target: Any) -> Hashable:
    """Each call of `state_dict()` makes new tensors on the same memory."""
    if isinstance(target, Tensor) and target.layout == torch.strided and local(target).numel():
        return target.device, local(target).data_ptr()
    return id(target)


def _fits(target: Any, state: Any) -> bool:
    if isinstance(target, Tensor):
        return (layout_of(target), target.layout) == (layout_of(state), state.layout)
    if isinstance(target, np.ndarray):
        return (target.shape, target.dtype, target.flags.writeable) == (
            state.shape,
            state.dtype,
            True,
        )
    return True


def _is_same(one: Any, other: Any) -> bool:
    """As for tied weights. Two views of one buffer are alike as far as both reach."""
    if not isinstance(one, Tensor) or one.layout != torch.strided or one.dtype != other.dtype:
        return False
    first, second = (
        local(each).reshape(-1).contiguous().view(torch.uint8) for each in (one, other)
    )
    return torch.equal(first[: len(second)], second[: len(first)])
