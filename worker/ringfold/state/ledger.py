"""What a job knows of its checkpoints. Joiners and the checkpoints themselves carry it."""

from dataclasses import dataclass, replace

from ringfold.state.folder import START, Place
from ringfold.state.pruning import KEPT


@dataclass(frozen=True)
class Ledger:
    lineage: str = ""
    """The job's first run draws it."""
    whole: tuple[Place, ...] = ()
    """The newest few of which every shard was written, in whichever folders."""
    saved_at: float = 0.0
    """When the newest was, in seconds since 1970."""

    @property
    def newest(self) -> Place:
        return max(self.whole, default=START)

    def with_whole(self, place: Place, saved_at: float) -> "Ledger":
        return replace(self, whole=tuple(sorted({*self.whole, place})[-KEPT:]), saved_at=saved_at)
