"""Keeps a forked child, such as a DataLoader's, from holding its parent's connections.

A socket stays open while any process has it, so a child that kept one would hide its parent's
death from the other workers.
"""

import os
import socket
import weakref
from typing import Protocol, TypeVar


class Disownable(Protocol):
    def disown(self) -> None:
        """Runs in the child, where other threads are gone and their locks may stay held."""


T = TypeVar("T", bound=socket.socket | Disownable)

_parents_own: weakref.WeakSet[socket.socket | Disownable] = weakref.WeakSet()


def kept_from_children(resource: T) -> T:
    _parents_own.add(resource)
    return resource


def _after_fork_in_child() -> None:
    resources = list(_parents_own)
    _parents_own.clear()
    for resource in resources:
        if isinstance(resource, socket.socket):
            resource.close()
        else:
            resource.disown()


def cut_connections_to(peers: set[tuple[str, int]]) -> None:
    """For gRPC's sockets, which it does not expose. Their descriptors stay valid, on /dev/null."""
    null = os.open(os.devnull, os.O_RDWR)
    # With a default timeout, wrapping a descriptor sets O_NONBLOCK, which the parent would share.
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            borrowed = socket.socket(fileno=descriptor)
        except OSError:
            continue
        try:
            peer = borrowed.getpeername()
            if isinstance(peer, tuple) and (str(peer[0]).removeprefix("::ffff:"), peer[1]) in peers:
                os.dup2(null, descriptor, inheritable=False)
        except OSError:
            pass  # It is not connected.
        finally:
            borrowed.detach()
    socket.setdefaulttimeout(default_timeout)
    os.close(null)


os.register_at_fork(after_in_child=_after_fork_in_child)
