"""Starts a coordinator for one job: a process with a fresh token and no lasting state.

The two share a socket pair. The coordinator sends one line of JSON on it, with its address or its
error. If it belongs to its starter, it also stops when that socket closes, even after `kill -9`.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, field

from ringfold.process.settings import Network
from ringfold_protos.address import Address
from ringfold_protos.errors import RingfoldError

_STOP_SECONDS = 5.0


def network_with(token: str) -> Network:
    """For a private coordinator, which no authority in RINGFOLD_TLS_CA has heard of."""
    return Network(token=token, tls_ca="")


@dataclass(frozen=True)
class PrivateCoordinator:
    address: Address
    token: str = field(repr=False)
    process: subprocess.Popen[bytes]
    _lifeline: socket.socket

    @classmethod
    def start(
        cls,
        host: str = "127.0.0.1",
        *,
        token: str | None = None,
        one_run_within: float | None = None,
        log: int | None = None,
    ) -> "PrivateCoordinator":
        """With `one_run_within` it outlives its starter, and stops once its workers have come and
        gone, or if none comes within those seconds. `log` is its stderr, as `Popen` takes it."""
        token = token or secrets.token_urlsafe(32)
        mine, theirs = socket.socketpair()
        mine.settimeout(None)  # Starting may take longer than the program's default timeout.
        with theirs:
            options = [f"--listen={Address(host, 0)}", f"--starter={theirs.fileno()}", "--quiet"]
            options += [f"--one-run-within={one_run_within}"] if one_run_within else []
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ringfold", "coordinator", *options],
                env=os.environ | {"RINGFOLD_TOKEN": token},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        with mine.makefile() as lines:
            answer = json.loads(lines.readline() or "{}")
        if "address" not in answer:
            mine.close()
            reason = answer.get("error") or f"it exited with status {process.wait()}"
            process.communicate()
            raise RingfoldError(f"the job's own coordinator did not start: {reason}")
        if one_run_within:
            mine.close()
            threading.Thread(target=process.wait, name="ringfold-reaper", daemon=True).start()
        return cls(Address.parse(answer["address"]), token, process, mine)

    @property
    def network(self) -> Network:
        return network_with(self.token)

    def close(self) -> None:
        self._lifeline.close()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Starter:
    """The coordinator's end of the socket pair."""

    def __init__(self, descriptor: int, *, owns_coordinator: bool) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.settimeout(None)
        self._owns_coordinator = owns_coordinator

    def report_listening(self, address: Address) -> None:
        self._send(address=str(address))
        if self._owns_coordinator:
            threading.Thread(target=self._stop_with_starter, daemon=True).start()

    def report_failure(self, error: RingfoldError) -> None:
        self._send(error=str(error))

    def _send(self, **answer: str) -> None:
        self._socket.sendall(json.dumps(answer).encode() + b"\n")

    def _stop_with_starter(self) -> None:
        self._socket.recv(1)
        os.kill(os.getpid(), signal.SIGTERM)
