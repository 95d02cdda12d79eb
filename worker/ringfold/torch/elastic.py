"""What an elastic job uses instead of DDP."""

from collections.abc import Iterator
from typing import Any

import torch

from ringfold.api.group import Group, attachment_of
from ringfold.torch import manifests
from ringfold.values.dtypes import Array


def sync(group: Group, *stateful: Any) -> None:
    """As `Group.sync`, but in place: a joiner's objects take on the group's state.

    Each is a module, an optimizer, anything else with `state_dict` and `load_state_dict`, a
    tensor, or a dict such as `{"step": 0}`. Only the modules' parameters must already match:
    optimizer state and buffers that a joiner has yet to create arrive too.
    """
    dispatcher = attachment_of(group).dispatcher
    with dispatcher.refusing("sync"):
        lines = [line for index, each in enumerate(stateful) for line in _describe(index, each)]
        if not dispatcher.has_state:
            manifests.pack(list(map(_state_of, stateful)))  # Refuses what could not be sent later.
    dispatcher.sync(lines, _State(stateful))


def average_gradients(group: Group, model: torch.nn.Module, *, compress: str | None = None) -> None:
    """Replaces each parameter's gradient by its mean over the group, in one call.

    A gradient that this worker lacks counts as zeros, and stays None only if all lack it. After
    an error the gradients are as they were.
    """
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = {
        name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        for name, p in parameters.items()
    }
    present = torch.tensor([float(p.grad is not None) for p in parameters.values()])
    means, shares = group.all_reduce((gradients, present), "mean", compress=compress)
    for (name, parameter), share in zip(parameters.items(), shares.tolist(), strict=True):
        parameter.grad = means[name] if share else None


class _State:
    def __init__(self, stateful: tuple[Any, ...]) -> None:
        self._stateful = stateful
        self._states: list[Any] = []

    def is_ready(self) -> bool:
        return not torch.cuda.is_initialized() or torch.cuda.current_stream().query()

    def export(self) -> tuple[bytes, list[Array]]:
        return manifests.pack(list(map(_state_of, self._stateful)))

    def allocate(self, manifest: bytes) -> list[Array]:
        self._states, arrays = manifests.unpack(manifest)
        return arrays

    def result(self, received: list[Array] | None) -> None:
        if received is not None:
            for target, state in zip(self._stateful, self._states, strict=True):
                _load(target, state)


def _describe(index: int, stateful: Any) -> Iterator[str]:
    if isinstance(stateful, torch.nn.Module):
        for name, parameter in stateful.named_parameters():
            yield f"stateful[{index}].{name} = {_layout(parameter)}"
    elif isinstance(stateful, torch.optim.Optimizer):
        sizes = [len(group["params"]) for group in stateful.param_groups]
        yield f"stateful[{index}] = {type(stateful).__name__} of {sizes} parameters"
    elif isinstance(stateful, torch.Tensor):
        yield f"stateful[{index}] = {_layout(stateful)}"
    elif isinstance(stateful, dict) or hasattr(stateful, "load_state_dict"):
        yield f"stateful[{index}] = {type(stateful).__name__}"
    else:
        raise TypeError(
            f"stateful[{index}]: a {type(stateful).__name__} cannot be changed in place. "
            "Put it in a dict"
        )


def _layout(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _state_of(stateful: Any) -> Any:
    return stateful if isinstance(stateful, torch.Tensor | dict) else stateful.state_dict()


def _load(target: Any, state: Any) -> None:
    if isinstance(target, torch.Tensor):
        target.detach().copy_(state)
    elif isinstance(target, dict):
        target.clear()
        target.update(state)
    else:
        if isinstance(target, torch.nn.Module):
            _make_room_for_buffers(target, state)
        target.load_state_dict(state)


def _make_room_for_buffers(module: torch.nn.Module, state: dict[str, Any]) -> None:
    own = module.state_dict()
    device = next((parameter.device for parameter in module.parameters()), None)
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and (key not in own or own[key].shape != value.shape):
            path, _, name = key.rpartition(".")
            module.get_submodule(path).register_buffer(name, value.to(device))
