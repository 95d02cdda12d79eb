"""Readers for the kinds of value that several commands take."""

import math
import os
from typing import Annotated, Any

import typer

from ringfold.process import environment
from ringfold_protos.address import Address, Addresses
from ringfold_protos.topology import Topology, slices


def address(text: str) -> Address:
    try:
        return Address.parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def addresses(text: str) -> Addresses:
    try:
        return Addresses.parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Coordinator = Annotated[
    Addresses | None,
    typer.Option(
        "--coordinator",
        parser=addresses,
        metavar="ADDR[,ADDR]",
        help="Instead of RINGFOLD_COORDINATOR.",
    ),
]


def store(meaning: str) -> Any:
    return typer.Option("--store", metavar="etcd://HOST:PORT[,HOST:PORT]/PREFIX", help=meaning)


def named_coordinator(given: Addresses | None) -> Addresses | None:
    if given or not (variable := environment.text("RINGFOLD_COORDINATOR")):
        return given
    try:
        return Addresses.parse(variable)
    except ValueError as error:
        raise environment.SettingError(f"RINGFOLD_COORDINATOR: {error}") from None


def name(text: str) -> str:
    """A shell can pass bytes that are no text, which a worker's own name would have escaped."""
    return text.encode(errors="backslashreplace").decode()


def address_with_port(text: str) -> Address:
    if address(text) != Address.parse(text, default_port=0):
        raise typer.BadParameter(f"{text!r} has no port: write HOST:PORT")
    return address(text)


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
