"""Which members of a run the coordinator can hear."""

from collections.abc import Iterable
from dataclasses import dataclass

from ringfold_protos.protocol.messages import Progress

# A worker counts as waiting for the others once its call has moved no byte for this long.
WAITING_SECONDS = 1.0


@dataclass(frozen=True)
class Absence:
    since: float
    hung_up: bool
    """Its stream was seen to close. Otherwise the coordinator itself may have been away."""


class Presence:
    def __init__(self, absent: Iterable[int], now: float) -> None:
        self.connected: dict[int, Progress] = {}
        self.absent = dict.fromkeys(absent, Absence(now, hung_up=False))

    def connect(self, worker: int, now: float) -> None:
        if not self.connected:
            # When nobody could be heard, the fault was likelier here than at every member.
            self.absent = dict.fromkeys(self.absent, Absence(now, hung_up=False))
        self.absent.pop(worker, None)
        self.connected.setdefault(worker, Progress())

    def disconnect(self, worker: int, silent_since: float) -> None:
        if self.connected.pop(worker, None) is not None:
            self.absent[worker] = Absence(silent_since, hung_up=True)

    def forget(self, worker: int) -> None:
        self.connected.pop(worker, None)
        self.absent.pop(worker, None)

    def silent(self, seconds: float, now: float) -> list[int]:
        return [worker for worker, absence in self.absent.items() if now - absence.since >= seconds]

    def all_silent(self, seconds: float, now: float) -> bool:
        return not self.connected and len(self.silent(seconds, now)) == len(self.absent)

    def anyone_waiting(self) -> bool:
        return any(p.stalled_seconds >= WAITING_SECONDS for p in self.connected.values())
