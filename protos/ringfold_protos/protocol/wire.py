"""The edge where protobuf stops: dataclasses to and from messages with the same field names."""

import dataclasses
import enum
import functools
import re
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from ringfold_protos.protocol.messages import CoordinatorMessage, WorkerMessage
from ringfold_protos.v1 import coordinator_pb2

T = TypeVar("T")

# A message's field in its envelope is its class's name in snake case.
_FIELDS: dict[type, str] = {
    kind: re.sub(r"\B[A-Z]", r"_\g<0>", kind.__name__).lower()
    for kind in typing.get_args(WorkerMessage | CoordinatorMessage)
}
_BODIES = {field: kind for kind, field in _FIELDS.items()}


def encode(value: object, message_type: type[Message]) -> bytes:
    return message_type(**_to_fields(value)).SerializeToString()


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
    return _wrap(body, coordinator_pb2.CoordinatorMessage)


def decode_from_coordinator(data: bytes) -> CoordinatorMessage:
    envelope = coordinator_pb2.CoordinatorMessage.FromString(data)
    return typing.cast(CoordinatorMessage, _unwrap(envelope))


def _wrap(body: object, envelope: type[Message]) -> bytes:
    return envelope(**{_FIELDS[type(body)]: _to_fields(body)}).SerializeToString()


def _unwrap(envelope: Message) -> object:
    name = envelope.WhichOneof("body")
    if name is None:
        raise ValueError("the message has no body that this version knows")
    return from_message(getattr(envelope, name), _BODIES[name])


def _to_fields(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _to_fields(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
        return [_to_fields(item) for item in value]
    return value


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
