r"""A serialized TopologyProto as a string literal, alone or inside a graph, a dump or a program.

Python and protobuf's text form write escapes as C does: `\n`, `\020`, `\x10`. MLIR writes two hex
digits with no `x`, so `\10` is 16 there and 8 in C.
"""

import contextlib
import re
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from ringfold_protos.errors import TopologyError
from ringfold_protos.text import clipped, printable
from ringfold_protos.v1.topology_pb2 import TopologyProto

# A topology starts with a byte that is not printable, so its literal starts with an escape.
_OPENING = re.compile(r"""(?=["']\\)""")
_MARK = re.compile(r"""(?:\A|["'])\s*+\\\s*+[\\nx0-9]""")
_NAME = r"""(?i:topology)["']?\s*+(?:[=:]|,?\s*+value\s*+:?\s*+[{<]\s*+s\s*+:)[\s(]*+b?"""
_ATTRIBUTE = re.compile(_NAME + _OPENING.pattern)
_EMPTY_ATTRIBUTE = re.compile(_NAME + '""(?!")')
_LITERAL = re.compile(r"""(["'])(?:[^"'\\]++|\\.|(?!\1)["'])*+\1""")
_BETWEEN_PIECES = re.compile(r"""[\s+\\]*+b?(?=["'])""")

# This is mesh_shape's tag, packed or not. In C's escapes it is `\n`, `\012`, `\010` or `\x..`.
_MLIR_TAG = re.compile(r"\\0[Aa8]")
_SOUND_MLIR = re.compile(r"""(?:[ -\[\]-~]++|\\(?:[0-9A-Fa-f]{2}|[\\"nt]))*+""")
_SOUND_C = re.compile(
    r"""(?:[ -\[\]-~]++|\\(?:x[0-9A-Fa-f]{2}|[0-3][0-7]{2}|[0-7]{1,2}+(?![0-7])|[\\"'abfnrtv]))*+"""
)


def is_in(text: str) -> bool:
    return bool(_MARK.search(text) or _EMPTY_ATTRIBUTE.search(text))


def read(text: str) -> bytes:
    """The bytes of the one topology in `text`, however its lines were wrapped."""
    found: set[bytes] = set()
    faults = []
    for unwrapped in _unwrappings(text):
        try:
            found |= _topologies(unwrapped)
        except TopologyError as fault:
            faults.append(fault)
    if len(found) > 1:
        raise TopologyError("it holds several different topologies: keep only one of them")
    if not found:
        raise faults[0]
    return found.pop()


def _unwrappings(text: str) -> list[str]:
    """A space is the byte 32, so spaces at a line break may be data, or the break may replace one.

    The proto states its own lengths, which only the right unwrapping can match.
    """
    lines = text.strip().splitlines()
    stripped = [line.strip() for line in lines]
    continued = [line.removesuffix("\\") for line in lines]
    ways = ["".join(lines), "".join(stripped), " ".join(stripped), "".join(continued)]
    return list(dict.fromkeys(ways))


def _topologies(text: str) -> set[bytes]:
    """Those in attributes named topology, or else every escaped string. It stops at two."""
    if _ATTRIBUTE.search(text):
        start = _ATTRIBUTE
    elif _EMPTY_ATTRIBUTE.search(text):
        raise TopologyError("its topology attribute is empty, so the graph does not record one")
    elif text.startswith("\\"):
        return {_whole(_unescaped([text]))}
    else:
        start = _OPENING
    found = set()
    for pieces in _literals(text, start):
        found.add(_whole(_unescaped(pieces)))
        if len(found) > 1:
            break
    if not found:
        raise TopologyError("it has escapes, but no string that starts as a topology does")
    return found


def _literals(text: str, start: re.Pattern[str]) -> Iterator[list[str]]:
    """Each literal that `start` finds, as the adjacent pieces that Python and protobuf join."""
    position = 0
    while lead := start.search(text, position):
        position = lead.end()
        pieces = []
        while True:
            if (piece := _LITERAL.match(text, position)) is None:
                raise TopologyError("the escaped bytes have no closing quote, so they are cut off")
            pieces.append(piece[0][1:-1])
            position = piece.end()
            if (gap := _BETWEEN_PIECES.match(text, position)) is None:
                break
            position = gap.end()
        yield pieces


def _unescaped(pieces: list[str]) -> bytes:
    if pieces[0].startswith("\\\\"):
        raise TopologyError("the bytes are escaped twice: turn each \\\\ back into \\")
    is_mlir = any(_MLIR_TAG.search(piece.replace("\\\\", "")) for piece in pieces)
    return b"".join(_unescaped_piece(piece, is_mlir) for piece in pieces)


def _unescaped_piece(piece: str, is_mlir: bool) -> bytes:
    # The codec would let an unknown escape or a foreign character through as other bytes.
    sound = (_SOUND_MLIR if is_mlir else _SOUND_C).match(piece)
    if rest := piece[sound.end() if sound else 0 :]:
        raise TopologyError(
            f"the escaped bytes are damaged at {printable(clipped(rest, 12))}, which "
            f"{'MLIR' if is_mlir else 'Python or protobuf'} would not write"
        )
    if is_mlir:
        piece = re.sub(r"\\(?=[0-9A-Fa-f])", r"\\x", piece.replace("\\\\", "\\5C"))
    return piece.encode("ascii").decode("unicode_escape").encode("latin-1")


def _whole(serialized: bytes) -> bytes:
    """Stray bytes can pass for unknown fields, so decoding alone would not show a wrong reading."""
    with contextlib.suppress(DecodeError):
        proto = TopologyProto.FromString(serialized)
        numbers = proto.num_tasks * proto.num_tpu_devices_per_task * len(proto.mesh_shape)
        coordinates = proto.device_coordinates
        if 0 < numbers == len(coordinates) and max(coordinates) < max(proto.mesh_shape):
            return serialized
    raise TopologyError(
        f"the escaped bytes that start with {serialized[:8]!r} are no whole TopologyProto: they "
        "are cut off, have lost or gained a space, or are something else"
    )
