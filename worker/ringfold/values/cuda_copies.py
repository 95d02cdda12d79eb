"""Copies between a CUDA tensor and the host, through pinned memory and on streams of their own.

A copy to the host follows what the caller's stream has been given so far, and holds up neither that
stream nor its thread. A copy to the device has ended when its call completes, so the result is
ready for any stream.
"""

import functools
import sys
import weakref
from typing import Any, NamedTuple


class _Streams(NamedTuple):
    """Copies to the host wait for computations, so results must not queue behind them."""

    to_host: Any
    to_device: Any
    callers: set[Any]


_events: dict[int, Any] = {}
"""By a tensor's id: the event after which another thread may use that tensor."""


def start_to_host(tensor: Any) -> Any:
    """Returns a tensor on the host, which has the values once it `is_free`."""
    torch, caller = sys.modules["torch"], callers_stream(tensor)
    # The caller's next kernel may change the tensor, and a copy on the device takes little time.
    kept = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    kept.copy_(tensor.detach())
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    side = _streams(tensor.device).to_host
    side.wait_stream(caller)
    with torch.cuda.stream(side):
        host.copy_(kept, non_blocking=True)
    kept.record_stream(side)
    hold(host, side.record_event())
    return host


def expect_write(tensor: Any) -> None:
    """On the caller's thread, whose stream may still be reading the tensor or writing it."""
    hold(tensor, callers_stream(tensor).record_event())


def write(tensor: Any, host: Any) -> None:
    torch, side = sys.modules["torch"], _streams(tensor.device).to_device
    await_free(tensor)
    with torch.cuda.stream(side), torch.inference_mode():
        tensor.copy_(host.pin_memory(), non_blocking=True)
    side.record_event().synchronize()


def to_device(host: Any, device: Any) -> Any:
    torch, streams = sys.modules["torch"], _streams(device)
    with torch.cuda.stream(streams.to_device):
        tensor = torch.empty(host.shape, dtype=host.dtype, device=device)
        tensor.copy_(host.pin_memory(), non_blocking=True)
    streams.to_device.record_event().synchronize()
    # Once it is freed, the next result must not take its memory while a caller's kernel reads it.
    for stream in {*streams.callers.copy(), torch.cuda.current_stream(device)}:
        tensor.record_stream(stream)
    return tensor


def hold(tensor: Any, event: Any) -> None:
    if id(tensor) not in _events:
        weakref.finalize(tensor, _events.pop, id(tensor), None)
    _events[id(tensor)] = event


def is_free(tensor: Any) -> bool:
    return (event := _events.get(id(tensor))) is None or bool(event.query())


def await_free(tensor: Any) -> None:
    if (event := _events.get(id(tensor))) is not None:
        event.synchronize()


def callers_stream(tensor: Any) -> Any:
    """It is remembered as one that may read results."""
    stream = sys.modules["torch"].cuda.current_stream(tensor.device)
    _streams(tensor.device).callers.add(stream)
    return stream


@functools.cache
def _streams(device: Any) -> _Streams:
    # torch hands out the streams of a priority in turn, so these are unlikely to be the user's too.
    stream = functools.partial(sys.modules["torch"].cuda.Stream, device, priority=-1)
    return _Streams(stream(), stream(), set())
