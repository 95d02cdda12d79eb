"""A worker's stream to the coordinator, which its own thread keeps opening again.

That thread owns the stream and calls `deliver`. Any thread may `send`.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from ringfold.agreement.outbox import Outbox
from ringfold.control.channel import NoAnswer, Refused
from ringfold.control.leaders import Leaders, channel_to
from ringfold.process import forking
from ringfold.process.settings import Network
from ringfold_protos.address import Addresses
from ringfold_protos.protocol import rpc, wire
from ringfold_protos.protocol.messages import (
    CoordinatorMessage,
    Dismissal,
    Failure,
    FailureKind,
    Hello,
    Leave,
    WorkerMessage,
)

logger = logging.getLogger("ringfold")

_FIRST_PAUSE_SECONDS = 0.05
# Thousands of workers may introduce themselves at once.
_INTRODUCTION_SECONDS = 20.0
_GOODBYE_SECONDS = 2.0

# Finalizing a channel in a forked child would wait for gRPC threads that are not there.
_inherited: list[object] = []


class Session:
    def __init__(
        self,
        coordinator: Addresses,
        network: Network,
        hello: Hello,
        deliver: Callable[[CoordinatorMessage], None],
    ) -> None:
        self.is_connected = False
        self.has_connected = False
        self.last_error = ""
        self._coordinator = coordinator
        self._deliver = deliver
        self._channel = channel_to(
            coordinator, network, _INTRODUCTION_SECONDS, rpc.RECONNECT_SECONDS
        )
        self._closing = threading.Event()
        self._is_closed = self._awaits_standby = False
        """Whether its goodbye is to reach the next leader, should this one fail to take it."""
        self._changed = threading.Condition()
        self._outbox = Outbox(hello)
        self._stream_number = 0
        """Each stream's sender stops once this has moved on."""
        self._thread = threading.Thread(
            target=self._keep_open, name="ringfold-session", daemon=True
        )
        forking.kept_from_children(self)

    def start(self) -> None:
        self._thread.start()

    def send(self, message: WorkerMessage) -> None:
        with self._changed:
            self._outbox.put(message)
            self._changed.notify_all()

    def close(self, leave: Leave) -> None:
        """Waits briefly for the coordinator to take the leave, which frees a fixed job's name."""
        hears_several = isinstance(self._channel, Leaders) and self._channel.hears_any
        self._awaits_standby = self.has_connected and hears_several
        self.send(leave)
        self._closing.set()
        if self._awaits_standby or self.is_connected:
            self._thread.join(rpc.ELECTION_SECONDS if self._awaits_standby else _GOODBYE_SECONDS)
        self._is_closed = True
        self._channel.close()
        self._thread.join(_GOODBYE_SECONDS)  # Nothing can interrupt the look-up of a name.
        self._deliver = lambda _: None  # Its owner then needs no garbage collection to be freed.

    def disown(self) -> None:
        _inherited.append(self)
        if not self._closing.is_set():
            forking.cut_connections_to(self._channel.peers)

    def _keep_open(self) -> None:
        pause_seconds = _FIRST_PAUSE_SECONDS
        while self._awaits_standby or not self._closing.is_set():
            began_at = time.monotonic()
            try:
                if self._converse():
                    return
            finally:
                with self._changed:
                    self._stream_number += 1
                    self._changed.notify_all()
                if self.is_connected and not self._closing.is_set():
                    logger.info("lost the coordinator at %s; calls carry on", self._coordinator)
                    pause_seconds, began_at = _FIRST_PAUSE_SECONDS, time.monotonic()
                self.is_connected = False
            if self._awaits_standby:
                time.sleep(_FIRST_PAUSE_SECONDS)
            self._closing.wait(began_at + pause_seconds - time.monotonic())
            pause_seconds = min(1.5 * pause_seconds, rpc.RECONNECT_SECONDS)

    def _outgoing(self, stream_number: int) -> Iterator[bytes]:
        """gRPC reads it on a thread of its own."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._outbox or self._stream_number != stream_number)
                if self._stream_number != stream_number:
                    return
                message = self._outbox.take()
            yield wire.encode_from_worker(message)

    def _converse(self) -> bool:
        """Returns whether the conversation is over for good."""
        try:
            channel, metadata = self._channel.open()
            with self._changed:
                self._outbox.reopen()
            attach: grpc.StreamStreamMultiCallable[bytes, bytes]
            attach = channel.stream_stream(rpc.method("Attach"))
            replies = attach(self._outgoing(self._stream_number), metadata=metadata)
        except (NoAnswer, Refused) as failure:
            return self._gives_up_after(failure)
        except ValueError:
            return self._is_closed  # A change of leader closes a channel too.
        is_dismissed = False
        try:
            for data in replies:
                self.is_connected = self.has_connected = True
                message = wire.decode_from_coordinator(data)
                with self._changed:
                    message = self._outbox.note(message)
                self._deliver(message)
                if is_dismissed := isinstance(message, Dismissal):
                    self._closing.set()
        except grpc.RpcError as error:
            return is_dismissed or self._gives_up_after(self._channel.explain(error))
        return self._closing.is_set()

    def _gives_up_after(self, failure: NoAnswer | Refused) -> bool:
        """A member outlasts even a stranger at its coordinator's address."""
        cause = failure.cause if isinstance(failure, NoAnswer) else str(failure)
        if isinstance(failure, NoAnswer) and failure.is_from_standby and cause != self.last_error:
            logger.warning("no fault can be settled, since %s", failure)
        self.last_error = cause
        if self.has_connected or isinstance(failure, NoAnswer):
            return False
        self._deliver(Dismissal(Failure(FailureKind.REFUSED, str(failure))))
        return True
