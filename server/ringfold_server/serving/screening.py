"""Reads a worker's message, and bounds whatever the coordinator would keep of it.

A `Hello` is judged by `jobs.admission`, whose refusals reach the worker's user.
"""

import math
from dataclasses import replace

from google.protobuf.message import DecodeError

from ringfold_protos import limits
from ringfold_protos.protocol import wire
from ringfold_protos.protocol.messages import (
    SIGNATURE_BYTES,
    Awaiting,
    DialBack,
    DialBackFailed,
    Join,
    Measured,
    Probed,
    Progress,
    Report,
    Training,
    WorkerMessage,
)
from ringfold_protos.text import clipped

_LONGEST_PROBLEM = 500
_RUN_ID_LENGTH = 32


class Malformed(Exception):
    """No Ringfold worker sends such a message. The text goes to its sender."""


def read_message(data: bytes) -> WorkerMessage:
    try:
        message = wire.decode_from_worker(data)
    except (DecodeError, ValueError):
        raise Malformed("a message is not a valid WorkerMessage") from None
    if isinstance(message, Progress):
        times = message.call_seconds, message.stalled_seconds, message.waited_seconds
        training = message.training or Training()
        figures = training.checkpoint_age_seconds or 0, training.merge_waiting_share or 0
        _check_figures(message, *times, *figures)
        return replace(message, label=clipped(message.label, limits.MAX_NAME_LENGTH))
    if isinstance(message, Probed | Measured):
        _check_figures(message, message.round_trip_seconds)
    if isinstance(message, Measured):
        _check_figures(message, message.bytes_per_second)
    if isinstance(message, DialBack | DialBackFailed) and len(message.run_id) > _RUN_ID_LENGTH:
        raise Malformed(f"a run's id is longer than {_RUN_ID_LENGTH} characters")
    if isinstance(message, DialBack):
        _check_figures(message, message.timeout_seconds)
    if isinstance(message, DialBackFailed):
        return replace(message, reason=clipped(message.reason, _LONGEST_PROBLEM))
    if isinstance(message, Report | Join) and len(message.signature) > SIGNATURE_BYTES:
        raise Malformed(f"a signature is longer than {SIGNATURE_BYTES} bytes")
    if isinstance(message, Report) and len(message.unreachable) > limits.MAX_WORKERS:
        raise Malformed(f"a Report names more than the limit of {limits.MAX_WORKERS} workers")
    if isinstance(message, Awaiting) and len(message.peers) > limits.MAX_WORKERS:
        raise Malformed(f"an Awaiting names more than the limit of {limits.MAX_WORKERS} workers")
    if isinstance(message, Report):
        return replace(message, problem=clipped(message.problem, _LONGEST_PROBLEM))
    return message


def _check_figures(message: WorkerMessage, *figures: float) -> None:
    if not all(0 <= figure < math.inf for figure in figures):
        raise Malformed(f"a {type(message).__name__} holds a figure that is negative or not finite")
