"""A call as `torch.distributed` waits for it."""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringfold.api.handles import Handle, when_done
from ringfold.calls.background import run_in_background
from ringfold.torch.backend.compat import hide_from_compiler
from ringfold_protos.errors import RingfoldError


@hide_from_compiler
class Work(dist.Work):
    """`finish` puts the call's result into `tensors`, on whichever thread the call ends.

    On a GPU that copy has ended before the work is complete, so every stream comes after it.

    `limit` is how long `wait` waits by default, if that is less than the group's own timeout.
    """

    def __init__(
        self,
        tensors: list[torch.Tensor],
        finish: Callable[[Any], object] | None = None,
        limit: timedelta | None = None,
    ) -> None:
        super().__init__()
        self.source = -1
        """The sender's rank, for a `recv`."""
        self._tensors = tensors
        self._finish = finish
        self._limit = limit
        self._error: Exception | None = None
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._futures: list[Any] = []

    def follow(self, handle: Handle) -> "Work":
        when_done(handle, lambda: self.complete(handle.result))
        return self

    def complete(self, result: Callable[[], Any]) -> "Work":
        try:
            value = result()
            if self._finish is not None:
                self._finish(value)
        except Exception as error:
            self._error = _for_torch(error)
        self._finish = None
        with self._lock:
            self._done.set()
            futures, self._futures = self._futures, []
        for future in futures:
            # Its callbacks are the user's, and may wait for the calls that this thread moves.
            run_in_background(lambda future=future: self._settle(future))  # type: ignore[misc]
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        timeout = timeout or self._limit
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistError(f"the call has not finished within {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Any:
        devices: list[Any] = list({tensor.device for tensor in self._tensors if tensor.is_cuda})
        future: Any = torch.futures.Future(devices=devices)
        with self._lock:
            if is_pending := not self._done.is_set():
                self._futures.append(future)
        if not is_pending:
            self._settle(future)
        # DDP would read a future's Python exception as its value, and crash.
        return future.then(lambda settled: settled.wait())

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._done.is_set() and self._error is None

    def exception(self) -> Any:
        return self._error

    def result(self) -> Any:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def _settle(self, future: Any) -> None:
        if self._error is None:
            future.set_result(self._tensors)
        else:
            future.set_exception(self._error)


def _for_torch(error: Exception) -> Exception:
    """Programs that were written for Gloo catch `RuntimeError`, so it is one of those too."""
    if not isinstance(error, RingfoldError):
        return error
    kind: type = type(error)
    return _also_torchs(kind)(*error.args).with_traceback(error.__traceback__)


@functools.cache
def _also_torchs(kind: type) -> type[Exception]:
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (kind, self.args)}
    return type(kind.__name__, (kind, dist.DistBackendError), members)
