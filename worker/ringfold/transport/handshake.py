"""How two workers open a link, each proving that it knows the run's secret.

    dialer -> request: the link's name and protection, a nonce, and perhaps shared memory
    acceptor -> challenge: its own nonce, and its proof
    dialer -> its proof
    both: the TLS handshake, if the request asked for it
    acceptor -> one byte: whether the link uses the shared memory

A proof is an HMAC of the role, the request and both nonces, so none is good for a second use, and
nobody on the way can change the protection. The link's TLS key is one more such HMAC.
"""

import contextlib
import errno
import hmac
import os
import secrets
import select
import socket
import struct
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from ringfold import _native
from ringfold.transport.segments import NO_OFFER, Offer
from ringfold.transport.stepping import Steps
from ringfold_protos.protocol.messages import PROTOCOL, Protection

MAGIC = b"ringfold" + PROTOCOL.to_bytes(2, "little")
NONCE_BYTES = 16
PROOF_BYTES = 32
OVER_TCP, OVER_SHARED_MEMORY = b"t", b"s"

_REQUEST = struct.Struct(f"<{len(MAGIC)}s B? 32sIQQq iiQ16s {NONCE_BYTES}s")
REQUEST_BYTES = _REQUEST.size

MESSAGE_EPOCH = 0
"""Marks the links of `send` and `recv`, which outlive epochs. Their sender dials."""
MEASUREMENT_EPOCH = 2**32 - 1
"""Marks the connections on which bandwidth is measured."""


@dataclass(frozen=True)
class LinkName:
    run_id: str
    epoch: int
    dialer: int
    acceptor: int
    channel: int


@dataclass(frozen=True)
class Request:
    name: LinkName
    protection: Protection = Protection.NONE
    is_dialled_back: bool = False
    """Whether the two members that `name` gives have swapped their parts in this handshake."""
    offer: Offer | None = None

    @property
    def addressee(self) -> int:
        return self.name.dialer if self.is_dialled_back else self.name.acceptor

    def with_nonce(self) -> bytes:
        run_id, *rest = astuple(self.name)
        flags, offer = (self.protection, self.is_dialled_back), astuple(self.offer or NO_OFFER)
        nonce = secrets.token_bytes(NONCE_BYTES)
        return _REQUEST.pack(MAGIC, *flags, run_id.encode(), *rest, *offer, nonce)

    @classmethod
    def parse(cls, data: bytes) -> "Request":
        _, protection, is_dialled_back, run_id, *numbers, _ = _REQUEST.unpack(data)
        if protection > max(Protection):
            raise ConnectionError("an unknown protection")
        name, offer = LinkName(run_id.decode("latin-1"), *numbers[:4]), Offer(*numbers[4:])
        offered = None if offer == NO_OFFER else offer
        return cls(name, Protection(protection), is_dialled_back, offered)


@dataclass(frozen=True)
class Connection:
    socket: socket.socket
    protection: Protection
    tls: _native.TlsStream | None = None
    segment: int | None = None
    """A descriptor, if the link's bytes go through shared memory."""

    @contextlib.contextmanager
    def native_end(self, shape: _native.SegmentShape, *, dials: bool) -> Iterator[_native.LinkEnd]:
        """Make the link within this block. After it, the segment's descriptor is closed."""
        descriptor = self.socket.fileno()
        if self.segment is not None:
            try:
                yield _native.LinkEnd.shared(descriptor, self.segment, shape, dials)
            finally:
                os.close(self.segment)
        elif self.tls is not None:
            yield _native.LinkEnd.encrypted(self.tls)
        elif self.protection is Protection.CHECKSUMS:
            yield _native.LinkEnd.checked(descriptor)
        else:
            yield _native.LinkEnd.plain(descriptor)

    def close(self) -> None:
        self.socket.close()
        if self.segment is not None:
            os.close(self.segment)


def proof(secret: bytes, role: bytes, request: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, role + request + nonce, "sha256")


def start_tls(
    connection: socket.socket, secret: bytes, request: bytes, nonce: bytes, *, dials: bool
) -> Steps[_native.TlsStream]:
    try:
        key = proof(secret, b"tls key", request, nonce)
        stream = _native.TlsStream(connection.fileno(), key, dials)
        while not stream.shake_hands():
            yield connection, select.POLLIN
    except RuntimeError as error:
        raise ConnectionResetError(errno.EPROTO, f"the TLS handshake failed: {error}") from None
    return stream


def read(connection: socket.socket, size: int) -> Steps[bytes]:
    data = b""
    while len(data) < size:
        try:
            if not (part := connection.recv(size - len(data))):
                raise ConnectionResetError(errno.ECONNRESET, "the peer hung up")
            data += part
        except BlockingIOError:
            yield connection, select.POLLIN
    return data
