"""Settings that are read again when their files change."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from ringfold_protos.errors import RingfoldError
from ringfold_protos.limits import MAX_CREDENTIAL_FILE_BYTES

logger = logging.getLogger("ringfold.coordinator")

T = TypeVar("T")

POLL_SECONDS = 1.0


class Watched(Generic[T]):
    """The last good `value` of some files. One thread at a time may `refresh` it.

    It polls their contents, which also follows a replaced file, a swapped symbolic link as in a
    Kubernetes Secret, and a file on NFS.
    """

    def __init__(self, kind: str, parse: Callable[..., T], *paths: Path) -> None:
        """`parse` takes the bytes of each file, and raises `RingfoldError` if they are wrong."""
        self.kind = kind
        self.problem = ""
        """Why the files as they now are cannot be used."""
        self._parse = parse
        self._paths = paths
        self._label = f"the {kind} {str(paths[0])!r}"
        # A pipe, as from a shell's <(...), can be read only once.
        self._can_change = all(map(os.path.isfile, paths))
        self._seen = self._judged = self._read()
        self.value = self._parsed(self._seen)

    def refresh(self) -> bool:
        """Returns whether there is a new value."""
        if not self._can_change:
            return False
        earlier, self._seen = self._seen, self._read()
        # What two polls agree on is no half-written file, nor a new certificate with its old key.
        if self._seen != earlier or self._seen == self._judged:
            return False
        self._judged = self._seen
        try:
            self.value, self.problem = self._parsed(self._seen), ""
        except Exception as error:  # Whatever is wrong with this version, the next must be read.
            self.problem = f"{error}. Its last good version stays in force"
            logger.error("%s", self.problem)
            return False
        logger.info("%s has been read again", self._label)
        return True

    def _read(self) -> tuple[bytes, ...] | str:
        """The contents, or why there are none."""
        contents = []
        for path in self._paths:
            # Opening a pipe that has taken the file's place would wait for ever.
            if self._can_change and os.path.exists(path) and not os.path.isfile(path):
                return "it is no longer a regular file"
            try:
                with path.open("rb") as file:
                    contents.append(file.read(MAX_CREDENTIAL_FILE_BYTES + 1))
            except OSError as error:
                return f"cannot read {str(path)!r}: {error.strerror}"
            if len(contents[-1]) > MAX_CREDENTIAL_FILE_BYTES:
                return f"it is over the limit of {MAX_CREDENTIAL_FILE_BYTES} bytes"
        return tuple(contents)

    def _parsed(self, contents: tuple[bytes, ...] | str) -> T:
        try:
            if isinstance(contents, str):
                raise RingfoldError(contents)
            return self._parse(*contents)
        except RingfoldError as error:
            raise RingfoldError(f"{self._label} cannot be used: {error}") from None
