"""One term of leadership. It gives the state machine its clock, its streams and its store.

The event loop owns all of it.
"""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from ringfold_protos.protocol import wire
from ringfold_protos.protocol.messages import (
    CoordinatorMessage,
    Dismissal,
    Hello,
    Leave,
    Relayed,
    Verdict,
    WorkerMessage,
)
from ringfold_protos.protocol.rpc import RECONNECT_SECONDS
from ringfold_protos.protocol.timing import RunningClock
from ringfold_server.jobs import events
from ringfold_server.jobs.coordinator import Coordinator, Policy
from ringfold_server.leadership.journal import Journal
from ringfold_server.runs.steps import Log, Message, Publish, Send, Step
from ringfold_server.serving.streams import Plans, Stream, Watchers, publish
from ringfold_server.storage.store import Deposed, Store
from ringfold_server.verdicts.records import RunRecord

logger = logging.getLogger("ringfold.coordinator")

Word = Callable[[], None]


class Term:
    def __init__(
        self,
        number: int,
        policy: Policy,
        store: Store,
        records: Sequence[RunRecord],
        is_sure: Callable[[], bool],
    ) -> None:
        self.number, self.store, self._watchers = number, store, Watchers()
        self._clock, self._is_sure = RunningClock(), is_sure
        self._now = self._clock.now()
        self._coordinator = Coordinator(policy, records, secrets.token_bytes, self._now)
        self.jobs = self._coordinator.jobs
        self._journal = Journal[Word]()
        self._has_writes = asyncio.Event()
        self._settling: set[asyncio.Future[None]] = set()
        self._streams: dict[int, Stream] = {}
        self._leaving: list[Stream] = []
        self._verdicts: dict[int, bytes] = {}
        self.has_had_workers = False
        self._return_due = 0.0
        """By when the worker whose stream closed last will be back, if it is alive."""
        self.has_ended = False

    @property
    def has_workers(self) -> bool:
        """Or may have again in a moment."""
        return bool(self._streams) or self._now < self._return_due

    async def keep_writing(self) -> NoReturn:
        """Raises `Deposed` or `StoreError`. Memory is then ahead, and nobody may hear of that."""
        while True:
            await self._has_writes.wait()
            self._has_writes.clear()
            await self.store.write(self._journal.begin_write(), time.time())
            self._journal.end_write()
            self._now = self._clock.now()
            self._speak()

    def step(self, event: events.Event) -> Step:
        # The clock stands still while nothing can be sent, or workers would seem slow to answer.
        if self._journal.is_settled and self._is_sure():
            self._now = self._clock.now()
        step = self._coordinator.step(event, self._now)
        if step.writes:
            self._has_writes.set()
        self._journal.add(step.writes, filter(None, map(self._word, step.messages)))
        self._speak()
        return step

    async def settled(self) -> None:
        """Returns once the store has all that has happened so far, or raises `Deposed`."""
        if self.has_ended:
            raise Deposed
        done = asyncio.get_running_loop().create_future()
        self._settling.add(done)
        done.add_done_callback(self._settling.discard)
        self.once_settled(lambda: None if done.done() else done.set_result(None))
        await done

    def once_settled(self, word: Word) -> None:
        self._journal.add((), [word])
        self._speak()

    @contextlib.contextmanager
    def watch(self, job: str) -> Iterator[Plans]:
        """The queue gets the job's present plan and each later one."""
        plans: Plans = asyncio.Queue()
        if current := self.jobs.names.plan_of(job):
            self.once_settled(functools.partial(plans.put_nowait, current))
        with self._watchers.watching(job, plans):
            yield plans

    def open(self, hello: Hello) -> Stream:
        if replaced := self._streams.get(hello.id):
            replaced.end()
        stream = self._streams[hello.id] = Stream(hello.id)
        self.has_had_workers = True
        self.step(events.Opened(hello))
        return stream

    def deliver(self, stream: Stream, message: WorkerMessage) -> None:
        if self._streams.get(stream.worker) is stream:
            self.step(events.Received(stream.worker, message))
        if isinstance(message, Leave):
            if not self._leaving:
                asyncio.get_running_loop().call_soon(self._answer_leavers)
            self._leaving.append(stream)

    def close(self, stream: Stream) -> None:
        if self._streams.get(stream.worker) is stream:
            del self._streams[stream.worker]
            self._return_due = self._now + (2 * RECONNECT_SECONDS if self.jobs.runs else 0)
            self.step(events.Closed(stream.worker))

    def end(self) -> None:
        """Ends every stream. The workers are not gone, so the state machine hears nothing of it."""
        streams, self._streams, self.has_ended = self._streams, {}, True
        for stream in streams.values():
            stream.end()
        self._watchers.end()
        for done in self._settling:
            with contextlib.suppress(asyncio.InvalidStateError):
                done.set_exception(Deposed())

    def _answer_leavers(self) -> None:
        """Runs store their leavers at a tick, so that many who leave at once cost one write."""
        self.step(events.Tick())
        while self._leaving:
            self.once_settled(self._leaving.pop().end)

    def _word(self, message: Message) -> Word | None:
        match message:
            case Log(text, level):
                return functools.partial(logger.log, level, "%s", text)
            case Publish(plan):
                return functools.partial(publish, self._watchers.of(plan.job), plan)
        # It is for these very streams. A worker that opens another is told all that it needs anew.
        streams = list(filter(None, map(self._streams.get, message.workers)))
        send = functools.partial(_send, streams, message, self._encoded(message.message))
        if isinstance(message.message, Relayed):  # Healthy links need these, store or no store.
            send()
            return None
        return send

    def _encoded(self, message: CoordinatorMessage) -> bytes:
        """After a change of leader, thousands of workers may each ask for the same long verdict."""
        if not (isinstance(message, Verdict) and message.plan):
            return wire.encode_from_coordinator(message)
        if (data := self._verdicts.get(id(message))) is None:
            data = self._verdicts[id(message)] = wire.encode_from_coordinator(message)
            weakref.finalize(message, self._verdicts.pop, id(message))
        return data

    def _speak(self) -> None:
        if not self.has_ended and self._is_sure():
            for word in self._journal.release():
                word()


def _send(streams: Sequence[Stream], send: Send, data: bytes) -> None:
    for stream in streams:
        stream.put(data)
        if isinstance(send.message, Dismissal):
            stream.end()
