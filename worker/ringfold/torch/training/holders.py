"""Reads and loads whatever holds state: modules, optimizers, schedulers, tensors and dicts."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ringfold.torch.training.filling import fill
from ringfold.torch.training.manifests import Unpacker
from ringfold.torch.training.tensors import is_dtensor, layout_of, sharding_of


def describe(holders: Sequence[Any]) -> list[str]:
    """What the workers' holders must have in common."""
    return [line for index, each in enumerate(holders) for line in _describe(index, each)]


def are_ready() -> bool:
    return not torch.cuda.is_initialized() or torch.cuda.current_stream().query()


def states_of(holders: Sequence[Any]) -> list[Any]:
    return [each if isinstance(each, Tensor | dict) else each.state_dict() for each in holders]


def unpack(holders: Sequence[Any], received: Unpacker) -> Any:
    own = (tensor for each in holders for _, tensor in tensors_in(each))
    return received.state({sharding_of(t): t for t in own if is_dtensor(t)})


def load(holders: Sequence[Any], states: Sequence[Any]) -> None:
    for index, (target, state) in enumerate(zip(holders, states, strict=True)):
        _load(target, state, f"stateful[{index}]")


def _describe(index: int, stateful: Any) -> Iterator[str]:
    root = f"stateful[{index}]"
    if isinstance(stateful, torch.optim.Optimizer):
        sizes = [len(group["params"]) for group in stateful.param_groups]
        yield f"{root} = {type(stateful).__name__} of {sizes} parameters"
        return
    if not isinstance(stateful, torch.nn.Module | Tensor):
        if not isinstance(stateful, dict) and not hasattr(stateful, "load_state_dict"):
            raise TypeError(
                f"{root}: a {type(stateful).__name__} cannot be changed in place. Put it in a dict"
            )
        yield f"{root} = {type(stateful).__name__}"
    # Any other tensor in a dict may grow, or appear, while the job runs.
    is_fixed = not isinstance(stateful, dict) or hasattr(stateful, "_metadata")
    for path, tensor in tensors_in(stateful, root):
        if is_fixed or isinstance(tensor, torch.nn.Parameter):
            yield f"{path} = {layout_of(tensor)}"


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Of a module or an optimizer, only the parameters."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, torch.nn.Module):
        yield from ((f"{path}.{name}", tensor) for name, tensor in value.named_parameters())
    elif isinstance(value, torch.optim.Optimizer):
        yield from tensors_in(value.param_groups, path)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, f"{path}[{key!r}]")


def _load(target: Any, state: Any, path: str) -> None:
    if isinstance(target, Tensor | dict):
        fill(target, state, path)
        return
    if isinstance(target, torch.nn.Module):
        _make_room_for_buffers(target, state)
    target.load_state_dict(state)
    if isinstance(target, torch.optim.Optimizer):
        _lay_out_as_parameters(target)


def _make_room_for_buffers(module: torch.nn.Module, state: dict[str, Any]) -> None:
    own = module.state_dict()
    device = next((parameter.device for parameter in module.parameters()), None)
    for key, value in state.items():
        if isinstance(value, Tensor) and (key not in own or own[key].shape != value.shape):
            path, _, name = key.rpartition(".")
            module.get_submodule(path).register_buffer(name, value.to(device))


def _lay_out_as_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Fused optimizers pair a parameter with its moments by memory order."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_alike = isinstance(value, Tensor) and value.shape == getattr(
                parameter, "shape", None
            )
            is_dense = is_alike and value.layout == parameter.layout == torch.strided
            if is_dense and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
