"""What Ringfold keeps for a user of this host, such as the token that serves when none is given."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from ringfold.process import environment
from ringfold.process.environment import SettingError

_TOKEN_NAME = "token"
_ANY_USE, _WRITING = 0o077, 0o022


class OwnToken(str):
    """A token that nobody has given for this coordinator, and that must not reach a stranger's."""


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


def own_token() -> OwnToken | None:
    """None until a coordinator of this user's has made it."""
    file = private_folder() / _TOKEN_NAME
    return OwnToken(environment.read_token(_checked(file))) if os.path.exists(file) else None


def own_token_file() -> Path:
    """Makes it on first use. Processes that do so at once, on any host, all get the same."""
    file = private_folder() / _TOKEN_NAME
    try:
        if not os.path.exists(file):
            make_private_folder()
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


def make_private_folder(inner: str = "") -> Path:
    """The private folder, or one that is `inner` to it."""
    for folder in (private_folder(), private_folder() / inner):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_is_own(folder, closed_to_others=_WRITING)
    return folder


def read_unless_others_can_write(file: Path) -> bytes:
    _check_is_own(file, closed_to_others=_WRITING)
    return file.read_bytes()


def _checked(file: Path) -> Path:
    """Whoever can write in the folder can replace the file later, and a coordinator follows it."""
    _check_is_own(file.parent, closed_to_others=_WRITING)
    is_hidden = not file.resolve().parent.stat().st_mode & _ANY_USE
    _check_is_own(file, closed_to_others=0 if is_hidden else _ANY_USE)
    return file


def _check_is_own(path: Path, *, closed_to_others: int) -> None:
    if {path.lstat().st_uid, path.stat().st_uid} != {os.geteuid()}:
        problem = "belongs to another user. Remove it"
    elif path.stat().st_mode & closed_to_others:
        problem = "is open to other users, so the token may have leaked. Remove it"
    else:
        return
    raise SettingError(
        f"{str(path)!r} should keep your own token private, but {problem}, or set RINGFOLD_TOKEN"
    )
