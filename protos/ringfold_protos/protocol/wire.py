"""The edge where protobuf stops: dataclasses to and from messages with the same field names."""

import dataclasses
import enum
import functools
import re
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from ringfold_protos.protocol.messages import CoordinatorMessage, WorkerMessage
from ringfold_protos.v1 import coordinator_pb2

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_LONGEST_UNDEFLATED = 2048

# A message's field in its envelope is its class's name in snake case.
_FIELDS: dict[type, str] = {
    kind: re.sub(r"\B[A-Z]", r"_\g<0>", kind.__name__).lower()
    for kind in typing.get_args(WorkerMessage | CoordinatorMessage)
}
_BODIES = {field: kind for kind, field in _FIELDS.items()}


def encode(value: object, message_type: type[Message]) -> bytes:
    return to_message(value, message_type).SerializeToString()


def to_message(value: object, message_type: type[M]) -> M:
    return message_type(**_to_fields(value))


def decode(data: bytes, message_type: type[Message], kind: type[T]) -> T:
    return from_message(message_type.FromString(data), kind)


def from_message(message: Message, kind: type[T]) -> T:
    fields = {}
    for name, optional, convert in _readers(typing.cast(type, kind)):
        absent = optional and not message.HasField(name)
        fields[name] = None if absent else convert(getattr(message, name))
    return kind(**fields)


def encode_from_worker(body: WorkerMessage) -> bytes:
    return _wrap(body, coordinator_pb2.WorkerMessage)


def decode_from_worker(data: bytes) -> WorkerMessage:
    return typing.cast(WorkerMessage, _unwrap(coordinator_pb2.WorkerMessage.FromString(data)))


def encode_from_coordinator(body: CoordinatorMessage) -> bytes:
    data = _wrap(body, coordinator_pb2.CoordinatorMessage)
    if len(data) <= _LONGEST_UNDEFLATED:
        return data
    return coordinator_pb2.CoordinatorMessage(deflated=zlib.compress(data)).SerializeToString()


def decode_from_coordinator(data: bytes) -> CoordinatorMessage:
    envelope = coordinator_pb2.CoordinatorMessage.FromString(data)
    if envelope.deflated:
        envelope.ParseFromString(zlib.decompress(envelope.deflated))
    return typing.cast(CoordinatorMessage, _unwrap(envelope))


def _wrap(body: object, envelope: type[Message]) -> bytes:
    return envelope(**{_FIELDS[type(body)]: _to_fields(body)}).SerializeToString()


def _unwrap(envelope: Message) -> object:
    name = envelope.WhichOneof("body")
    if name is None:
        raise ValueError("the message has no body that this version knows")
    return from_message(getattr(envelope, name), _BODIES[name])


def _to_fields(value: Any) -> dict[str, Any]:
    plain, nested = _field_names(typing.cast(type, type(value)))
    fields = {name: getattr(value, name) for name in plain}
    for name in nested:
        if isinstance(inner := getattr(value, name), tuple):
            fields[name] = list(map(_to_fields, inner))
        elif inner is not None:
            fields[name] = _to_fields(inner)
    return fields


@functools.cache
def _field_names(kind: type) -> tuple[list[str], list[str]]:
    """Those that hold plain values, and those that hold dataclasses."""
    hints = typing.get_type_hints(kind)
    inner = {name: (*typing.get_args(hint), hint)[0] for name, hint in hints.items()}
    nested = [name for name in hints if dataclasses.is_dataclass(inner[name])]
    return [name for name in hints if name not in nested], nested


@functools.cache
def _readers(kind: type) -> list[tuple[str, bool, Callable[[Any], Any]]]:
    readers = []
    for name, hint in typing.get_type_hints(kind).items():
        optional = isinstance(hint, types.UnionType)
        readers.append((name, optional, _reader(typing.get_args(hint)[0] if optional else hint)))
    return readers


def _reader(hint: Any) -> Callable[[Any], Any]:
    if typing.get_origin(hint) is tuple:
        item = typing.get_args(hint)[0]
        if not dataclasses.is_dataclass(item):
            return tuple
        read_item = _reader(item)
        return lambda items: tuple(map(read_item, items))
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return functools.partial(from_message, kind=hint)
    return hint if issubclass(hint, enum.Enum) else lambda scalar: scalar
