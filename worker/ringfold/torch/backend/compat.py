"""Where torch's releases differ."""

import functools
import inspect
import sys
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

DeviceBackend: Any = torch._C._distributed_c10d.Backend


def _can_subclass_device_backend() -> bool:
    try:
        type("Trial", (DeviceBackend,), {})(0, 1)
    except TypeError:
        return False
    return True


HAS_PYTHON_BACKENDS = _can_subclass_device_backend()
"""Without them, Python can only replace the whole process group, for every device."""


def hide_from_compiler(kind: type[T]) -> type[T]:
    """`torch.compile` would trace these methods when C++ calls them, as DDP's does.

    `torch.compiler.disable` would do, but it imports the whole compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in filter(inspect.isfunction, vars(kind).values()):
        frames.set_code_exec_strategy(method.__code__, skip_all)
    return kind


def backends_asked_for() -> dict[str, str]:
    """By device. torch does not pass its backend string on, so this looks in the caller's frame."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    config = frame.f_locals.get("backend_config") if frame else None
    return dict(config.get_device_backend_map()) if config else {}


def allow_monitored_barrier(group_type: type) -> None:
    """The releases without Python backends refuse it to any backend that is not named gloo."""
    gloo_only = dist.monitored_barrier

    @functools.wraps(gloo_only)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> Any:
        own: Any = group or dist.group.WORLD
        if not isinstance(own, group_type):
            return gloo_only(group, timeout, wait_all_ranks)
        seconds = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
        return own.monitored_barrier(seconds, wait_all_ranks)  # type: ignore[attr-defined]

    for module in (dist, sys.modules[gloo_only.__module__]):
        setattr(module, gloo_only.__name__, monitored_barrier)
