"""How two workers open a link, each proving that it knows the run's secret.

    dialer -> request: the link's name, a nonce, and perhaps a segment of shared memory
    acceptor -> challenge: its own nonce, and its proof
    dialer -> its proof
    acceptor -> one byte: whether the link uses the segment

A proof is an HMAC of the role, the request and both nonces, so none is good for a second use.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from ringfold.transport.segments import NO_OFFER, Offer
from ringfold_protos.protocol.messages import PROTOCOL

MAGIC = b"ringfold" + PROTOCOL.to_bytes(2, "little")
NONCE_BYTES = 16
PROOF_BYTES = 32
OVER_TCP, OVER_SHARED_MEMORY = b"t", b"s"

_REQUEST = struct.Struct(f"<{len(MAGIC)}s 32sIQQq iiQ16s {NONCE_BYTES}s")
REQUEST_BYTES = _REQUEST.size

MESSAGE_EPOCH = 0
"""Marks the links of `send` and `recv`, which outlive epochs. Their sender dials."""


@dataclass(frozen=True)
class LinkName:
    run_id: str
    epoch: int
    dialer: int
    acceptor: int
    channel: int


@dataclass(frozen=True)
class Connection:
    socket: socket.socket
    segment: int | None = None
    """A descriptor, if the link's bytes go through shared memory."""

    @contextlib.contextmanager
    def lending_segment(self) -> Iterator[None]:
        """For mapping the segment, after which its descriptor is no longer needed."""
        try:
            yield
        finally:
            if self.segment is not None:
                os.close(self.segment)

    def close(self) -> None:
        self.socket.close()
        if self.segment is not None:
            os.close(self.segment)


def request(name: LinkName, offer: Offer | None) -> bytes:
    run_id, *rest = astuple(name)
    nonce = secrets.token_bytes(NONCE_BYTES)
    return _REQUEST.pack(MAGIC, run_id.encode(), *rest, *astuple(offer or NO_OFFER), nonce)


def read_request(data: bytes) -> tuple[LinkName, Offer | None]:
    _, run_id, epoch, dialer, acceptor, channel, *offered, _ = _REQUEST.unpack(data)
    offer = Offer(*offered)
    name = LinkName(run_id.decode("latin-1"), epoch, dialer, acceptor, channel)
    return name, None if offer == NO_OFFER else offer


def proof(secret: bytes, role: bytes, request: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, role + request + nonce, "sha256")
