"""Between two steps: casts this worker's vote, and does what the votes call for."""

import contextlib
from collections.abc import Callable

from ringfold.api.communicator import Communicator, Records, everyone
from ringfold.elastic.checks import Checks
from ringfold.elastic.entry import Entry
from ringfold.elastic.machine import Action, Machine, Point, Vote, between_steps
from ringfold.elastic.pace import PaceMeter
from ringfold.elastic.preemption import Preemption, PreemptionNotice
from ringfold.elastic.saving import Saver
from ringfold.elastic.sources.base import Source
from ringfold.elastic.trainee import Trainee
from ringfold_protos.errors import MismatchError


class Boundary:
    def __init__(
        self,
        communicator: Communicator,
        trainee: Trainee,
        machine: Machine,
        saver: Saver,
        checks: Checks,
        entry: Entry,
        notice: PreemptionNotice,
        clock: Callable[[], float],
    ) -> None:
        self.meter = PaceMeter(clock)
        self.may_admit = True
        self.source: Source | None = None
        """That of the loop that is running."""
        self.data_digest = 0
        self._communicator, self._trainee, self._machine = communicator, trainee, machine
        self._saver, self.checks, self._entry, self._notice = saver, checks, entry, notice
        self._votes: Records[Vote] = {}
        self._are_fresh = False
        """Whether the votes have come since the last boundary."""

    @property
    def votes(self) -> Records[Vote]:
        """The latest of each member."""
        return {member: self._votes.get(member, [Vote()]) for member in self._communicator.members}

    def vote(self, weight: float = 0.0, added_weight: float = 0.0) -> Vote:
        saver, checks = self._saver, self.checks
        written_step, written_item = saver.written
        return Vote(
            has_notice=self._notice.has_come,
            joiner_waits=self._communicator.joiner_waits,
            may_admit=self.may_admit,
            is_behind=self.source is not None and self.source.is_behind,
            has_unsaved=saver.has_unsaved,
            save_is_due=saver.is_due,
            is_writing=saver.is_writing,
            written_step=written_step,
            written_item=written_item,
            is_checked=checks.is_checked,
            must_check=checks.must_check,
            may_check=checks.whole.has_time,
            may_compare_plain=checks.plain.has_time,
            plain_digest=checks.plain_digest(),
            data_digest=self.data_digest,
            settings_digest=self._trainee.settings_digest(),
            weight=weight,
            added_weight=added_weight,
            **self.meter.pace._asdict(),
        )

    def hear(self, votes: Records[Vote]) -> None:
        """Raises if the workers are not training alike. They would diverge in silence."""
        self._votes, self._are_fresh = votes, True
        position = self._machine.position
        if self.source and len({vote.data_digest for vote in everyone(votes)} - {0}) > 1:
            where = f"in step {position.step}, of epoch {position.cursor.epoch}"
            raise MismatchError(f"{self.source.disagreement} {where}. {self.source.remedy}")
        if len({vote.settings_digest for vote in everyone(votes)}) > 1:
            raise MismatchError(
                f"the workers' learning rates differ in step {position.step}. Pass the scheduler "
                "to Elastic, and step it only by what all share, such as the mean of the loss"
            )

    def poll(self) -> None:
        """Gathers the votes in a call of their own."""
        self.hear(self._communicator.gather(f"step {self._machine.position.step}", self.vote()))

    def poll_unless_heard(self) -> None:
        if not self._are_fresh:
            self.poll()

    def cross(self, point: Point) -> None:
        """Returns once the script may go on, or raises `Preemption`."""
        self.poll_unless_heard()
        step, min_workers = self._machine.position.step, self._communicator.min_workers
        while True:
            replicas = list(self.votes.values())
            self._saver.note_written(replicas)
            if (action := between_steps(replicas, point, step, min_workers)) is Action.GO:
                break
            self._perform(action)
            self.checks.compares_plain = False
            self.poll()
        self.checks.compares_plain = all(vote.may_compare_plain for vote in everyone(self.votes))
        self._are_fresh = False

    def note_step(self) -> None:
        """It is about to begin."""
        self.checks.note_change(steps=1)
        self._saver.mark()

    def forget_votes(self) -> None:
        """The script has run on since they were cast."""
        self._are_fresh = False

    def _perform(self, action: Action) -> None:
        match action:
            case Action.CHECK:
                self.checks.check()
            case Action.ALIGN:
                self.checks.align()
            case Action.ADMIT:
                self._entry.admit()
            case Action.SAVE | Action.SAVE_IN_BACKGROUND:
                self._saver.save(in_background=action is Action.SAVE_IN_BACKGROUND)
            case Action.PART:
                self._part()
            case Action.WAIT:
                with self._notice.exiting_at_once():
                    self._entry.admit()

    def _part(self) -> None:
        """Nobody goes until all have voted and saved, since one exit can end its siblings."""
        communicator = self._communicator
        if not any(vote.has_notice for vote in self.votes[communicator.id]):
            communicator.gather_bytes("parting", b"")
            return
        with contextlib.suppress(Exception):  # A sibling that left first has had it evicted.
            communicator.gather_bytes("parting", b"")
        self._notice.has_come = True
        communicator.leave(preemption := Preemption())
        raise preemption
