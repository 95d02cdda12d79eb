"""A worker's stream to the coordinator, which its own thread keeps opening again.

That thread owns the stream and calls `deliver`. Any thread may `send`.
"""

import logging
import threading
from collections.abc import Callable, Iterator

import grpc

from ringfold.agreement.outbox import Outbox
from ringfold.process import environment, forking
from ringfold.process.settings import Network
from ringfold_protos.address import Address
from ringfold_protos.errors import AttachError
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

_RETRY_SECONDS = 0.1
_GOODBYE_SECONDS = 2.0

# Finalizing a channel in a forked child would wait for gRPC threads that are not there.
_inherited: list[object] = []


def open_channel(coordinator: Address, network: Network) -> grpc.Channel:
    target = f"dns:///{coordinator}"
    if network.tls_ca is None:
        return grpc.insecure_channel(target, rpc.client_options())
    setting = f"RINGFOLD_TLS_CA (Network.tls_ca) names {str(network.tls_ca)!r}"
    try:
        authorities = environment.expanded(network.tls_ca).read_bytes()
    except OSError as error:
        raise AttachError(f"{setting}, which cannot be read: {error.strerror}") from None
    if b"-----BEGIN CERTIFICATE-----" not in authorities:
        raise AttachError(f"{setting}, which holds no PEM certificate")
    return grpc.secure_channel(
        target, grpc.ssl_channel_credentials(authorities), rpc.client_options()
    )


def lasting_obstacle(error: grpc.RpcError, coordinator: Address) -> str | None:
    """Explains a failed call, if trying it again could not help."""
    details = error.details() or ""
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return f"the coordinator at {coordinator} says: {details}. Set RINGFOLD_TOKEN to its token"
    if error.code() is grpc.StatusCode.PERMISSION_DENIED:
        return f"the coordinator at {coordinator} says: {details}"
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return f"the server at {coordinator} is no Ringfold coordinator, or is of an older release"
    if error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED):
        return f"the coordinator at {coordinator} refused the request: {details}"
    if any(sign in details.lower() for sign in ("ssl", "tls", "certificate", "verification")):
        return (
            f"TLS with the coordinator at {coordinator} failed: check that it serves TLS, with a "
            f"certificate for that name that RINGFOLD_TLS_CA has signed ({details})"
        )
    return None


class Session:
    def __init__(
        self,
        coordinator: Address,
        coordinator_ip: str,
        network: Network,
        hello: Hello,
        deliver: Callable[[CoordinatorMessage], None],
    ) -> None:
        self.is_connected = False
        self.has_connected = False
        self.last_error = ""
        self._coordinator = coordinator
        self._coordinator_ip = coordinator_ip
        self._metadata = rpc.authorization(network.token)
        self._deliver = deliver
        self._channel = open_channel(coordinator, network)
        self._closing = threading.Event()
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
        self._closing.set()
        self.send(leave)
        if self.is_connected:
            self._thread.join(_GOODBYE_SECONDS)
        self._channel.close()
        self._thread.join()
        self._deliver = lambda _: None  # Its owner then needs no garbage collection to be freed.

    def disown(self) -> None:
        _inherited.append(self)
        if not self._closing.is_set():
            forking.cut_connections_to({(self._coordinator_ip, self._coordinator.port)})

    def _keep_open(self) -> None:
        while not self._closing.is_set():
            with self._changed:
                self._outbox.reopen()
            try:
                if self._converse():
                    return
            finally:
                with self._changed:
                    self._stream_number += 1
                    self._changed.notify_all()
                if self.is_connected and not self._closing.is_set():
                    logger.info("lost the coordinator at %s; calls carry on", self._coordinator)
                self.is_connected = False
            self._closing.wait(_RETRY_SECONDS)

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
            attach: grpc.StreamStreamMultiCallable[bytes, bytes]
            attach = self._channel.stream_stream(rpc.method("Attach"))
            # Older gRPC drives a reconnect only every 5 s unless a call is waiting for it. The
            # first attempts do not wait, so that they can say what is wrong.
            outgoing = self._outgoing(self._stream_number)
            replies = attach(outgoing, metadata=self._metadata, wait_for_ready=self.has_connected)
        except ValueError:
            return True  # The channel has been closed.
        try:
            for data in replies:
                self.is_connected = self.has_connected = True
                message = wire.decode_from_coordinator(data)
                with self._changed:
                    self._outbox.note(message)
                self._deliver(message)
                if isinstance(message, Dismissal):
                    self._closing.set()
        except grpc.RpcError as error:
            self.last_error = error.details() or ""
            if not self.has_connected and (obstacle := lasting_obstacle(error, self._coordinator)):
                self._deliver(Dismissal(Failure(FailureKind.REFUSED, obstacle)))
                return True
        return False
