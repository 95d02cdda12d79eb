"""What tests need of a group that its public face does not show."""

import contextlib
import gc
import os
from pathlib import Path

from ringfold.api.group import attachment_of


def resources(_=None):
    """This process's descriptors, threads and segments of shared memory."""
    gc.collect()
    counts = (len(os.listdir(f"/proc/self/{folder}")) for folder in ("fd", "task"))
    return *counts, Path("/proc/self/maps").read_text().count("ringfold-link")


def native_queue(group):
    return attachment_of(group).dispatcher.queue.native


def bytes_sent(group):
    return native_queue(group).pump.bytes_sent


def engine_of(group):
    return attachment_of(group).dispatcher.queue._engine


def sockets_of(group):
    """Those of its collectives' links, by key."""
    return engine_of(group).snapshot.links._sockets


def message_sockets_of(group):
    messages = attachment_of(group).dispatcher._messages
    with messages._lock:  # A link carries messages a moment before it is listed.
        return [each[-1] for each in messages.links.sockets.values()]


@contextlib.contextmanager
def statuses_taken_over(group):
    """Lists how native code had stopped, for each call that reaches the state machine."""
    engine, statuses = engine_of(group), []
    perform = engine.perform
    engine.perform = lambda call, status: statuses.append(status) or perform(call, status)
    try:
        yield statuses
    finally:
        del engine.perform
