"""Asynchronous sends whose input a device is still computing, and those that must follow them.

Any thread may start one, and `_lock` guards the lines. Each line has a thread while it lasts.
"""

import collections
import functools
import threading
import time
from collections.abc import Hashable

from ringfold.calls.background import run_in_background
from ringfold.calls.call import Call
from ringfold.calls.completion import Completion
from ringfold.calls.queue import MOST_PENDING
from ringfold.messages.addressing import AnySource, Route
from ringfold.messages.point_to_point import PointToPoint
from ringfold_protos.errors import RingfoldError

_TICK_SECONDS = 0.1


class DeferredSends:
    def __init__(self, messages: PointToPoint) -> None:
        self._messages = messages
        self._lock = threading.RLock()
        self.lines: dict[Hashable, collections.deque[tuple[Call, Completion]]] = {}
        self._emptied: dict[Hashable, threading.Event] = {}
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        return not self.lines

    def start(self, route: Route | AnySource, call: Call) -> Completion:
        if len(self.lines.get(route.stream, ())) >= MOST_PENDING:
            self.await_earlier(route)
        with self._lock:
            line = self.lines.get(route.stream)
            if line is None and call.is_deferred:
                line = self.lines[route.stream] = collections.deque()
                self._emptied[route.stream] = threading.Event()
                run_in_background(functools.partial(self._serve, route))
            if line is not None:
                line.append((call, completion := Completion()))
                return completion
        return self._messages.start(route, call)

    def await_earlier(self, route: Route | AnySource) -> None:
        """Until all earlier messages of this stream have been started, which keeps their order."""
        if self._emptied and (emptied := self._emptied.get(route.stream)):
            emptied.wait()

    def close(self, deadline: float) -> None:
        for emptied in list(self._emptied.values()):
            emptied.wait(max(deadline - time.monotonic(), 0))
        self._is_closed = True

    def _serve(self, route: Route | AnySource) -> None:
        while True:
            with self._lock:
                if not self.lines[route.stream]:
                    del self.lines[route.stream]
                    self._emptied.pop(route.stream).set()
                    return
                call, completion = self.lines[route.stream].popleft()
            try:
                while not call.await_inputs(_TICK_SECONDS):
                    if self._is_closed:
                        raise RingfoldError("the group is closed")
                started = self._messages.start(route, call)
            except Exception as error:
                self._messages.close_stream(route, error)
                completion.finish(error)
            else:
                started.when_done(functools.partial(completion.finish_as, started))
