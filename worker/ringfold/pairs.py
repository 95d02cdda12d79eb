"""`send` and `recv`: a channel, with its own link and queue, for each peer, tag and direction.

A channel belongs to whoever has the turn in its queue. It outlives epochs, and never runs a
message again.
"""

import hashlib
import struct
import threading
import time
from typing import Any

import numpy as np

from ringfold import _native
from ringfold.agreement.engine import CLOSED, Engine
from ringfold.agreement.machine import Outcome
from ringfold.collectives.base import Call, Collective, size_of, whole
from ringfold.execution.executor import Executor, Halt
from ringfold.execution.lowering import Piece, Site, Transfer, lower_alone
from ringfold.execution.tuning import NETWORK, SPIN_SECONDS
from ringfold.links.handshake import PAIR_EPOCH
from ringfold.links.linkset import LinkSet
from ringfold.queueing import CallQueue
from ringfold.schedules.steps import Input, Layout, Output, Peer, Schedule, Step
from ringfold.timeline import Timeline
from ringfold.values.tree import Tree
from ringfold_protos.errors import RingfoldError
from ringfold_protos.messages import SIGNATURE_BYTES, Cause, Failure, FailureKind
from ringfold_protos.plan import Member
from ringfold_protos.text import printable

MAX_TAG = 2**63 - 1
MAX_TAGS_PER_PEER = 128

_SENDER, _RECEIVER = 0, 1
# Goes before each message: its signature, its length, and the start of its description.
_ENVELOPE = struct.Struct(f"<{SIGNATURE_BYTES}sQ232s")
_WIRE_SIGNATURE = hashlib.blake2b(b"send", digest_size=SIGNATURE_BYTES).digest()
_LAST_WORDS_SECONDS = 1.0
# A message this long would outgrow the socket, and so wait for its `recv`, in any case.
_LENDS_PAGES_FROM_BYTES = 8 << 20


def _sending(*pieces: Piece) -> list[Transfer]:
    peer = Peer(_RECEIVER)
    return [Transfer([[Step(size_of(p), (Input(),), (peer,))]], inputs=[p]) for p in pieces]


def _receiving(piece: Piece) -> list[Transfer]:
    return [Transfer([[Step(size_of(piece), (Peer(_SENDER),), (Output(),))]], outputs=[piece])]


def _receipt(length: int, *, sends: bool) -> Schedule | None:
    """The receiver says that it has all, and the sender that it has not changed its array."""
    if length < _LENDS_PAGES_FROM_BYTES:
        return None
    peer = Peer(_RECEIVER if sends else _SENDER)
    say, hear = Step(1, (), (peer,)), Step(1, (peer,), ())
    return [[hear, say] if sends else [say, hear]]


class Message(Collective):
    """What both ends of a `send` and its `recv` must agree on."""

    word = "message"

    def __init__(self, tree: Tree, name: str | None, sends: bool) -> None:
        super().__init__(name, tree.describe())
        self.tree, self.reads_input = tree, sends
        self.results = None if sends else tree.specs
        count = len(tree.specs)
        body = whole(tree.specs, range(count), first=0 if sends else count)
        summary = "; ".join(self.description[name is None :]).encode(errors="backslashreplace")
        self.envelope = _ENVELOPE.pack(self.signature, size_of(body), summary)
        transfers = _sending([(count, 0, _ENVELOPE.size)], body) if sends else _receiving(body)
        self.runnable = lower_alone(NETWORK, transfers, _receipt(size_of(body), sends=sends))


class _Channel:
    def __init__(
        self, engine: Engine, ends: tuple[Member, Member], side: int, tag: int, timeout: float
    ):
        assert engine.credentials is not None
        self._engine = engine
        self._peer = ends[1 - side]
        self._timeout = timeout
        self._pump = _native.Pump(SPIN_SECONDS)
        links = LinkSet(
            self._pump, engine.credentials, ends, side, epoch=PAIR_EPOCH, first_channel=tag
        )
        site = Site(Layout(0, ((0,),)), NETWORK)
        self._executor = Executor(self._pump, links, site, self._attend_in_call, always_pauses=True)
        self._messages = 0
        self._deadline = self._peer_gone_at = 0.0
        self._is_closing = False
        self._ending: Failure | None = None

    def perform(self, call: Call) -> Outcome:
        self._messages += 1
        self._deadline = time.monotonic() + self._timeout
        failure = self._ending
        if failure is None:
            try:
                failure = self._transfer(call)
            except Halt:
                failure = self._end(self._ending or self._lost("has died, left or been cut off"))
            except BaseException:
                self._end(
                    Failure(FailureKind.CLOSED, "an earlier message with this tag was interrupted")
                )
                raise
        return Outcome(self._messages, self._engine.agreement.plan, failure)

    def attend(self) -> bool:
        if self._is_closing:
            self._end(CLOSED)
        return self._is_closing

    def abort(self) -> None:
        self._is_closing = True
        self._pump.interrupt()

    def _transfer(self, call: Call) -> Failure | None:
        message, executor = call.collective, self._executor
        assert isinstance(message, Message)
        executor.begin(self._messages, _WIRE_SIGNATURE)
        if message.reads_input:
            if executor.links.hung_up_peers():
                return self._end(self._lost("has died or left"))
            executor.run(message.runnable, [*call.inputs, message.envelope])
            return None

        envelope = np.zeros(_ENVELOPE.size, np.uint8)
        executor.run(_RECEIVE_ENVELOPE, [envelope])
        signature, length, theirs = _ENVELOPE.unpack(envelope.data)
        if signature == message.signature:
            executor.run(message.runnable, call.arrays(message.results))
            return None
        dropping = Transfer([[Step(length, (Peer(_SENDER),), ())]])
        executor.run(lower_alone(NETWORK, [dropping], _receipt(length, sends=False)), [])
        sent, expected = (
            printable(summary.rstrip(b"\0").decode(errors="replace"))
            for summary in (theirs, _ENVELOPE.unpack(message.envelope)[2])
        )
        return Failure(
            FailureKind.MISMATCH,
            f"{printable(self._peer.name)} sent {sent}, but this worker expected {expected}. "
            "The message is dropped, and the next can be received",
        )

    def _attend_in_call(self) -> None:
        now, agreement = time.monotonic(), self._engine.agreement
        # What a peer sent before it went may still be on its way, so its loss counts only later.
        is_member = agreement.plan is not None and self._peer.id in agreement.plan.ranks
        is_cut_off = agreement.ending is not None and agreement.ending.kind is FailureKind.EVICTED
        if is_member and not is_cut_off:
            self._peer_gone_at = now
        if self._is_closing:
            self._ending = CLOSED
        elif self._peer_gone_at and now - self._peer_gone_at >= _LAST_WORDS_SECONDS:
            self._ending = agreement.ending or self._lost("is no longer a member")
        elif self._executor.links.cut_peers():
            self._ending = self._lost("has been cut off")
        elif now >= self._deadline:
            message = (
                f"{printable(self._peer.name)} did not take its part within {self._timeout:g} s"
            )
            self._ending = Failure(FailureKind.TIMEOUT, f"{message}. Check its rank and the tag")
        self._peer_gone_at = self._peer_gone_at or now
        if self._ending is not None:
            raise Halt(Cause.NOTICE)

    def _lost(self, how: str) -> Failure:
        advice = "Messages are never sent again, so the last may not have arrived"
        return Failure(FailureKind.WORKER_LOST, f"{printable(self._peer.name)} {how}. {advice}")

    def _end(self, failure: Failure) -> Failure:
        self._ending = failure
        self._executor.links.close()
        return failure


_RECEIVE_ENVELOPE = lower_alone(NETWORK, _receiving([(0, 0, _ENVELOPE.size)]))


class Pairs:
    """A group's channels. Any thread may ask for one."""

    def __init__(self, engine: Engine, timeout: float, timeline: Timeline | None) -> None:
        self._engine = engine
        self._timeout = timeout
        self._timeline = timeline
        self._lock = threading.Lock()
        self._channels: dict[tuple[int, bool], dict[int, tuple[_Channel, CallQueue[Call]]]] = {}

    def queue(self, me: Member, peer: Member, tag: Any, *, sends: bool) -> CallQueue[Call]:
        if isinstance(tag, bool) or not hasattr(tag, "__index__"):
            raise TypeError(f"tag must be an integer, not {type(tag).__name__}")
        if not 0 <= tag <= MAX_TAG:
            raise ValueError(f"tag must be from 0 to {MAX_TAG}, not {tag}")
        if peer.id == me.id:
            raise ValueError("a worker cannot send to itself")
        with self._lock:
            channels = self._channels.setdefault((peer.id, sends), {})
            if int(tag) not in channels:
                if len(channels) >= MAX_TAGS_PER_PEER:
                    raise RingfoldError(
                        f"each tag has its own link, and {MAX_TAGS_PER_PEER} are already in use "
                        f"with {printable(peer.name)}. Messages keep their order, so reuse a tag"
                    )
                ends, side = ((me, peer), _SENDER) if sends else ((peer, me), _RECEIVER)
                channel = _Channel(self._engine, ends, side, int(tag), self._timeout)
                track = f"{'to' if sends else 'from'} {peer.name}, tag {tag}"
                performer = self._timeline.recording(channel, track) if self._timeline else channel
                channels[int(tag)] = channel, CallQueue(performer)
            return channels[int(tag)][1]

    def close(self, deadline: float) -> None:
        with self._lock:
            channels = [channel for tags in self._channels.values() for channel in tags.values()]
            self._channels.clear()
        for _, queue in channels:
            queue.drain(max(deadline - time.monotonic(), 0))
        for channel, queue in channels:
            channel.abort()
            queue.stop()
