"""Checks that the workers run the same loop. Otherwise they would train on, wrongly, in silence."""

import json
from dataclasses import asdict, replace
from typing import Any

from ringfold.api.communicator import Communicator
from ringfold.state.position import Options, Position, Terms
from ringfold_protos.errors import MismatchError


def agreed(communicator: Communicator, terms: Terms, options: Options) -> Terms:
    """This worker's terms, with rank 0's seed."""
    own = json.dumps(asdict(terms) | asdict(options)).encode()
    replicas = communicator.gather_bytes("the loop's terms", own).values()
    first, *_ = everyones = [json.loads(each) for replica in replicas for each in replica]
    for name in _names(first):
        if len(values := {str(each[name]) for each in everyones}) > 1:
            shown = ", ".join(sorted(values))
            raise MismatchError(f"the workers disagree on the loop's {name}: [{shown}]")
    return replace(terms, seed=first["seed"])


def check_joiner(position: Position, terms: Terms, options: Options) -> None:
    """A joiner takes the run's seed."""
    if position.terms is None or position.options is None:
        raise ValueError("the run is between two items of epochs(), but this script is in a loop")
    own, run = asdict(terms) | asdict(options), asdict(position.terms) | asdict(position.options)
    _check(own, run, _names(own), "the run")


def check_resumed(position: Position, terms: Terms) -> None:
    assert position.terms is not None
    own = asdict(terms)
    _check(
        own,
        asdict(position.terms),
        _names(own) + ["seed"] * (terms.seed is not None),
        "the checkpoint",
    )


def _names(fields: dict[str, Any]) -> list[str]:
    """The kind of source comes first, since it explains any other difference."""
    return ["source", *(name for name in fields if name not in ("source", "seed"))]


def _check(own: dict[str, Any], run: dict[str, Any], names: list[str], whose: str) -> None:
    for name in names:
        if own[name] != run[name]:
            raise ValueError(
                f"this loop has {name}={own[name]}, but {whose} has {run[name]}, so samples would "
                "be skipped or used twice"
            )
