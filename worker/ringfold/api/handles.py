"""Handles on the results of asynchronous calls.

Handles share results by reference, so a buffer returns to the pool when the last handle on it
has been released or dropped, and the last array that views it is gone.
"""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ringfold.runtime.dispatcher import Deliver
from ringfold.runtime.queue import CallQueue, Finished


@dataclass(frozen=True)
class Started:
    """A call's result, once it has one. `deliver` updates the group, and raises any failure."""

    future: Future[Finished]
    deliver: Deliver
    queue: CallQueue | None = None
    """The one that a collective waits in."""

    @property
    def futures(self) -> list[Future[Finished]]:
        return [self.future]

    def check_can_finish(self) -> None:
        if self.queue is not None and not self.future.done():
            self.queue.check_not_interrupting()

    def value(self) -> Any:
        value, outcome = self.future.result()
        self.deliver(outcome)
        return value

    def elements(self) -> list["Source"]:
        self.check_can_finish()
        value, outcome = self.value(), self.future.result()[1]
        if not isinstance(value, tuple | list):
            raise TypeError(f"the result, of type {type(value).__name__}, is not a tuple")
        futures: list[Future[Finished]] = [Future() for _ in value]
        for future, element in zip(futures, value, strict=True):
            future.set_result((element, outcome))
        return [Started(future, self.deliver) for future in futures]


@dataclass(frozen=True)
class _Packed:
    parts: tuple["Source", ...]

    @property
    def futures(self) -> list[Future[Finished]]:
        return [future for part in self.parts for future in part.futures]

    def check_can_finish(self) -> None:
        for part in self.parts:
            part.check_can_finish()

    def value(self) -> Any:
        return tuple(part.value() for part in self.parts)

    def elements(self) -> list["Source"]:
        return list(self.parts)


Source = Started | _Packed


class Handle:
    """The result of an asynchronous call. `await handle` is `result()` for coroutines."""

    def __init__(self, source: Source) -> None:
        self._source: Source | None = source

    def result(self, timeout: float | None = None) -> Any:
        """Waits for the call, and returns its result or raises its error.

        After `timeout` seconds it raises `TimeoutError`, and the call goes on.
        """
        source = self._live()
        source.check_can_finish()
        deadline = None if timeout is None else time.monotonic() + timeout
        for future in source.futures:
            try:
                future.exception(None if deadline is None else max(deadline - time.monotonic(), 0))
            except concurrent.futures.TimeoutError:
                raise TimeoutError(f"the call has not finished within {timeout:g} s") from None
        return source.value()

    def done(self) -> bool:
        return all(future.done() for future in self._live().futures)

    @property
    def members(self) -> tuple[str, ...]:
        """The names of the workers that took part in the call, by rank. It waits for the call."""
        self._live().check_can_finish()
        plans = [future.result()[1].plan for future in self._live().futures]
        return max(filter(None, plans), key=lambda plan: plan.epoch).names if any(plans) else ()

    def deconstruct(self) -> list["Handle"]:
        """A new handle for each element of a tuple or list, with no copy. This one stays valid."""
        return [Handle(element) for element in self._live().elements()]

    def release(self) -> None:
        """Gives up this handle's share of the result. A call that is under way still runs."""
        self._source = None

    def __await__(self) -> Generator[Any, None, Any]:
        for future in self._live().futures:
            yield from asyncio.wrap_future(future).__await__()
        return self.result()

    def _live(self) -> Source:
        if self._source is None:
            raise ValueError("the handle has been released")
        return self._source


def when_done(handle: Handle, callback: Callable[[], object]) -> None:
    """For the handle of one call. The callback may run on the queue's thread."""
    (future,) = handle._live().futures
    future.add_done_callback(lambda _: callback())


def pack(*handles: Handle) -> Handle:
    """A handle on the tuple of the handles' results. It has its own share of each."""
    for handle in handles:
        if not isinstance(handle, Handle):
            raise TypeError(f"pack takes handles, not a {type(handle).__name__}")
    return Handle(_Packed(tuple(handle._live() for handle in handles)))
