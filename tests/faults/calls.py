"""Each worker contributes its own power of two, so a sum spells out who is in it."""

import contextlib
import ctypes
import os
import socket

import numpy as np

from ringfold.api.group import attachment_of
from tests.support.cluster import wait_until
from tests.support.internals import sockets_of


def own_bit(group):
    return 1 << int(attachment_of(group).settings.name[1:])


def roll_call(group, count=300_000):
    (total,) = set(group.all_reduce(np.full(count, own_bit(group))).tolist())
    return total


def break_links(group):
    for link in list(sockets_of(group).values()):
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)


def reset_connections(_=None):
    """As when a NAT forgets this process: every connection goes, the coordinator's included."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            borrowed = socket.socket(fileno=descriptor)
            try:
                if borrowed.family != socket.AF_UNIX and borrowed.getpeername():
                    borrowed.shutdown(socket.SHUT_RDWR)
            finally:
                borrowed.detach()


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def await_state(cluster, team, state):
    return wait_until(lambda: [j for j in cluster.coordinator.jobs(team.job) if j.state == state])[
        0
    ]


def assert_all(errors, kind, *words):
    for error in errors:
        assert isinstance(error, kind), repr(error)
        assert all(word in str(error) for word in words), str(error)
