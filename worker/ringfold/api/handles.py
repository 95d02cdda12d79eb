"""Handles on the results of asynchronous calls.

Handles share results by reference, so a buffer returns to the pool when the last handle on it
has been released or dropped, and the last array that views it is gone.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from ringfold.calls.completion import Completion, wait_for_all
from ringfold.calls.queue import CallQueue
from ringfold.member.dispatcher import Deliver


@dataclass(frozen=True)
class Started:
    """A call's result, once it has one. `deliver` updates the group, and raises any failure."""

    completion: Completion
    deliver: Deliver
    queue: CallQueue | None = None
    """The one that a collective waits in."""

    @property
    def completions(self) -> list[Completion]:
        return [self.completion]

    def check_can_finish(self) -> None:
        if self.queue is not None and not self.completion.is_done:
            self.queue.check_not_interrupting()

    def value(self) -> Any:
        value, outcome = self.completion.result()
        self.deliver(outcome)
        return value

    def elements(self) -> list["Source"]:
        self.check_can_finish()
        value, outcome = self.value(), self.completion.result()[1]
        if not isinstance(value, tuple | list):
            raise TypeError(f"the result, of type {type(value).__name__}, is not a tuple")
        return [Started(Completion((element, outcome)), self.deliver) for element in value]


@dataclass(frozen=True)
class _Packed:
    parts: tuple["Source", ...]

    @property
    def completions(self) -> list[Completion]:
        return [completion for part in self.parts for completion in part.completions]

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
        if not wait_for_all(source.completions, deadline):
            raise TimeoutError(f"the call has not finished within {timeout:g} s")
        return source.value()

    def done(self) -> bool:
        return all(completion.is_done for completion in self._live().completions)

    @property
    def members(self) -> tuple[str, ...]:
        """The names of the workers that took part in the call, by rank. It waits for the call."""
        self._live().check_can_finish()
        plans = [completion.result()[1].plan for completion in self._live().completions]
        return max(filter(None, plans), key=lambda plan: plan.epoch).names if any(plans) else ()

    def deconstruct(self) -> list["Handle"]:
        """A new handle for each element of a tuple or list, with no copy. This one stays valid."""
        return [Handle(element) for element in self._live().elements()]

    def release(self) -> None:
        """Gives up this handle's share of the result. A call that is under way still runs."""
        self._source = None

    def __await__(self) -> Generator[Any, None, Any]:
        for completion in self._live().completions:
            yield from _await_in_loop(completion).__await__()
        return self.result()

    def _live(self) -> Source:
        if self._source is None:
            raise ValueError("the handle has been released")
        return self._source


def when_done(handle: Handle, callback: Callable[[], object]) -> None:
    """For the handle of one call. The callback may run on the queue's thread."""
    (completion,) = handle._live().completions
    completion.when_done(callback)


async def _await_in_loop(completion: Completion) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop may have been closed meanwhile.
            loop.call_soon_threadsafe(done.set)

    completion.when_done(wake)
    await done.wait()


def pack(*handles: Handle) -> Handle:
    """A handle on the tuple of the handles' results. It has its own share of each."""
    for handle in handles:
        if not isinstance(handle, Handle):
            raise TypeError(f"pack takes handles, not a {type(handle).__name__}")
    return Handle(_Packed(tuple(handle._live() for handle in handles)))
