"""Decides when a message to or from one peer has failed. It does no I/O, and is told the time."""

import enum
from dataclasses import dataclass

# What a peer sent before it went may still be on its way, so its loss counts only after this long.
IN_FLIGHT_SECONDS = 1.0


class Finding(enum.Enum):
    PARTED = "the peer is no longer a member"
    CUT = "its link has stopped carrying anything"
    LATE = "the timeout has passed"
    UNLINKED = "it may go on, but has no link yet"
    SOUND = "it may go on"


@dataclass(frozen=True)
class Evidence:
    has_parted: bool
    has_link: bool
    is_cut: bool


class MessageWatch:
    """A message's time runs from the first look."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._parted_at: float | None = None

    def look(self, evidence: Evidence, timeout: float, now: float) -> Finding:
        if evidence.has_parted and self._parted_at is None:
            self._parted_at = now
        is_late = self.is_late(timeout, now)
        if self._parted_at is not None and now - self._parted_at >= IN_FLIGHT_SECONDS:
            return Finding.PARTED
        if evidence.is_cut:
            return Finding.CUT
        if is_late:
            return Finding.LATE
        return Finding.SOUND if evidence.has_link else Finding.UNLINKED

    def is_late(self, timeout: float, now: float) -> bool:
        self._since = now if self._since is None else self._since
        return now - self._since >= timeout
