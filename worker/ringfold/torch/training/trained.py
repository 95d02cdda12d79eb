"""Which parameters are trained, by what, and which of their gradients still count.

A joiner has missed the steps that changed these, and no state dict holds them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringfold.torch.training.buckets import Slot


class Trained:
    def __init__(self, slots: Sequence[Slot], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._slots, self._optimizers = slots, optimizers
        parameters = [slot.parameter for slot in slots]
        known = set(map(id, parameters))
        # An optimizer may also hold tensors that can have no gradient.
        others = [p for groups in self._groups() for group in groups for p in group]
        self._parameters = [*parameters, *(p for p in others if id(p) not in known)]
        self._numbers = {id(each): number for number, each in enumerate(self._parameters)}

    def check(self, named: Iterable[tuple[str, Tensor]]) -> None:
        for name, parameter in named:
            if id(parameter) not in self._numbers and parameter.requires_grad:
                raise ValueError(
                    f"{name} was made after the Elastic, so its gradient would not be averaged. "
                    "Make all parameters first, and freeze those that are to be trained later"
                )

    def save(self) -> dict[str, Any]:
        """A gradient that an optimizer has used is taken to be cleared next, and is not sent.

        That it exists still matters, since an optimizer passes over a parameter that has none.
        """
        held = {i: slot for i, slot in enumerate(self._slots) if slot.parameter.grad is not None}
        live = {i: s.parameter.grad for i, s in held.items() if s.has_carried or not s.is_spent}
        return {
            "frozen": [i for i, each in enumerate(self._parameters) if not each.requires_grad],
            "with zeros": [i for i in held if i not in live],
            "groups": [
                [[self._numbers[id(p)] for p in group] for group in groups]
                for groups in self._groups()
            ],
            "gradients": live,
            "carried": [i for i, slot in enumerate(self._slots) if slot.has_carried],
        }

    def load(self, state: dict[str, Any]) -> None:
        """The optimizers' own states must follow, with each group's settings."""
        frozen, with_zeros = set(state["frozen"]), set(state["with zeros"])
        for index, parameter in enumerate(self._parameters):
            parameter.requires_grad_(index not in frozen)
        # Checkpoints of version 1 have neither of these.
        live, carried = state.get("gradients", {}), set(state.get("carried", ()))
        for index, slot in enumerate(self._slots):
            slot.is_spent, slot.has_carried = index in with_zeros, index in carried
            _set_gradient(slot.parameter, live.get(index), exists=index in live or slot.is_spent)
        for optimizer, groups in zip(self._optimizers, state["groups"], strict=True):
            optimizer.param_groups[:] = [
                {"params": [self._parameters[number] for number in group]} for group in groups
            ]

    def _groups(self) -> list[list[list[Tensor]]]:
        return [[group["params"] for group in each.param_groups] for each in self._optimizers]


@torch.no_grad()
def _set_gradient(parameter: Tensor, value: Tensor | None, *, exists: bool) -> None:
    """One that the script has made keeps its memory."""
    own = parameter.grad
    if not exists:
        parameter.grad = None
    elif value is not None and value.layout != torch.strided:
        parameter.grad = value.to(parameter.device)
    else:
        parameter.grad = torch.zeros_like(parameter) if own is None else own.zero_()
        if value is not None:
            parameter.grad.copy_(value)
