"""What a worker tells the `ringfold run` that started it, beyond its exit status.

The launcher names a file for each worker, in which the worker keeps a note. Unlike the
coordinator's status, that can be read while the coordinator is down or a token is being rotated.
"""

import contextlib
import json
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

from ringfold.process import environment

VARIABLE = "_RINGFOLD_LAUNCHER_NOTE"


@dataclass(frozen=True)
class Note:
    job: str | None = None
    name: str | None = None
    min_workers: int | None = None
    """These three are set once the worker is in an elastic run. Its script may choose them."""
    was_drained: bool = False
    was_stopped: bool = False
    has_trained: bool = False
    """Its script is past its `Elastic`, and no other worker makes up for what fails there."""
    has_lost_steps: bool = False
    """A replacement would start from before them, and the job would seem to be well."""


def is_supervised() -> bool:
    return environment.text(VARIABLE) is not None


def give_notice() -> None:
    """A drain does to a process what a scheduler's preemption does."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def end_in_one_line(cause: str) -> None:
    """An operator's stop is no bug, so its error needs no traceback if nobody catches it."""

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if cause in str(error):
            print("ringfold:", cause, *getattr(error, "__notes__", ()), file=sys.stderr)
        else:
            earlier(kind, error, trace)

    earlier, sys.excepthook = sys.excepthook, hook


def tell_launcher(**news: Any) -> None:
    """Takes fields of `Note`. Each call appends a line, so threads need no lock."""
    if path := environment.path(VARIABLE):
        with contextlib.suppress(OSError):  # A container may hide the launcher's folder.
            path.parent.mkdir(mode=0o700, exist_ok=True)  # A cleaner of /tmp may have removed it.
            with path.open("a") as file:
                file.write(json.dumps(news) + "\n")


def read_note(path: Path) -> Note:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return Note(**{key: value for line in lines for key, value in json.loads(line).items()})
