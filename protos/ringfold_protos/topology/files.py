"""Topology files."""

import os

from ringfold_protos.errors import TopologyError

MAX_FILE_BYTES = 64 * 2**20


def read_serialized(path: str | os.PathLike[str]) -> bytes:
    """The serialized TopologyProto that a file holds."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TopologyError(f"cannot read the file: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise TopologyError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return content
