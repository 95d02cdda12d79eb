"""A registry's items on their way from one worker to others."""

from collections.abc import Collection

from ringfold.api.communicator import Communicator
from ringfold.state.packing import Incoming
from ringfold.state.registry import ALL, Placement, Registry
from ringfold.values.dtypes import Array


class Handover:
    """The `State` of one `sync`. Nothing changes in the registry until `load`.

    `in_place` is for a worker whose own state is worth nothing. It gives up that promise, and saves
    the memory and the time of a copy of the model.
    """

    def __init__(
        self, registry: Registry, placements: Collection[Placement] = ALL, *, in_place: bool = False
    ) -> None:
        self.received: Incoming | None = None
        self._registry = registry
        self._placements, self._in_place = placements, in_place
        self._incoming: Incoming | None = None

    def run(self, communicator: Communicator, *, has_state: bool, admits: bool = False) -> None:
        communicator.sync(self._registry.lines, self, has_state=has_state, admits=admits)

    def load(self) -> None:
        if self.received is not None:
            self._registry.load(self.received.values())
        self.received = self._incoming = None

    def is_ready(self) -> bool:
        return self._registry.is_ready()

    def export(self) -> tuple[bytes, list[Array]]:
        """A worker that has read a checkpoint passes that on."""
        state = self.received or self._registry.pack(self._placements)
        return state.manifest, state.arrays

    def allocate(self, manifest: bytes) -> list[Array]:
        self._incoming = self._registry.allocate(manifest, in_place=self._in_place)
        return self._incoming.arrays

    def result(self, received: list[Array] | None) -> None:
        if received is not None:
            self.received = self._incoming
