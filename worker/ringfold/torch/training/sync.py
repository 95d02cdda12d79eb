"""`sync` for modules, optimizers and whatever else has state."""

from typing import Any

from ringfold.api.group import Group, attachment_of
from ringfold.torch.training import holders, manifests
from ringfold.values.dtypes import Array


def sync(group: Group, *stateful: Any) -> None:
    """As `Group.sync`, but in place: a joiner's objects take on the group's state.

    Each is a module, an optimizer, anything else with `state_dict` and `load_state_dict`, a
    tensor, or a dict such as `{"step": 0}` or a state dict. Only the parameters must already
    match: optimizer state and buffers that a joiner has yet to create arrive too.
    """
    dispatcher = attachment_of(group).dispatcher
    with dispatcher.refusing("sync"):
        lines = holders.describe(stateful)
        if not dispatcher.has_state:
            manifests.pack(holders.states_of(stateful))  # Refuses what could not be sent later.
    dispatcher.sync(lines, _State(stateful), has_state=dispatcher.has_state)


class _State:
    def __init__(self, stateful: tuple[Any, ...]) -> None:
        self._stateful = stateful
        self._unpacker: manifests.Unpacker | None = None

    def is_ready(self) -> bool:
        return holders.are_ready()

    def export(self) -> tuple[bytes, list[Array]]:
        return manifests.pack(holders.states_of(self._stateful))[:2]

    def allocate(self, manifest: bytes) -> list[Array]:
        self._unpacker = manifests.Unpacker(manifest)
        return self._unpacker.arrays

    def result(self, received: list[Array] | None) -> None:
        if received is not None and self._unpacker is not None:
            holders.load(self._stateful, holders.unpack(self._stateful, self._unpacker))
