"""A child process that cannot be left behind, and whose output is marked line by line."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO, TextIO

from ringfold_protos.errors import RingfoldError

_PR_SET_PDEATHSIG = 1
_LONGEST_LINE_BYTES = 1 << 20
_OUTPUT_SECONDS = 1.0

_printing = threading.Lock()
_prctl = ctypes.CDLL(None).prctl


class Child:
    """It leads a process group, which is signalled as a whole. Start it from the main thread."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.status: int | None = None
        self._relays: list[threading.Thread] = []
        try:
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL.value),
            )
        except OSError as error:
            raise RingfoldError(f"cannot run {command[0]!r}: {error.strerror}") from None

    def relay_output(self, mark: str) -> None:
        assert self.process.stdout is not None and self.process.stderr is not None
        self._relays = [
            relay(self.process.stdout, sys.stdout, mark),
            relay(self.process.stderr, sys.stderr, mark),
        ]

    def has_exited(self) -> bool:
        # It is not reaped yet, so its process group's id cannot pass to a stranger.
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self.status is not None or os.waitid(os.P_PID, self.process.pid, flags) is not None

    def signal(self, number: int) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def finish(self) -> int:
        """Kills what remains of its group, and returns its status as a shell would."""
        if self.status is None:
            self.signal(signal.SIGKILL)
            code = self.process.wait()
            self.status = code if code >= 0 else 128 - code
            # A descendant that left the group may hold the pipes for ever. A slow reader may not.
            for thread in self._relays:
                thread.join(_OUTPUT_SECONDS)
                while thread.is_alive() and _printing.locked():
                    thread.join(_OUTPUT_SECONDS)
        return self.status


def relay(source: IO[bytes], target: TextIO, mark: str) -> threading.Thread:
    """Starts a thread that copies each line, with `mark` before it."""

    def copy_lines() -> None:
        with source:
            while line := source.readline(_LONGEST_LINE_BYTES):
                # With nobody reading, the child must still not block on its output.
                with _printing, contextlib.suppress(OSError, ValueError):
                    target.buffer.write(mark.encode() + line.removesuffix(b"\n") + b"\n")
                    target.buffer.flush()

    thread = threading.Thread(target=copy_lines, daemon=True)
    thread.start()
    return thread


def say(message: str) -> None:
    with _printing, contextlib.suppress(OSError):
        print(f"ringfold: {message}", file=sys.stderr, flush=True)
