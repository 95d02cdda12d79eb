"""Threads for work that may block, and so must stay off the threads that move messages.

Such work can wait for other such work, so none ever queues: a thread starts whenever none is idle.
`ThreadPoolExecutor` is no use here, since it refuses work once the main thread has ended.
"""

import os
import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 2.0

_Inbox = queue.SimpleQueue[Callable[[], object]]

_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def run_in_background(work: Callable[[], object]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=[inbox], name="ringfold-work", daemon=True).start()
    inbox.put(work)


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            work = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            try:
                _idle.remove(inbox)
            except ValueError:
                continue  # Somebody has just taken it, and work is on its way.
            return
        work()
        del work
        _idle.append(inbox)
