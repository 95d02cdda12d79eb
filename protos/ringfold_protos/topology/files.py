"""Topology files. A file's form is told from its content, never from its name."""

import base64
import codecs
import enum
import json
import os
import re

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from ringfold_protos.errors import TopologyError
from ringfold_protos.text import clipped, printable
from ringfold_protos.topology import escaped_bytes, json_form, printed_devices, slices
from ringfold_protos.v1.topology_pb2 import TopologyProto

MAX_FILE_BYTES = 16 * 2**20

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*+m")
_MARKS_OF_AN_EDITOR = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\r\n")
_URL_SAFE = str.maketrans("-_", "+/")
# A web page or a chat window changes these characters in what passes through it.
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u00a0", "''\"\" ")
_FIELD_NAMES = "|".join(field.name for field in TopologyProto.DESCRIPTOR.fields)
_START_OF_TEXT_FORM = re.compile(rf"(?:\s++|#[^\r\n]*+)*+(?:{_FIELD_NAMES})\b")
_KEY_OF_JSON_FORM = re.compile(r'"(?:mesh_shape|meshShape)"\s*+:')


class Form(enum.StrEnum):
    BINARY = "binary"
    TEXT = "text"
    JSON = "json"
    BASE64 = "base64"
    HEX = "hex"


def read_serialized(path: str | os.PathLike[str]) -> bytes:
    """The serialized TopologyProto that a file holds, in whichever form."""
    if not os.path.exists(path):
        path = os.path.expanduser(path)
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TopologyError(f"cannot read the file: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise TopologyError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    if _is_whole_binary(content):
        return content
    # Every form writes its values in ASCII, so a byte that is replaced here can change none.
    text = content.decode(json.detect_encoding(content), errors="replace")
    text = _COLOUR_CODE.sub("", text)
    if not _CONTROL_CHARACTER.search(text):
        return _from_text(text)
    if content.startswith(_MARKS_OF_AN_EDITOR):
        raise TopologyError("binary data was saved as text, which damaged it: save it as bytes")
    return content


def serialized_in(text: str) -> bytes:
    """The serialized TopologyProto that a string holds, in any form that a text file may have."""
    if len(text) > MAX_FILE_BYTES:
        raise TopologyError(f"the text is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    text = _COLOUR_CODE.sub("", text)
    if _CONTROL_CHARACTER.search(text):
        raise TopologyError(
            "the text holds control characters: in Python, write escaped bytes as b'...', "
            "or MLIR's as r'...'"
        )
    return _from_text(text.removeprefix("\N{BYTE ORDER MARK}"))


def is_text(content: bytes) -> bool:
    return content.isascii() and not _CONTROL_CHARACTER.search(content.decode())


def written(serialized: bytes, form: Form) -> bytes:
    """A file's content. Text and JSON have no place for fields that this release does not know."""
    match form:
        case Form.BINARY:
            return serialized
        case Form.TEXT:
            proto = TopologyProto.FromString(serialized)
            return text_format.MessageToString(proto, use_short_repeated_primitives=True).encode()
        case Form.JSON:
            return json_form.write(TopologyProto.FromString(serialized)).encode()
        case Form.BASE64:
            return base64.b64encode(serialized) + b"\n"
        case Form.HEX:
            return f"{serialized.hex()}\n".encode()


def _is_whole_binary(content: bytes) -> bool:
    try:
        return bool(TopologyProto.FromString(content).num_tasks)
    except DecodeError:
        return False


def _from_text(text: str) -> bytes:
    compact = "".join(text.split()).strip("\"'")
    if not compact:
        raise TopologyError("the text is empty")
    if slices.is_slice_name(compact):
        raise TopologyError(
            f"{compact} is the name of a slice: pass it to Topology.from_slice, or to a command "
            "in place of the file"
        )
    # A comment or an extra key may quote another form, and must not be read in place of the fields.
    if not _KEY_OF_JSON_FORM.search(text) and not _START_OF_TEXT_FORM.match(text):
        pasted = text.translate(_TYPOGRAPHY)
        if printed_devices.is_in(pasted):
            return printed_devices.read(pasted).SerializeToString()
        if escaped_bytes.is_in(pasted):
            return escaped_bytes.read(pasted)
    if compact.startswith(("{", "[")):
        return _nonempty(json_form.read(text))
    if re.fullmatch(r"[0-9a-f]+", digits := re.sub(r"0x|[:,]", "", compact.lower())):
        return _from_hex(digits)
    if re.fullmatch(r"[A-Za-z0-9+/_-]+={0,2}", compact):
        return _from_base64(compact.rstrip("="))
    if not re.search(r"mesh_shape|device_coordinates", text):
        raise TopologyError(
            "it is no TopologyProto in binary, text, JSON, base64, hex or escaped bytes, and no "
            f"list of TPU devices: it starts with {clipped(text.strip(), 40)!r}"
        )
    return _nonempty(_from_text_form(text))


def _from_hex(digits: str) -> bytes:
    if len(digits) % 2:
        raise TopologyError("the hex has an odd number of digits, so it is cut off")
    return bytes.fromhex(digits)


def _from_base64(digits: str) -> bytes:
    if len(digits) % 4 == 1:
        raise TopologyError("it is neither whole base64 nor another form of TopologyProto")
    return base64.b64decode(digits.translate(_URL_SAFE) + "==")


def _from_text_form(text: str) -> TopologyProto:
    try:
        return text_format.Parse("\n".join(text.splitlines()), TopologyProto())
    except text_format.ParseError as error:
        # Its message may quote a whole line, between the position and the fault.
        fault = str(error).partition(" : ")[2].rpartition("': ")[2]
        raise TopologyError(
            f"the text form is wrong at line {error.GetLine()}, column {error.GetColumn()}: "
            f"{printable(clipped(fault, 200))}"
        ) from None


def _nonempty(proto: TopologyProto) -> bytes:
    if not proto.mesh_shape:
        raise TopologyError("it has no mesh_shape")
    return proto.SerializeToString()
