"""What Ringfold keeps for a user of this host, such as the token that serves when none is given."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from ringfold.process import environment
from ringfold.process.environment import SettingError

_TOKEN_NAME = "token"
_OTHERS = 0o077


def state_folder() -> Path:
    return (
        environment.path("XDG_STATE_HOME") or environment.expanded("~/.local/state")
    ) / "ringfold"


def private_folder() -> Path:
    """The state folder, except for a user who has no home to write in, as in many containers."""
    folder = state_folder()
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    if folder.is_absolute() and (
        os.access(nearest, os.W_OK) or os.path.exists(folder / _TOKEN_NAME)
    ):
        return folder
    return Path(f"/tmp/ringfold-{os.geteuid()}")


def own_token() -> str | None:
    """None until a coordinator of this user's has made it."""
    file = private_folder() / _TOKEN_NAME
    return environment.read_token(_checked(file)) if os.path.exists(file) else None


def own_token_file() -> Path:
    """Makes it on first use. Processes that do so at once, on any host, all get the same."""
    file = private_folder() / _TOKEN_NAME
    try:
        if not os.path.exists(file):
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, file)
        return _checked(file)
    except OSError as error:
        raise SettingError(
            f"no token is given, and none can be made in {str(file)!r}: {error.strerror}. "
            "Set RINGFOLD_TOKEN or RINGFOLD_TOKEN_FILE"
        ) from None


def _checked(file: Path) -> Path:
    status = file.stat()
    if status.st_uid != os.geteuid():
        raise SettingError(
            f"the token file {str(file)!r} belongs to another user. Remove it, or set "
            "RINGFOLD_TOKEN or RINGFOLD_TOKEN_FILE"
        )
    if status.st_mode & _OTHERS and file.resolve().parent.stat().st_mode & _OTHERS:
        raise SettingError(
            f"the token file {str(file)!r} is open to other users. Remove it, so that a new token "
            "is made, or give it the mode 600"
        )
    return file
