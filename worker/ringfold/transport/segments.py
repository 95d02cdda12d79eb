"""Shared memory for a link between two workers of one host.

A segment is a sealed memfd, which the peer opens through /proc. It has no name, so it is gone
with its last user, even after `kill -9`. Its pages are reserved up front and it cannot shrink,
so touching it never raises SIGBUS. Whenever one cannot be had, the link stays on TCP.
"""

import ctypes
import fcntl
import os
import secrets
from dataclasses import dataclass

_NAME = "ringfold-link"
# Pythons that are built for an old glibc, such as conda's, lack these.
_memfd_create = ctypes.CDLL(None).memfd_create
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4
_TOKEN_BYTES = 16


@dataclass(frozen=True)
class Offer:
    pid: int
    descriptor: int
    size: int
    token: bytes
    """Also at the start of the segment, which proves that the peer opened this very one."""


NO_OFFER = Offer(0, 0, 0, bytes(_TOKEN_BYTES))


def create(size: int) -> Offer | None:
    """The caller owns the offer's descriptor."""
    descriptor = _memfd_create(_NAME.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        return None
    token = secrets.token_bytes(_TOKEN_BYTES)
    try:
        os.posix_fallocate(descriptor, 0, size)
        os.pwrite(descriptor, token, 0)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        return None
    return Offer(os.getpid(), descriptor, size, token)


def accept(offer: Offer) -> int | None:
    """A descriptor of the offered segment, if this process can really share it."""
    path = f"/proc/{offer.pid}/fd/{offer.descriptor}"
    try:
        if not os.readlink(path).startswith(f"/memfd:{_NAME}"):
            return None
        descriptor = os.open(path, os.O_RDWR | os.O_CLOEXEC)
    except OSError:
        return None
    is_whole = os.fstat(descriptor).st_size == offer.size
    if is_whole and os.pread(descriptor, _TOKEN_BYTES, 0) == offer.token:
        return descriptor
    os.close(descriptor)
    return None
