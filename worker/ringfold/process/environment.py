"""The one place where a worker reads its environment. An empty variable counts as unset."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ringfold_protos.errors import AttachError
from ringfold_protos.limits import MAX_CREDENTIAL_FILE_BYTES, MAX_TOKEN_LENGTH
from ringfold_protos.text import decoded

T = TypeVar("T")


class SettingError(AttachError, ValueError):
    """An argument or a variable has a value that cannot be used."""


def text(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def integer(variable: str) -> int | None:
    return _parsed(variable, int, "an integer")


def number(variable: str) -> float | None:
    return _parsed(variable, float, "a number")


def integers(variable: str) -> list[int] | None:
    def parse(value: str) -> list[int]:
        return [int(item) for item in value.strip("[]").replace(",", " ").split()]

    return _parsed(variable, parse, "a list of integers, such as 0,1")


def switch(variable: str) -> bool | None:
    value = text(variable)
    if value not in (None, "0", "1"):
        raise SettingError(f"{variable} must be 0 or 1, not {value!r}")
    return None if value is None else value == "1"


def path(variable: str) -> Path | None:
    value = text(variable)
    return None if value is None else expanded(value)


def expanded(path: str | os.PathLike[str]) -> Path:
    """A shell leaves `~` alone in `--flag=~/x`, in quotes and in a file of variables."""
    return Path(os.path.expanduser(path))


def allows_direct_kernels() -> bool:
    return switch("RINGFOLD_DIRECT_KERNELS") is not False


def token() -> str | None:
    if given := text("RINGFOLD_TOKEN"):
        return checked_token(given, "RINGFOLD_TOKEN")
    return read_token(file) if (file := path("RINGFOLD_TOKEN_FILE")) else None


def token_in(content: bytes, source: str = "it") -> str:
    return checked_token(decoded(content).strip(), source)


def read_token(file: Path) -> str:
    source = f"the token file {str(file)!r}"
    try:
        with file.open("rb") as opened:
            return token_in(opened.read(MAX_CREDENTIAL_FILE_BYTES), source)
    except OSError as error:
        raise SettingError(f"{source} cannot be read: {error.strerror}") from None


def checked_token(token: str, source: str) -> str:
    """A token must fit a header. The error never repeats it."""
    if not re.fullmatch(rf"[ -~]{{1,{MAX_TOKEN_LENGTH}}}", token):
        raise SettingError(
            f"{source} must be one line of 1 to {MAX_TOKEN_LENGTH} printable ASCII characters"
        )
    return token


def _parsed(variable: str, parse: Callable[[str], T], expected: str) -> T | None:
    value = text(variable)
    try:
        return None if value is None else parse(value)
    except ValueError:
        raise SettingError(f"{variable} must be {expected}, not {value!r}") from None
