"""All that training changes, as named items that each say how they are saved and loaded."""

import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ringfold.state.constants import Constants
from ringfold.state.packing import Codec, Incoming, Packed

CONSTANTS = "constants"


class Placement(enum.Enum):
    """How the workers' copies of an item relate. Of a sharded one, only counterparts' are meant."""

    SAME = enum.auto()
    """Every worker computes the same, so a difference beyond rounding is an error."""
    RANK_0 = enum.auto()
    """A worker may change it alone, and rank 0's then replaces the others'."""
    SITE = enum.auto()
    """Under local steps, each site has its own. It is never compared, and rank 0's is saved."""
    OWN = enum.auto()
    """It is never compared. A joiner starts from a copy of rank 0's."""


ALL = frozenset(Placement)


@dataclass(frozen=True)
class Item:
    name: str
    """Checkpoints hold it."""
    placement: Placement
    save: Callable[[], Any]
    """Returns plain values and arrays, nested at will. It need not copy them."""
    load: Callable[[Any], None]
    is_strict: bool = True
    """Otherwise even a large difference takes rank 0's value, and is no error."""
    loads_in_place: bool = False
    """Whether `load` may be given the very arrays that `save` returned, with new values."""


@dataclass
class Registry:
    items: list[Item]
    """They are loaded in this order."""
    lines: Sequence[str]
    """Describe the state as the script first gave it. Workers and checkpoints must match them."""
    codec: Codec
    is_ready: Callable[[], bool]
    """False while a device is still computing the state."""
    whole_lines: Sequence[str] = ()
    """As `lines`, but the same however the state is sharded."""
    constants: Constants = field(default_factory=Constants)
    amend: Callable[[Packed], None] = lambda packed: None
    """It may put other arrays in the place of those that the items have saved."""

    def pack(self, placements: Collection[Placement] = ALL) -> Packed:
        return self.pack_items(item for item in self.items if item.placement in placements)

    def pack_items(self, items: Iterable[Item]) -> Packed:
        self.amend(packed := self.codec.pack({item.name: item.save() for item in items}))
        return packed

    def check_can_be_sent(self) -> None:
        """Refuses now what a joiner or a checkpoint would fail on later."""
        for leaf in self.pack().leaves:
            leaf.fetch()

    def allocate(self, manifest: bytes, *, in_place: bool) -> Incoming:
        items = (item for item in self.items if in_place and item.loads_in_place)
        own = self.codec.pack({item.name: item.save() for item in items})
        return self.codec.allocate(manifest, own.by_name())

    def load(self, values: Mapping[str, Any]) -> None:
        """The items that `values` leaves out stay as they are."""
        for item in self.items:
            if item.name in values:
                item.load(values[item.name])
