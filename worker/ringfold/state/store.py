"""Files in a folder, a mounted bucket or under a URL, through the few calls that all of them have.

Nothing is renamed, locked, appended to or given a mode.
"""

import contextlib
import errno
import io
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import IO

from ringfold.values.dtypes import Array, bytes_of

Location = str | os.PathLike[str]
Chunk = bytes | memoryview

CHUNK_BYTES = 8 << 20
# S3 takes an object in at most 10,000 parts.
_LEAST_PART_BYTES, _MOST_PARTS = 32 << 20, 5000
# One flush of a whole large file would take so long that its writer would seem to hang.
_FLUSHED_AT_ONCE_BYTES = 256 << 20
_LASTING = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS


class StoreError(OSError):
    """Stands for whatever a client has raised."""

    def __init__(self, message: str, *, is_lasting: bool = False) -> None:
        super().__init__(message)
        self.is_lasting = is_lasting
        """Whether the store has refused, as when it is full. An outage may end by itself."""


class NoSuchFile(StoreError):
    pass


class Store:
    """Any thread may use it."""

    def __init__(self, location: Location) -> None:
        import fsspec  # It takes a while, and many jobs have no checkpoints.

        text = os.fspath(location)
        if re.match(r"\w[\w+.-]*:/(?!/)", text):
            raise ValueError(
                f"checkpoints={text!r:.80} looks like a URL that has lost a slash, as it does in a "
                "pathlib.Path. Pass a URL as a string"
            )
        if not re.match(r"\w[\w+.:-]*://", text):
            self._root = self.url = os.path.abspath(os.path.expanduser(text))
            self._fs = fsspec.filesystem("file")
            return
        self.url = re.sub(r"(?<=://)[^/]*:[^/]*@", "", text).rstrip("/")  # It may hold a password.
        try:
            self._fs, self._root = fsspec.url_to_fs(text)
        except ImportError as error:
            raise ImportError(
                f"checkpoints at {self.url} need a client: {error}. Ringfold's extras s3, gcs and "
                "azure install the usual ones"
            ) from None

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}"

    def names(self) -> set[str]:
        with self._translating(f"listing {self.url}"), contextlib.suppress(FileNotFoundError):
            self._fs.invalidate_cache()
            paths = self._fs.ls(self._root, detail=False)
            return {posixpath.basename(path.rstrip("/")) for path in paths}
        return set()

    def size(self, name: str) -> int:
        with self._translating(f"reading {self.url_of(name)}"):
            return int(self._fs.size(self._path(name)))

    def read(self, name: str, start: int, count: int) -> bytes:
        with self._translating(f"reading {self.url_of(name)}"):
            return bytes(self._fs.cat_file(self._path(name), start=start, end=start + count))

    def holds(self, name: str, text: str) -> bool:
        """Whether `put` wrote that text, or was killed before it could write any."""
        data = text.encode()
        return not self.size(name) or self.read(name, 0, len(data) + 1) == data

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator["Reader"]:
        with self._translating(f"reading {self.url_of(name)}"):
            file = self._fs.open(self._path(name), "rb", block_size=CHUNK_BYTES)
        with file:
            yield Reader(self, name, file)

    def put(self, name: str, data: bytes) -> None:
        """For a small file. It makes the folder if need be, but never a bucket."""
        with self._translating(f"writing {self.url_of(name)}"):
            try:
                self._fs.pipe_file(self._path(name), data)
            except FileNotFoundError:
                if not self._fs.exists(self._root.partition("/")[0] or "/"):
                    raise
                self._fs.makedirs(self._root, exist_ok=True)
                self._fs.pipe_file(self._path(name), data)

    def write(self, name: str, size: int, chunks: Iterable[Chunk]) -> None:
        """The file is stored for good when this returns. After an error, a part may be left."""
        part_bytes, unflushed = max(_LEAST_PART_BYTES, size // _MOST_PARTS), 0
        with (
            self._translating(f"writing {self.url_of(name)}"),
            self._fs.open(self._path(name), "wb", block_size=part_bytes) as file,
        ):
            for chunk in chunks:
                if (unflushed := unflushed + file.write(chunk)) >= _FLUSHED_AT_ONCE_BYTES:
                    _flush(file)
                    unflushed = 0
            _flush(file)

    def remove(self, name: str) -> None:
        with (
            self._translating(f"removing {self.url_of(name)}"),
            contextlib.suppress(FileNotFoundError),
        ):
            self._fs.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name)

    @contextlib.contextmanager
    def _translating(self, doing: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            is_absent = isinstance(error, FileNotFoundError | IsADirectoryError)
            is_refused = isinstance(error, PermissionError | NotADirectoryError)
            is_lasting = is_absent or is_refused or getattr(error, "errno", None) in _LASTING
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            kind = NoSuchFile if is_absent else StoreError
            raise kind(f"{doing} failed: {cause}", is_lasting=is_lasting) from error


class Reader:
    def __init__(self, store: Store, name: str, file: io.BufferedIOBase) -> None:
        self._store, self._name, self._file = store, name, file

    def fill(self, array: Array, start: int) -> None:
        """In chunks, since a client keeps a copy of what it is asked for."""
        memory = bytes_of(array).data
        with self._store._translating(f"reading {self._store.url_of(self._name)}"):
            self._file.seek(start)
            for at in range(0, len(memory), CHUNK_BYTES):
                self._file.readinto(memory[at : at + CHUNK_BYTES])


def _flush(file: IO[bytes]) -> None:
    """An upload has no descriptor, and is stored once it is closed."""
    with contextlib.suppress(io.UnsupportedOperation):
        descriptor = file.fileno()
        file.flush()
        os.fsync(descriptor)
