"""Which parameters are trained, and by what. A joiner has missed the step that changed it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class Trained:
    def __init__(
        self, parameters: Sequence[Tensor], optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self._optimizers = optimizers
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

    def state_dict(self) -> dict[str, Any]:
        frozen = [i for i, each in enumerate(self._parameters) if not each.requires_grad]
        return {
            "frozen": frozen,
            # An optimizer goes on updating a frozen parameter for as long as that has a gradient.
            "with zeros": [i for i in frozen if self._parameters[i].grad is not None],
            "groups": [
                [[self._numbers[id(p)] for p in group] for group in groups]
                for groups in self._groups()
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The optimizers' own states must follow, with each group's settings."""
        frozen, with_zeros = set(state["frozen"]), set(state["with zeros"])
        for index, parameter in enumerate(self._parameters):
            parameter.requires_grad_(index not in frozen)
            parameter.grad = torch.zeros_like(parameter) if index in with_zeros else None
        for optimizer, groups in zip(self._optimizers, state["groups"], strict=True):
            optimizer.param_groups[:] = [
                {"params": [self._parameters[number] for number in group]} for group in groups
            ]

    def _groups(self) -> list[list[list[Tensor]]]:
        return [[group["params"] for group in each.param_groups] for each in self._optimizers]
