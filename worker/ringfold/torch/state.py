"""`sync` for modules, optimizers and whatever else has state."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ringfold.api.group import Group, attachment_of
from ringfold.torch import manifests
from ringfold.torch.filling import fill
from ringfold.torch.tensors import is_dtensor, layout_of, sharding_of
from ringfold.values.dtypes import Array


def sync(group: Group, *stateful: Any) -> None:
    """As `Group.sync`, but in place: a joiner's objects take on the group's state.

    Each is a module, an optimizer, anything else with `state_dict` and `load_state_dict`, a
    tensor, or a dict such as `{"step": 0}` or a state dict. Only the parameters must already
    match: optimizer state and buffers that a joiner has yet to create arrive too.
    """
    dispatcher = attachment_of(group).dispatcher
    with dispatcher.refusing("sync"):
        lines = [line for index, each in enumerate(stateful) for line in _describe(index, each)]
        if not dispatcher.has_state:
            manifests.pack(list(map(_state_of, stateful)))  # Refuses what could not be sent later.
    dispatcher.sync(lines, _State(stateful), has_state=dispatcher.has_state)


class _State:
    def __init__(self, stateful: tuple[Any, ...]) -> None:
        self._stateful = stateful
        self._unpacker: manifests.Unpacker | None = None

    def is_ready(self) -> bool:
        return not torch.cuda.is_initialized() or torch.cuda.current_stream().query()

    def export(self) -> tuple[bytes, list[Array]]:
        return manifests.pack(list(map(_state_of, self._stateful)))

    def allocate(self, manifest: bytes) -> list[Array]:
        self._unpacker = manifests.Unpacker(manifest)
        return self._unpacker.arrays

    def result(self, received: list[Array] | None) -> None:
        if received is None or self._unpacker is None:
            return
        own = (tensor for each in self._stateful for _, tensor in _tensors_in(each, ""))
        states = self._unpacker.state({sharding_of(t): t for t in own if is_dtensor(t)})
        for index, (target, state) in enumerate(zip(self._stateful, states, strict=True)):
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
    for path, tensor in _tensors_in(stateful, root):
        if is_fixed or isinstance(tensor, torch.nn.Parameter):
            yield f"{path} = {layout_of(tensor)}"


def _tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Of a module or an optimizer, only the parameters."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, torch.nn.Module):
        yield from ((f"{path}.{name}", tensor) for name, tensor in value.named_parameters())
    elif isinstance(value, torch.optim.Optimizer):
        yield from _tensors_in(value.param_groups, path)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(item, f"{path}[{key!r}]")


def _state_of(stateful: Any) -> Any:
    return stateful if isinstance(stateful, Tensor | dict) else stateful.state_dict()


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
