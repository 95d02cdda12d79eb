"""Which coordinator a command asks, and with which token."""

import socket
import sys

from ringfold.cli import options
from ringfold.control import private_list
from ringfold.control.private_coordinator import network_with
from ringfold.process.settings import Network, resolve_network
from ringfold_protos.address import DEFAULT_PORT, Address, Addresses
from ringfold_protos.errors import RingfoldError
from ringfold_protos.text import listed

_USUAL = Addresses([Address("127.0.0.1", DEFAULT_PORT)])


def coordinator(given: Addresses | None) -> Addresses:
    """The one that is named, else the one at the usual address, else the user's private one."""
    if named := options.named_coordinator(given):
        return named
    private = private_list.entries()
    if not private:
        return _USUAL
    choices = listed([f"{each.address} (of process {each.starter_pid})" for each in private])
    if _is_listening(*_USUAL):
        note = f"asking {_USUAL}. For a private coordinator, give --coordinator: {choices}"
        print(f"ringfold: {note}", file=sys.stderr)
        return _USUAL
    if len(private) > 1:
        raise RingfoldError(
            f"several of your jobs have a private coordinator. Give --coordinator: {choices}"
        )
    return Addresses.parse(private[0].address)


def coordinator_if_any(given: Addresses | None) -> Addresses | None:
    """For a command that can do without one."""
    is_there = options.named_coordinator(given) or private_list.entries() or _is_listening(*_USUAL)
    return coordinator(given) if is_there else None


def network(address: Addresses) -> Network:
    for entry in private_list.entries():
        if entry.address == str(address):
            return resolve_network(network_with(entry.token))
    return resolve_network(None)


def _is_listening(address: Address) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((address.host, address.port)) == 0
