"""A private coordinator, for a job that runs on this machine alone."""

import contextlib
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator

from ringfold.cli.launch.child import Child
from ringfold.settings import Network
from ringfold_protos.address import Address
from ringfold_protos.errors import RingfoldError


@contextlib.contextmanager
def local_coordinator() -> Iterator[tuple[Address, Network]]:
    """Yields its address and its token. It listens on loopback, and its state is temporary."""
    token = secrets.token_urlsafe(32)
    with tempfile.TemporaryDirectory(prefix="ringfold-") as state_dir:
        options = ["--listen", "127.0.0.1:0", "--state-dir", state_dir, "--quiet"]
        command = [sys.executable, "-P", "-m", "ringfold", "coordinator", *options]
        child = Child(command, os.environ | {"RINGFOLD_TOKEN": token})
        try:
            assert child.process.stdout is not None and child.process.stderr is not None
            greeting = child.process.stdout.readline().decode()
            if not greeting.startswith("listening on "):
                reason = child.process.stderr.read().decode(errors="replace").strip()
                raise RingfoldError(f"the coordinator did not start: {reason}")
            child.relay_output("[coordinator] ")
            yield Address.parse(greeting.removeprefix("listening on ")), Network(token=token)
        finally:
            child.finish()
