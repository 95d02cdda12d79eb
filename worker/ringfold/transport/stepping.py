"""Runs several conversations on non-blocking sockets side by side, on the caller's thread.

A conversation is a generator that yields whenever it has to wait. It may be resumed before its
socket is ready, and is resumed at least every `POLL_SECONDS`, so it keeps its own deadlines.
"""

import select
import socket
import time
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")

Wait = tuple[socket.socket, int] | None
"""A socket and the poll events that are wanted on it. With None, only time has to pass."""
Steps = Generator[Wait, None, T]
CheckAbort = Callable[[], None]
"""Is called in every wait, and raises to end it."""

POLL_SECONDS = 0.02


def finish_all(conversations: Iterable[Steps[None]], check_abort: CheckAbort) -> None:
    """If one of them raises, the others are closed."""
    waits: dict[Steps[None], Wait] = dict.fromkeys(conversations)
    try:
        due, swept_at = list(waits), time.monotonic()
        while True:
            for steps in due:
                try:
                    waits[steps] = next(steps)
                except StopIteration:
                    del waits[steps]
            if not waits:
                return
            poller = select.poll()
            for wait in filter(None, waits.values()):
                poller.register(*wait)
            ready = dict(poller.poll(POLL_SECONDS * 1000))
            due = [steps for steps, wait in waits.items() if wait and wait[0].fileno() in ready]
            if not ready or time.monotonic() - swept_at >= POLL_SECONDS:
                check_abort()
                due, swept_at = list(waits), time.monotonic()
    finally:
        for steps in waits:
            steps.close()


def finish(steps: Steps[T], check_abort: CheckAbort = lambda: None) -> T:
    results = []

    def keeping_result() -> Steps[None]:
        results.append((yield from steps))

    finish_all([keeping_result()], check_abort)
    return results[0]


def pause(seconds: float) -> Steps[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield None
