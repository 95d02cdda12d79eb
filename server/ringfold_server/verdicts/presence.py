"""What the coordinator has heard from each member of a run, and what probes of it have found.

A closed stream proves little: a proxy may have reset it, or the member's GIL may keep it from
calling back. So other workers are asked to probe such a member's data port. This module only
keeps that evidence, and `eviction` judges it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ringfold_protos.protocol.messages import (
    Answer,
    Awaiting,
    Probed,
    Progress,
    Training,
    WorkerMessage,
)
from ringfold_protos.protocol.timing import WAITING_SECONDS, Timing
from ringfold_server.verdicts.pace import Pace

NEVER = -math.inf


@dataclass
class Probes:
    """The probes of a member since it was last heard. Each counts for the time it was asked for."""

    asked_at: float = NEVER
    answered_at: float = NEVER
    busy_at: float = NEVER
    failed_at: float = NEVER
    refused_at: float = NEVER
    silent_since: float | None = None
    """Nothing has come from it since then. An outage can only have begun earlier."""
    running_since: float | None = None
    """Every probe since then has found it able to call back."""

    def add(self, answer: Answer, asked_at: float) -> None:
        if answer.shows_life:
            self.answered_at = max(self.answered_at, asked_at)
            if self.silent_since is not None and self.silent_since <= asked_at:
                self.silent_since = None
            if answer is Answer.BUSY:
                self.busy_at, self.running_since = max(self.busy_at, asked_at), None
            elif self.running_since is None:
                self.running_since = asked_at
        elif asked_at > self.answered_at:
            self.failed_at, self.running_since = max(self.failed_at, asked_at), None
            if answer is Answer.REFUSED:
                self.refused_at = max(self.refused_at, asked_at)
            self.note_silence(asked_at)

    def note_silence(self, since: float) -> None:
        if since > self.answered_at and (self.silent_since is None or since < self.silent_since):
            self.silent_since = since


@dataclass
class Contact:
    heard_at: float
    is_connected: bool = True
    closed_at: float | None = None
    """When its stream was seen to close. A restarted coordinator has seen no such thing."""
    closed_cleanly: bool = False
    """Whether the other end closed the stream, as against leaving a ping unanswered."""
    progress: Progress = field(default_factory=Progress)
    pace: Pace = field(default_factory=Pace)
    awaits: tuple[int, ...] = ()
    probes: Probes = field(default_factory=Probes)


def furthest(heartbeats: Iterable[Progress]) -> Training | None:
    """The latest word on a run's training. Only one worker may know a checkpoint's age."""
    reports = [each.training for each in heartbeats if each.training]
    latest = max(
        reports,
        key=lambda t: (t.checkpoint_step, t.checkpoint_age_seconds is not None, t.step),
        default=None,
    )
    shares = [t.merge_waiting_share for t in reports if t.merge_waiting_share is not None]
    if latest is None or not shares:
        return latest
    return replace(latest, merge_waiting_share=sum(shares) / len(shares))


class Presence:
    def __init__(
        self, members: Iterable[int], accepting: Iterable[int], timing: Timing, now: float
    ) -> None:
        self.timing = timing
        self.connected: dict[int, Contact] = {}
        self.absent = {
            worker: Contact(now, is_connected=False, probes=Probes(silent_since=now))
            for worker in members
        }
        self.accepting = set(accepting)
        """The members whose data ports have ever answered. Only their refusals mean anything."""

    def __contains__(self, worker: int) -> bool:
        return worker in self.connected or worker in self.absent

    def __getitem__(self, worker: int) -> Contact:
        return self.connected.get(worker) or self.absent[worker]

    # Events.

    def connect(self, worker: int, now: float) -> None:
        if not self.connected:
            # When nobody could be heard, the fault was likelier here than at every member.
            for contact in self.absent.values():
                contact.probes = Probes(silent_since=now)
        self.absent.pop(worker, None)
        self.connected[worker] = Contact(now)

    def hear(self, worker: int, message: WorkerMessage, now: float) -> None:
        contact = self.connected[worker]
        contact.heard_at, contact.probes = now, Probes()
        if isinstance(message, Progress):
            contact.progress = message
            contact.pace.note(message, now)
        elif isinstance(message, Awaiting):
            contact.awaits = message.peers

    def note_probe(self, probed: Probed, now: float) -> None:
        if probed.target not in self:
            return
        if probed.answer.shows_life:
            self.accepting.add(probed.target)
        if self[probed.target].heard_at <= probed.asked_at <= now:
            self[probed.target].probes.add(probed.answer, probed.asked_at)

    def disconnect(self, worker: int, now: float) -> None:
        if (contact := self.connected.pop(worker, None)) is None:
            return
        self.absent[worker] = contact
        contact.is_connected, contact.closed_at = False, now
        # gRPC does not say why a stream ended, but a ping cannot time out on one that just spoke.
        contact.closed_cleanly = now - contact.heard_at < self.timing.ping_timeout
        missed_at = max(contact.heard_at + self.timing.heartbeat, now - self.timing.ping_timeout)
        contact.probes.note_silence(now if contact.closed_cleanly else min(missed_at, now))

    def forget(self, worker: int) -> None:
        self.connected.pop(worker, None)
        self.absent.pop(worker, None)
        self.accepting.discard(worker)

    def forget_paces(self) -> None:
        for contact in self.connected.values():
            contact.pace = Pace()

    # Questions.

    def is_quiet(self, worker: int, now: float) -> bool:
        contact = self[worker]
        return not contact.is_connected or now - contact.heard_at >= self.timing.quiet

    def quiet(self, now: float) -> Iterator[int]:
        """The members that send no heartbeats, whether or not their streams are open."""
        yield from self.absent
        heard_by = now - self.timing.quiet
        yield from (worker for worker, each in self.connected.items() if each.heard_at <= heard_by)

    def stalled_calls(self) -> list[Progress]:
        heartbeats = (contact.progress for contact in self.connected.values())
        return [each for each in heartbeats if each.stalled_seconds >= WAITING_SECONDS]

    def awaited_by_messages(self) -> set[int]:
        return {peer for contact in self.connected.values() for peer in contact.awaits}

    def empty_for(self, now: float) -> float:
        """How long no member has been connected."""
        if self.connected:
            return NEVER
        ends = (each.closed_at or each.heard_at for each in self.absent.values())
        return now - max(ends, default=NEVER)
