"""A call as `torch.distributed` waits for it."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringfold.api.handles import Handle, when_done


class Work(dist.Work):
    """`finish` puts the call's result into `tensors`, on whichever thread the call ends."""

    def __init__(self, tensors: Any, finish: Callable[[Any], object] | None) -> None:
        super().__init__()
        self._tensors = tensors
        self._finish = finish
        self._error: Exception | None = None
        self._done = threading.Event()
        self._future: Any = torch.futures.Future()

    def follow(self, handle: Handle) -> "Work":
        when_done(handle, lambda: self.complete(handle.result))
        return self

    def complete(self, result: Callable[[], Any]) -> "Work":
        try:
            value = result()
            if self._finish is not None:
                with torch.no_grad():
                    self._finish(value)
        except Exception as error:
            self._error = error
        self._done.set()
        if self._error is None:
            self._future.set_result(self._tensors)
        else:
            self._future.set_exception(self._error)
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._done.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistError(f"the call has not finished within {timeout}")
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> Any:
        # DDP would read a future's Python exception as its value, and crash.
        return self._future.then(lambda future: future.wait())

    def is_completed(self) -> bool:
        return self._done.is_set()

    def is_success(self) -> bool:
        return self._done.is_set() and self._error is None

    def exception(self) -> Any:
        return self._error

    def result(self) -> Any:
        self.wait()
        return self._tensors
