"""How the backward pass is watched, with no wrapper round the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.utils.hooks import RemovableHandle

Scale = Callable[[Tensor], Tensor]


class ParameterHooks:
    """`scale` may replace each gradient before it is added to `.grad`, and `added` follows that.

    Unlike a tensor's own hooks, these do not run for `torch.autograd.grad`.
    """

    def __init__(
        self, parameter: Tensor, scale: Scale, added: Callable[[], None] | None = None
    ) -> None:
        self._scale = scale
        self._accumulator: Any = None
        # A frozen parameter takes no hooks, but keeps them for when it thaws.
        was_trained = parameter.requires_grad
        parameter.requires_grad_()
        self._handles: list[RemovableHandle] = [parameter.register_hook(self._hook_accumulator)]
        if added is not None:
            self._handles.append(parameter.register_post_accumulate_grad_hook(lambda _: added()))
        parameter.requires_grad_(was_trained)

    def _hook_accumulator(self, _: Tensor) -> None:
        """A cast or a move gives the parameter a new node, whose own hooks run just after this."""
        node: Any = torch._C._current_autograd_node()
        if node is not self._accumulator:
            # The parameter holds this node only weakly, and the hook would go with it.
            self._accumulator = node
            self._handles.append(node.register_prehook(self._scaled))

    def _scaled(self, given: tuple[Tensor | None]) -> tuple[Tensor] | None:
        return None if given[0] is None else (self._scale(given[0]),)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._accumulator = None


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass. Reentrant checkpointing nests them, and the outermost counts."""

    def when_done() -> None:
        enclosing: Any = torch._C._current_autograd_node()
        if enclosing is None:
            callback()
            return

        def in_enclosing_pass(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = enclosing.register_hook(in_enclosing_pass)

    Variable._execution_engine.queue_callback(when_done)
