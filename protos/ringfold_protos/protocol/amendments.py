"""A plan, told as its difference from the last.

Sending every worker the whole of each plan would take time that grows with the square of their
number.
"""

import itertools
from dataclasses import dataclass, replace

from ringfold_protos.protocol.plan import Plan, Ring


@dataclass(frozen=True)
class RingAmendment:
    size: int
    """Of its tables."""
    last: int
    """The device of the highest rank. The others' ranks follow from their predecessors."""
    devices: tuple[int, ...]
    preds: tuple[int, ...]
    """The new predecessor of each of `devices`."""

    @classmethod
    def between(cls, old: Ring, new: Ring) -> "RingAmendment":
        pairs = zip(new.pred, itertools.chain(old.pred, itertools.repeat(-1)), strict=False)
        devices = tuple(device for device, (pred, earlier) in enumerate(pairs) if pred != earlier)
        preds = tuple(new.pred[device] for device in devices)
        return cls(len(new.pred), new.rank.index(max(new.rank)), devices, preds)

    def applied_to(self, old: Ring) -> Ring:
        pred = [*old.pred[: self.size], *[-1] * (self.size - len(old.pred))]
        for device, its_pred in zip(self.devices, self.preds, strict=True):
            pred[device] = its_pred
        rank, device = [-1] * self.size, self.last
        for position in reversed(range(self.size - pred.count(-1))):
            rank[device], device = position, pred[device]
        return Ring(tuple(pred), tuple(rank))


@dataclass(frozen=True)
class Amendment:
    """Survivors keep their order, and joiners follow them."""

    rest: Plan
    """It has only the joiners for its members, no rings, and a topology only if that is new."""
    dropped: tuple[int, ...]
    rings: tuple[RingAmendment, ...]

    @classmethod
    def between(cls, old: Plan, new: Plan) -> "Amendment":
        joiners = tuple(member for member in new.members if member.id not in old.ranks)
        topology = b"" if new.topology == old.topology else new.topology
        return cls(
            replace(new, members=joiners, rings=(), topology=topology),
            tuple(old.ranks.keys() - new.ranks.keys()),
            tuple(map(RingAmendment.between, old.rings, new.rings)),
        )

    def applied_to(self, old: Plan) -> Plan:
        rest, dropped = self.rest, set(self.dropped)
        assert (old.run_id, old.epoch + 1) == (rest.run_id, rest.epoch)
        return replace(
            rest,
            topology=rest.topology or old.topology,
            members=(*(each for each in old.members if each.id not in dropped), *rest.members),
            rings=tuple(map(RingAmendment.applied_to, self.rings, old.rings)),
        )
