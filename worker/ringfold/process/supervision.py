"""What an operator's commands mean for this process, and for the `ringfold run` that started it.

An exit status cannot tell the launcher that an operator wants no replacement. So the launcher
names a file for each worker, in which the worker leaves a note.
"""

import contextlib
import signal
import threading
from pathlib import Path

from ringfold.process import environment

VARIABLE = "_RINGFOLD_LAUNCHER_NOTE"
DRAINED = "drained"
STOPPED = "stopped"


def give_notice() -> None:
    """A drain does to a process what a scheduler's preemption does."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def tell_launcher(note: str) -> None:
    if file := environment.path(VARIABLE):
        with contextlib.suppress(OSError):  # A container may hide the launcher's folder.
            file.write_text(note)


def read_note(file: Path) -> str:
    return file.read_text() if file.exists() else ""
