"""Readers for the kinds of value that several commands take."""

import math
import os

import typer

from ringfold_protos.address import Address
from ringfold_protos.topology import Topology, slices


def address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0.1 <= value <= 86400:
        raise typer.BadParameter(f"{text!r} is not a number of seconds from 0.1 to 86400")
    return value


def topology(file_or_slice: str) -> Topology:
    """A file that exists wins over a slice of the same name."""
    if slices.is_slice_name(file_or_slice) and not os.path.exists(file_or_slice):
        return Topology.from_slice(file_or_slice)
    return Topology.load(file_or_slice)
