"""A checkpoint's format, which docs/training.md gives. Later releases must open every version."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.numpy
import xxhash

from ringfold.state import version_1
from ringfold.values.dtypes import Array, bytes_of, dtype_named

FORMAT = "ringfold checkpoint"
VERSION = 2

# Any other dtype is stored as its bytes.
_STORED_AS_THEY_ARE = {
    *("bool", "bfloat16", "float16", "float32", "float64"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}


class Damaged(Exception):
    """The file is not what was written."""


def write(path: Path, lines: Sequence[str], manifest: bytes, arrays: Mapping[str, Array]) -> None:
    """It is on the disk when this returns."""
    contents = json.dumps({"lines": lines, "names": list(arrays), "manifest": manifest.decode()})
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "contents": contents,
        "xxh3_128": _digest(contents, list(arrays.values())),
    }
    stored = {
        name: array if array.dtype.name in _STORED_AS_THEY_ARE else bytes_of(array)
        for name, array in arrays.items()
    }
    try:
        safetensors.numpy.save_file(stored, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    # The library makes a private file. This one may be read by whoever may read its folder.
    path.chmod(path.parent.stat().st_mode & 0o666)
    flush(path)


def read(path: Path, lines: Sequence[str], allocate: Callable[[bytes], list[Array]]) -> list[Array]:
    """Raises `Damaged`, or `ValueError` for a whole file that this job cannot use."""
    dtype_named("bfloat16")  # NumPy knows it by name only once its package has been imported.
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata["format"] == FORMAT and int(metadata["version"]) > VERSION:
                raise _Unusable(f"has version {metadata['version']}: upgrade Ringfold")
            contents = json.loads(metadata["contents"])
            _check_fit(contents["lines"], lines)
            manifest = contents["manifest"].encode()
            arrays = allocate(
                version_1.upgraded(manifest) if metadata["version"] == "1" else manifest
            )
            for name, array in zip(contents["names"], arrays, strict=True):
                bytes_of(array)[:] = bytes_of(file.get_tensor(name))
            is_whole = _digest(metadata["contents"], arrays) == metadata["xxh3_128"]
    except _Unusable as problem:
        raise ValueError(f"the checkpoint {path} {problem}") from None
    except (safetensors.SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise Damaged(f"{type(error).__name__}: {error}") from error
    if not is_whole:
        raise Damaged("its digest is wrong")
    return arrays


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Unusable(Exception):
    pass


def _check_fit(stored: Sequence[str], own: Sequence[str]) -> None:
    for theirs, mine in zip([*stored, "nothing more"], [*own, "nothing more"], strict=False):
        if theirs != mine:
            raise _Unusable(f"has {theirs}, where this job has {mine}: use another folder")


def _digest(contents: str, arrays: Sequence[Array]) -> str:
    digest = xxhash.xxh3_128(contents.encode())
    for array in arrays:
        digest.update(bytes_of(array).data)
    return digest.hexdigest()
