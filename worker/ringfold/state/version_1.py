"""Turns the manifest of a checkpoint of version 1 into today's. The arrays keep their order.

Its first line is the loop's progress. A pytree's then has one line, which describes each leaf. A
torch job's has the arrays' headings, and a list of the holders' states that ends with the loose
parameters and with which are trained.
"""

import json
from collections.abc import Sequence
from typing import Any

from ringfold.state.packing import Heading, manifest_of
from ringfold.state.position import Cursor, Position, Terms
from ringfold.values import objects


def upgraded(manifest: bytes, names: Sequence[str]) -> bytes:
    progress, *rest = map(json.loads, manifest.split(b"\n"))
    headings, items = _torch_items(*rest) if len(rest) == 2 else _tree_items(*rest)
    position = objects.encode(_position(progress).saved(), "position")
    named = [Heading(*each)._replace(name=name) for each, name in zip(headings, names, strict=True)]
    return manifest_of(named, {"position": position, **items})


def _position(progress: dict[str, Any]) -> Position:
    """Loop k of the script becomes its item k."""
    terms, owed = Terms(**progress["terms"]), tuple(progress["owed"])
    debts = {samples: tuple(rows) for samples, rows in progress["owed_elsewhere"]}
    has_loop_ended = not progress["digest"]
    if has_loop_ended and owed:
        debts[terms.samples], owed = owed, ()
    return Position(
        seed=progress["terms"]["seed"],
        step=progress["step"],
        item=progress["loop"],
        first_item=progress["loop"],
        first_epoch=progress["first_epoch"],
        loops=1,
        terms=terms,
        cursor=Cursor(progress["epoch"], progress["batch"], owed, progress["digest"]),
        debts=tuple(debts.items()),
    )


def _tree_items(descriptions: list[Any]) -> tuple[list[Any], dict[str, bytes]]:
    headings = [Heading(False, dtype, shape, True) for _, shape, dtype, *_ in descriptions]
    # Whatever stands in an array's place only has to be of no plain type.
    leaves = {index: [each, range(index)] for index, each in enumerate(descriptions)}
    return headings, {"state": objects.encode(leaves, "", lambda r, _: ["array", len(r)])}


def _torch_items(headings: list[Any], states: list[Any]) -> tuple[list[Any], dict[str, bytes]]:
    *holders, trained = (json.dumps(each).encode() for each in states[1])
    items = {f"stateful[{index}]": each for index, each in enumerate(holders)}
    return headings, items | {"trained": trained}
