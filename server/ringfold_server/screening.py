"""Reads a worker's message, and bounds whatever the coordinator would keep of it.

A `Hello` is judged by `runs.admission`, whose refusals reach the worker's user.
"""

import math
from dataclasses import replace

from google.protobuf.message import DecodeError

from ringfold_protos import limits
from ringfold_protos.protocol import wire
from ringfold_protos.protocol.messages import (
    SIGNATURE_BYTES,
    Awaiting,
    Join,
    Progress,
    Report,
    WorkerMessage,
)
from ringfold_protos.text import clipped

_LONGEST_PROBLEM = 500


class Malformed(Exception):
    """No Ringfold worker sends such a message. The text goes to its sender."""


def read_message(data: bytes) -> WorkerMessage:
    try:
        message = wire.decode_from_worker(data)
    except (DecodeError, ValueError):
        raise Malformed("a message is not a valid WorkerMessage") from None
    if isinstance(message, Progress):
        times = message.call_seconds, message.stalled_seconds, message.waited_seconds
        if not all(0 <= seconds < math.inf for seconds in times):
            raise Malformed("a Progress holds a time that is negative or not finite")
        return replace(message, label=clipped(message.label, limits.MAX_NAME_LENGTH))
    if isinstance(message, Report | Join) and len(message.signature) > SIGNATURE_BYTES:
        raise Malformed(f"a signature is longer than {SIGNATURE_BYTES} bytes")
    if isinstance(message, Report) and len(message.unreachable) > limits.MAX_WORKERS:
        raise Malformed(f"a Report names more than the limit of {limits.MAX_WORKERS} workers")
    if isinstance(message, Awaiting) and len(message.peers) > limits.MAX_WORKERS:
        raise Malformed(f"an Awaiting names more than the limit of {limits.MAX_WORKERS} workers")
    if isinstance(message, Report):
        return replace(message, problem=clipped(message.problem, _LONGEST_PROBLEM))
    return message
