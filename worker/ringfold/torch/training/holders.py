"""Whatever holds state, as items of a registry: modules, optimizers, schedulers, tensors, dicts."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ringfold.state.packing import Named
from ringfold.state.registry import Item, Placement, Registry
from ringfold.torch.training.codec import TensorCodec
from ringfold.torch.training.filling import fill
from ringfold.torch.training.tensors import layout_of, whole_layout_of


def registry_of(holders: Sequence[Any], *, is_for_checkpoints: bool) -> Registry:
    """In checkpoints, the first holder's tensors have the names of its state dict."""
    lines, whole_lines = (
        [line for index, each in enumerate(holders) for line in _describe(index, each, layout)]
        for layout in (layout_of, whole_layout_of)
    )
    items = [
        _item(f"stateful[{index}]", each, is_for_checkpoints and not index)
        for index, each in enumerate(holders)
    ]

    def own_tensors() -> Iterator[Tensor]:
        return (tensor for each in holders for _, tensor in tensors_in(each))

    def moments() -> dict[str, Tensor]:
        return {
            f"stateful[{index}]['state'][{number}]": parameter
            for index, each in enumerate(holders)
            if isinstance(each, torch.optim.Optimizer)
            for number, parameter in enumerate(p for g in each.param_groups for p in g["params"])
        }

    codec = TensorCodec(own_tensors, moments, by_index=is_for_checkpoints)
    return Registry(items, lines, codec, _is_ready, whole_lines)


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Of a module or an optimizer, only the parameters."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, nn.Module):
        yield from ((f"{path}.{name}", tensor) for name, tensor in value.named_parameters())
    elif isinstance(value, torch.optim.Optimizer):
        yield from tensors_in(value.param_groups, path)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, f"{path}[{key!r}]")


def read_only_parts(holders: Sequence[Any]) -> dict[str, Any]:
    """Leaves out what may hold a module's buffers. Optimizers and adapters watch themselves."""
    parts: dict[str, Any] = {}
    for index, holder in enumerate(holders):
        if isinstance(holder, Tensor):
            parts[f"stateful[{index}]"] = holder
        elif _placement_of(holder) is not Placement.OWN and not isinstance(
            holder, nn.Module | torch.optim.Optimizer
        ):
            state = holder if isinstance(holder, dict) else holder.state_dict()
            entries = state.items() if isinstance(state, dict) else [("state", state)]
            parts |= {
                f"stateful[{index}][{key!r}]": value
                for key, value in entries
                if not hasattr(state, "_metadata") and not hasattr(value, "_metadata")
            }
    return parts


def _item(name: str, holder: Any, names_tensors: bool) -> Item:
    def save() -> Any:
        state: Any = holder if isinstance(holder, Tensor | dict) else holder.state_dict()
        if names_tensors:
            state = copy.copy(state)
            state.update({k: Named(k, v) for k, v in state.items() if isinstance(v, Tensor)})
        return state

    load, is_module = functools.partial(_load, holder, name), isinstance(holder, nn.Module)
    return Item(name, _placement_of(holder), save, load, loads_in_place=is_module)


def _placement_of(holder: Any) -> Placement:
    """An adapter's own holder says for itself."""
    if isinstance(placement := getattr(holder, "placement", None), Placement):
        return placement
    if isinstance(holder, nn.Module | torch.optim.Optimizer):
        return Placement.SAME
    is_array = isinstance(holder, Tensor) and holder.ndim > 0
    is_trained = any(tensor.requires_grad and tensor.is_leaf for _, tensor in tensors_in(holder))
    return Placement.SAME if is_array or is_trained else Placement.RANK_0


def _is_ready() -> bool:
    return not torch.cuda.is_initialized() or torch.cuda.current_stream().query()


def _describe(index: int, stateful: Any, layout: Callable[[Tensor], str]) -> Iterator[str]:
    root = f"stateful[{index}]"
    if isinstance(stateful, torch.optim.Optimizer):
        sizes = [len(group["params"]) for group in stateful.param_groups]
        yield f"{root} = {type(stateful).__name__} of {sizes} parameters"
        return
    if not isinstance(stateful, nn.Module | Tensor):
        if not isinstance(stateful, dict) and not hasattr(stateful, "load_state_dict"):
            raise TypeError(
                f"{root}: a {type(stateful).__name__} cannot be changed in place. Put it in a dict"
            )
        yield f"{root} = {type(stateful).__name__}"
    # Any other tensor in a dict may grow, or appear, while the job runs.
    is_fixed = not isinstance(stateful, dict) or hasattr(stateful, "_metadata")
    for path, tensor in tensors_in(stateful, root):
        if is_fixed or isinstance(tensor, nn.Parameter):
            yield f"{path} = {layout(tensor)}"


def _load(target: Any, path: str, state: Any) -> None:
    if isinstance(target, Tensor | dict):
        fill(target, state, path)
    elif isinstance(target, nn.Module):
        _load_module(target, state, path)
    elif isinstance(target, torch.optim.Optimizer):
        _load_optimizer(target, state)
    else:
        target.load_state_dict(state)


def _load_module(module: nn.Module, state: dict[str, Any], path: str) -> None:
    """Its tensors take on the source's dtypes, and it gains any buffer that it has yet to make."""
    own = module.state_dict(keep_vars=True)
    device = next((parameter.device for parameter in module.parameters()), None)
    for key, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if key not in own or own[key].shape != value.shape:
            owner, _, name = key.rpartition(".")
            module.get_submodule(owner).register_buffer(name, value.to(device, copy=True))
        elif own[key].dtype != value.dtype:
            own[key].data = own[key].data.to(value.dtype)
    left = module.load_state_dict(state, strict=False)
    if left is None:  # A subclass has its own way of loading.
        return
    if left.missing_keys:
        raise ValueError(f"{path}.{left.missing_keys[0]} is missing from the state that has come")
    # A quantised layer saves keys that it does not load, but they are its live tensors.
    for key in filter(own.__contains__, left.unexpected_keys):
        fill(own[key], state[key], f"{path}.{key}")


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """torch casts each moment to its parameter's dtype, which loses what a wider one held."""
    numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
    exact = {
        number: dict(each)
        for number, each in state.get("state", {}).items()
        if isinstance(each, dict)
    }
    optimizer.load_state_dict(state)
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for number, parameter in zip(numbers, parameters, strict=False):
        loaded = optimizer.state.get(parameter, {})
        for key, value in loaded.items():
            loaded[key] = _exactly(value, exact.get(number, {}).get(key), parameter)


def _exactly(loaded: Any, saved: Any, parameter: Tensor) -> Any:
    if isinstance(loaded, list) and isinstance(saved, list):
        return [_exactly(*pair, parameter) for pair in zip(loaded, saved, strict=True)]
    if not isinstance(loaded, Tensor) or not isinstance(saved, Tensor):
        return loaded
    if loaded.dtype != saved.dtype:
        loaded = saved.to(loaded.device)
    # Fused optimizers pair a parameter with its moments by memory order.
    is_dense = (
        loaded.shape == parameter.shape and loaded.layout == parameter.layout == torch.strided
    )
    if is_dense and loaded.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=loaded.dtype).copy_(loaded)
    return loaded
