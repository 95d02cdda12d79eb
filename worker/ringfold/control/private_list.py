"""Where a user's commands find that user's private coordinators.

Each coordinator keeps a file with its address and its token, and holds a lock on it for as long as
it lives. A home may be shared, so a file also says which host it is of.
"""

import contextlib
import fcntl
import json
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ringfold.process import user_files
from ringfold.process.environment import SettingError
from ringfold.transport import routes
from ringfold_protos.address import Address

logger = logging.getLogger("ringfold")


@dataclass(frozen=True)
class Entry:
    address: str
    token: str = field(repr=False)
    starter_pid: int
    host: str


@contextlib.contextmanager
def listed(address: Address, token: str) -> Iterator[None]:
    """A job needs no entry, so it also runs where none can be written."""
    entry = Entry(str(address), token, os.getppid(), routes.host_identity())
    with contextlib.ExitStack() as held:
        try:
            user_files.make_private_folder()
            _folder().mkdir(mode=0o700, exist_ok=True)
            entries()  # It removes the files of coordinators that were killed.
            file = held.enter_context(
                tempfile.NamedTemporaryFile("w", dir=_folder(), prefix=_prefix())
            )
            fcntl.flock(file, fcntl.LOCK_EX)
            print(json.dumps(asdict(entry)), file=file, flush=True)
        except (OSError, SettingError) as error:
            logger.info("commands will not find this coordinator: %s", error)
        yield


def entries() -> list[Entry]:
    """The live ones that this host can reach."""
    found = []
    with contextlib.suppress(OSError):
        for path in sorted(_folder().iterdir()):
            # A file that cannot be parsed is still being written.
            with contextlib.suppress(OSError, ValueError, TypeError):
                if path.name.startswith(_prefix()) and (entry := _read_if_live(path)):
                    found.append(entry)
    here = routes.host_identity()
    return [entry for entry in found if entry.host == here]


def _read_if_live(path: Path) -> Entry | None:
    if path.lstat().st_uid != os.geteuid():
        return None
    with path.open() as file:
        entry = Entry(**json.load(file))
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return entry
    path.unlink()
    return None


def _folder() -> Path:
    return user_files.private_folder() / "private"


def _prefix() -> str:
    """Some network file systems show a lock only on its own host, so each host judges its own."""
    return f"{socket.gethostname()}@"
