"""Between two steps: casts this worker's vote, and does what the votes call for."""

import contextlib
import logging
from collections.abc import Callable
from typing import NoReturn

from ringfold.api.communicator import Communicator, Records, everyone
from ringfold.elastic import writers
from ringfold.elastic.checks import Checks
from ringfold.elastic.entry import Entry, Standing
from ringfold.elastic.local.merges import Merges
from ringfold.elastic.machine import Action, Machine, Point, between_steps, during_map
from ringfold.elastic.pace import PaceMeter
from ringfold.elastic.preemption import Preemption, PreemptionNotice
from ringfold.elastic.saving import Saver
from ringfold.elastic.sources.base import Source
from ringfold.elastic.trainee import Trainee
from ringfold.elastic.votes import Replicas, Vote
from ringfold_protos.errors import EvictedError, MismatchError

logger = logging.getLogger("ringfold")

_ON_NOTICE = Action.SAVE, Action.PART
_FOR_JOINERS = Action.ADMIT, Action.WAIT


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
        merges: Merges | None,
        clock: Callable[[], float],
    ) -> None:
        self.merges = merges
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
        checks, averages = self.checks, self.merges is None
        return Vote(
            has_notice=self._notice.has_come,
            is_drained=self._notice.can_wait,
            joiner_waits=self._communicator.joiner_waits,
            may_admit=self.may_admit,
            is_behind=self.source is not None and self.source.is_behind,
            **self._saver.ballot(),
            # Merges check what they change. A check could load the merged copy over local steps.
            is_checked=checks.is_checked or self._is_apart,
            must_check=checks.must_check or not averages,
            may_check=checks.whole.has_time,
            may_compare_plain=checks.plain.has_time and averages,
            plain_digest=checks.plain_digest(),
            data_digest=self.data_digest,
            settings_digest=self._trainee.settings_digest() if averages else 0,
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
        is_told = self._notice.has_come and len(list(everyone(self.votes))) == 1
        if self._is_apart and self._passes_without_call() and not is_told:
            return
        if is_told or self._is_apart:
            self.forget_votes()  # A lone worker need not wait for the next step to tell anyone.
        self._act_on_votes(point)
        while self.merges and self.source and point is Point.MORE and not self.merges.sites.form():
            self._act_on_votes(point)

    def merge_all(self, *, is_on_notice: bool = False) -> None:
        """Under local steps, gives all workers the same parameters."""
        if self.merges is not None and self._is_apart:
            step, is_in_step = self._machine.position.step, self._machine.is_in_a_step
            self._saver.unmark()
            self.merges.merge_all(step, self.vote, is_in_step=is_in_step, is_on_notice=is_on_notice)
            self.checks.note_change(steps=0)
            self.forget_votes()

    def align(self) -> None:
        """As `merge_all`, for a script that is about to use the whole model.

        Even if it is merged, the script may have swapped in an average that is this site's own.
        """
        if self.merges is not None and self._entry.standing is Standing.ARRIVED:
            self.merge_all()
            self.checks.check(is_thorough=False)

    @property
    def _is_apart(self) -> bool:
        return self.merges is not None and self.merges.outer.is_apart

    def _passes_without_call(self) -> bool:
        """Local steps go on, unless the votes that have come with a merge call for anything."""
        assert self.merges is not None
        if votes := self.merges.advance(self._machine.position.step, self.vote):
            self.hear(votes)
            self._saver.hear(replicas := list(self.votes.values()))
            place, min_workers = self._saver.place, self._communicator.min_workers
            if between_steps(replicas, Point.MORE, place, min_workers) is not Action.GO:
                return False
        if len(self._communicator.members) < self._communicator.min_workers:
            return False  # A call that carries no votes has shown a loss.
        self._go_on(Point.MORE, are_votes_new=bool(votes))
        return True

    def _act_on_votes(self, point: Point) -> None:
        self.poll_unless_heard()
        if self.merges is not None:
            self.merges.disregard_votes()
        saver, min_workers, has_hurried = self._saver, self._communicator.min_workers, False
        while True:
            saver.hear(replicas := list(self.votes.values()))
            if (action := between_steps(replicas, point, saver.place, min_workers)) is Action.GO:
                break
            if self._is_apart and action in _FOR_JOINERS:
                self.merge_all()
            elif self._is_apart and action in _ON_NOTICE and not has_hurried:
                self.merge_all(is_on_notice=(has_hurried := True))
            else:
                self._perform(action, replicas)
            self.checks.compares_plain = False
            self.poll()
        self.checks.compares_plain = all(vote.may_compare_plain for vote in everyone(self.votes))
        self._go_on(point, are_votes_new=True)

    def _go_on(self, point: Point, *, are_votes_new: bool) -> None:
        self._are_fresh = False
        may_hold = are_votes_new and all(v.may_hold for v in everyone(self.votes) if v.folder)
        self._saver.go_on(holds=(point is Point.MORE and may_hold) or point is Point.REST_OF_ITEM)

    @property
    def has_notice(self) -> bool:
        return self._notice.has_come

    def begin_map(self) -> None:
        self.forget_votes()  # A notice or a joiner may come meanwhile.
        self._saver.note_map()
        self.align()

    def interrupt_map(self) -> None:
        """Some worker has had notice. Returns if this one goes on, or raises `Preemption`."""
        communicator, step = self._communicator, self._machine.position.step
        while True:
            votes = communicator.gather("a notice during map", self.vote())
            self._saver.hear(replicas := list(votes.values()))
            action = during_map(replicas, step, communicator.min_workers)
            if action is Action.GO:
                if self._notice.has_come:
                    logger.warning("this worker has had notice, but must finish its evaluation")
                return
            if action is Action.PART:
                self._part(votes)
            else:
                self._saver.save_held()
                self._saver.wait()

    def note_step(self, *, is_extra: bool) -> None:
        """It is about to begin."""
        self.checks.note_change(steps=1)
        if self.merges is not None:
            self.merges.begin_step()
        if not is_extra:
            self._saver.mark()

    def forget_votes(self) -> None:
        """The script has run on since they were cast."""
        self._are_fresh = False

    def _perform(self, action: Action, replicas: Replicas) -> None:
        match action:
            case Action.CHECK:
                self.checks.check(is_thorough=all(v.may_check for v in everyone(self.votes)))
            case Action.ALIGN:
                self.checks.align()
            case Action.ADMIT:
                self._admit()
            case Action.SAVE:
                self._saver.save(replicas)
            case Action.SAVE_IN_BACKGROUND:
                self._saver.save_in_background()
            case Action.PART:
                self._part(self.votes)
            case Action.STAY:
                self._notice.put_off()
            case Action.FAIL:
                self._fail()
            case Action.WAIT:
                self._await_joiners(is_saved=writers.newest_saved(replicas) == self._saver.place)

    def _admit(self) -> None:
        self._entry.admit()
        self._notice.take_up()

    def _await_joiners(self, *, is_saved: bool) -> None:
        """A worker that is preempted meanwhile cannot know whether the others are too."""
        try:
            with self._notice.exiting_at_once(unless_it_can_wait=not is_saved):
                self._admit()
        except Preemption:
            if not is_saved:
                raise self._saver.loss(self._saver.cause) from None
            raise

    def _fail(self) -> NoReturn:
        votes = self.votes
        causes = self._communicator.gather_bytes("the causes", self._saver.cause.encode())
        told = [pair for m in causes for pair in zip(votes[m], causes[m], strict=True)]
        vote, cause = max(told, key=lambda pair: (pair[0].is_superseded, bool(pair[1])))
        if vote.is_superseded:
            self._saver.give_up()
            raise EvictedError(cause.decode())
        raise self._saver.loss(cause.decode())

    def _part(self, votes: Records[Vote]) -> None:
        """Nobody goes until all have voted and saved, since one exit can end its siblings."""
        communicator = self._communicator
        staying = {m for m, replica in votes.items() if not any(v.has_notice for v in replica)}
        if communicator.id in staying:
            communicator.gather_bytes("parting", b"")
            return
        with contextlib.suppress(Exception):  # A sibling that left first has had it evicted.
            if not staying <= communicator.gather_bytes("parting", b"").keys():
                return  # One that was to keep the state has been lost since it voted.
        if not staying:
            self._saver.announce()
        self._notice.has_come = True
        communicator.leave(preemption := Preemption())
        raise preemption
