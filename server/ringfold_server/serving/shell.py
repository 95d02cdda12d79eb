"""Gives the state machine its clock, streams and store. The event loop owns all of it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ringfold_protos.protocol import wire
from ringfold_protos.protocol.messages import Dismissal, Hello, Leave, WorkerMessage
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.rpc import RECONNECT_SECONDS
from ringfold_protos.protocol.timing import RunningClock
from ringfold_server.runs.actions import Action, Log, Publish, Send, Write
from ringfold_server.runs.coordinator import Coordinator, Policy
from ringfold_server.storage.store import Store, StoreError

logger = logging.getLogger("ringfold.coordinator")

T = TypeVar("T")

_TICK_SECONDS = 0.1
# A reader that falls this far behind is cut off. A worker then reconnects and catches up.
_MOST_QUEUED = 1024


@dataclass(eq=False)
class Stream:
    """One worker's connection. `None` in the outbox ends it."""

    worker: int
    outbox: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)


class Shell:
    def __init__(self, policy: Policy, store: Store) -> None:
        self._now = RunningClock().now
        self.coordinator = Coordinator(policy, store.load(), secrets.token_bytes, self._now())
        self.store = store
        self._streams: dict[int, Stream] = {}
        self._watchers: dict[str, set[asyncio.Queue[Plan | None]]] = defaultdict(set)
        self._store_error: StoreError | None = None
        self._return_due: float | None = None
        """By when the worker whose stream closed last will be back, if it is alive."""

    async def keep_time(self) -> None:
        """Runs until it is cancelled, or raises once the store has failed."""
        while self._store_error is None:
            self._perform(self.coordinator.tick(self._now()))
            await asyncio.sleep(_TICK_SECONDS)
        raise self._store_error

    async def await_visit(self, wait_seconds: float) -> None:
        """Returns once workers have come and gone, or none has come in time."""
        start = self._now()
        while self._streams or self._now() < (self._return_due or start + wait_seconds):
            await asyncio.sleep(_TICK_SECONDS)

    def open(self, hello: Hello) -> Stream:
        if replaced := self._streams.get(hello.id):
            replaced.outbox.put_nowait(None)
        stream = self._streams[hello.id] = Stream(hello.id)
        self._perform(self.coordinator.connect(hello, self._now()))
        return stream

    def deliver(self, stream: Stream, message: WorkerMessage) -> None:
        if self._streams.get(stream.worker) is stream:
            self._perform(self.coordinator.receive(stream.worker, message, self._now()))
        if isinstance(message, Leave):
            stream.outbox.put_nowait(None)

    def close(self, stream: Stream) -> None:
        if self._streams.get(stream.worker) is stream:
            del self._streams[stream.worker]
            now = self._now()
            self._return_due = now + (2 * RECONNECT_SECONDS if self.coordinator.runs else 0)
            self._perform(self.coordinator.disconnect(stream.worker, now))

    def carry_out(self, command: Callable[[Coordinator, float], T]) -> T:
        """For a change that no worker's message causes. It is stored by the time this returns."""
        try:
            result = command(self.coordinator, self._now())
        finally:
            self._perform(self.coordinator.take_actions())
        if self._store_error is not None:
            raise self._store_error
        return result

    def stop(self) -> None:
        """Ends every stream. The workers are not gone, so the state machine hears nothing of it."""
        streams, self._streams = self._streams, {}
        for stream in streams.values():
            stream.outbox.put_nowait(None)
        for watchers in self._watchers.values():
            for plans in watchers:
                plans.put_nowait(None)

    @contextlib.contextmanager
    def watch(self, job: str) -> Iterator[asyncio.Queue[Plan | None]]:
        plans: asyncio.Queue[Plan | None] = asyncio.Queue()
        if current := self.coordinator.plan_of(job):
            plans.put_nowait(current)
        self._watchers[job].add(plans)
        try:
            yield plans
        finally:
            self._watchers[job].discard(plans)
            if not self._watchers[job]:
                del self._watchers[job]

    def _perform(self, actions: list[Action]) -> None:
        # After a failed write, memory is ahead of the store, and nobody may hear of that.
        if self._store_error is not None:
            return
        try:
            if writes := [action for action in actions if isinstance(action, Write)]:
                self.store.write(writes, time.time())
        except StoreError as error:
            self._store_error = error
            return
        for action in actions:
            self._announce(action)

    def _announce(self, action: Action) -> None:
        match action:
            case Log(text, level):
                logger.log(level, "%s", text)
            case Publish(plan):
                for plans in self._watchers.get(plan.job, ()):
                    plans.put_nowait(plan if plans.qsize() < _MOST_QUEUED else None)
            case Send(workers, message):
                data = wire.encode_from_coordinator(message)
                for stream in filter(None, map(self._streams.get, workers)):
                    stream.outbox.put_nowait(data)
                    if isinstance(message, Dismissal) or stream.outbox.qsize() > _MOST_QUEUED:
                        stream.outbox.put_nowait(None)
