"""All that other threads may read of a group's engine, beside the native counters."""

from dataclasses import dataclass

from ringfold.transport.credentials import Credentials
from ringfold.transport.linkset import LinkSet
from ringfold_protos.protocol.messages import Failure, FailureKind
from ringfold_protos.protocol.plan import Plan


@dataclass(frozen=True)
class Snapshot:
    timeout: float
    """The run's, once it has started."""
    plan: Plan | None = None
    ending: Failure | None = None
    """What every call raises from now on."""
    credentials: Credentials | None = None
    links: LinkSet | None = None
    lost: tuple[int, ...] = ()
    """The members that the latest verdict went without. One that ends a run changes no plan."""
    why_lost: str = ""
    joiner_waits: bool = False

    @property
    def dismissal(self) -> Failure | None:
        """An ending that cuts this worker off from all its peers, even from their messages."""
        kinds = FailureKind.EVICTED, FailureKind.STOPPED
        return self.ending if self.ending is not None and self.ending.kind in kinds else None

    def has_parted_from(self, peer: int) -> bool:
        assert self.plan is not None
        return bool(self.dismissal) or peer in self.lost or peer not in self.plan.ranks
