"""A child process that cannot be left behind, and whose output is marked line by line."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO

from ringfold_protos.errors import RingfoldError

_PR_SET_PDEATHSIG = 1
_LONGEST_LINE_BYTES = 1 << 20
_OUTPUT_SECONDS = 1.0

_printing = threading.Lock()
_prctl = ctypes.CDLL(None).prctl


class Child:
    """It leads a process group, which is signalled as a whole. Start it from the main thread."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.blames_a_peer = False
        """Whether its output shows that another worker's loss is what made it fail."""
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
        for source, target in (
            (self.process.stdout, sys.stdout),
            (self.process.stderr, sys.stderr),
        ):
            arguments = (source, target.buffer, mark.encode())
            self._relays.append(threading.Thread(target=self._relay, args=arguments, daemon=True))
            self._relays[-1].start()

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
            for relay in self._relays:
                relay.join(_OUTPUT_SECONDS)
                while relay.is_alive() and _printing.locked():
                    relay.join(_OUTPUT_SECONDS)
        return self.status

    def _relay(self, source: IO[bytes], target: IO[bytes], mark: bytes) -> None:
        with source:
            while line := source.readline(_LONGEST_LINE_BYTES):
                self.blames_a_peer |= b"WorkerLostError" in line
                # With nobody reading, the child must still not block on its output.
                with _printing, contextlib.suppress(OSError, ValueError):
                    target.write(mark + line.removesuffix(b"\n") + b"\n")
                    target.flush()


def say(message: str) -> None:
    with _printing, contextlib.suppress(OSError):
        print(f"ringfold: {message}", file=sys.stderr, flush=True)
