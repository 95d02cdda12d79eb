"""A TopologyProto as JSON: protobuf's own mapping, or with coordinates nested as in NumPy."""

import json
from typing import Any

from google.protobuf import json_format

from ringfold_protos.errors import TopologyError
from ringfold_protos.text import clipped, listed, printable
from ringfold_protos.v1.topology_pb2 import TopologyProto

_TASKS, _DEVICES, _COORDINATES = "num_tasks", "num_tpu_devices_per_task", "device_coordinates"
# `ringfold topology show --json` uses the names of Topology's attributes.
_FIELD_OF_KEY = {"devices_per_task": _DEVICES, "devicesPerTask": _DEVICES} | {
    key: field.name
    for field in TopologyProto.DESCRIPTOR.fields
    for key in (field.name, field.camelcase_name)
}


def read(text: str) -> TopologyProto:
    """Other keys are ignored: a misspelled one shows as a field that is missing."""
    document = _parse(text)
    if not isinstance(document, dict):
        raise TopologyError("the JSON must be an object with mesh_shape and device_coordinates")
    fields = {key: value for key, value in document.items() if key in _FIELD_OF_KEY.values()}
    for required in ("mesh_shape", _COORDINATES):
        if not isinstance(fields.get(required), list):
            keys = listed(clipped(key, 40) for key in document) or "none"
            raise TopologyError(f"the JSON has no list named {required}. Its keys are: {keys}")
    rank = len(fields["mesh_shape"])
    fields[_COORDINATES], counts = _flattened(fields[_COORDINATES], rank)
    try:
        proto = json_format.ParseDict(counts | fields, TopologyProto())
    except json_format.ParseError as error:
        raise TopologyError(f"the JSON is wrong: {printable(clipped(str(error), 200))}") from None
    for field, count in counts.items():
        if (stated := getattr(proto, field)) != count:
            raise TopologyError(f"{field} is {stated}, but {_COORDINATES} is nested for {count}")
    return proto


def write(proto: TopologyProto) -> str:
    """Protobuf's mapping, which other tools read too, with a line for each field."""
    fields = json_format.MessageToDict(proto, preserving_proto_field_name=True)
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_by_field_name)
    except json.JSONDecodeError as error:
        raise TopologyError(
            f"the JSON is wrong at line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except TopologyError:
        raise
    except (RecursionError, ValueError):
        raise TopologyError("the JSON is nested too deeply, or holds an endless number") from None


def _by_field_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = {}
    for key, value in pairs:
        name = _FIELD_OF_KEY.get(key, key)
        if name in document and key in _FIELD_OF_KEY:
            raise TopologyError(f"the JSON gives {name} twice")
        document[name] = value
    return document


def _flattened(items: list[Any], rank: int) -> tuple[list[Any], dict[str, int]]:
    """The numbers in order, and the counts that their nesting states."""
    shape = [len(items)]
    while any(isinstance(item, list) for item in items):
        if not all(isinstance(item, list) and len(item) == len(items[0]) for item in items):
            raise TopologyError(f"{_COORDINATES} is ragged: its rows differ in length")
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    if len(shape) > 3 or (len(shape) > 1 and shape[-1] != rank):
        raise TopologyError(
            f"{_COORDINATES} must be flat or have the shape [tasks, devices, {rank}] to match "
            f"the rank of mesh_shape, not {clipped(str(shape), 40)}"
        )
    return items, {_TASKS: shape[0], _DEVICES: shape[1]} if len(shape) == 3 else {}
