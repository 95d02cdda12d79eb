"""One worker's part in a run's checkpoints: it votes on them, and writes when it is its turn."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ringfold.api.communicator import Communicator, Training
from ringfold.elastic import writers
from ringfold.elastic.attempts import Attempts
from ringfold.elastic.last_step import LastStep
from ringfold.elastic.local.backlog import Backlog
from ringfold.elastic.machine import AFTER_AVERAGING, Machine, Phase
from ringfold.elastic.trainee import Trainee
from ringfold.elastic.votes import Replicas
from ringfold.process import supervision
from ringfold.state.checkpoints import Checkpoints
from ringfold.state.folder import START, Key, Place
from ringfold.state.ledger import Ledger
from ringfold.state.registry import CONSTANTS, Item, Placement
from ringfold.state.snapshots import Snapshot
from ringfold.state.writing import Attempt, Stale
from ringfold_protos.errors import RingfoldError

logger = logging.getLogger("ringfold")

# The others wait in a call meanwhile, which must not time out.
_WAIT_SECONDS = 0.5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# Periodic saves may fail for so many periods longer than a last one, which gives an operator time.
_PERIODS_OF_GRACE = 2
# Without calls, a worker waits so long for each that comes before it to begin writing.
_SECONDS_FOR_A_TURN, _MOST_TURNS = 1.0, 8
_TRIES_ON_NOTICE = 10


class Saver:
    """Without `checkpoints` it has nothing to do."""

    def __init__(
        self,
        communicator: Communicator,
        trainee: Trainee,
        machine: Machine,
        checkpoints: Checkpoints | None,
        every_seconds: float,
        backlog: Backlog | None,
        clock: Callable[[], float],
    ) -> None:
        self._backlog = backlog
        self.checkpoints, self.ledger = checkpoints, Ledger()
        self._communicator, self._machine = communicator, machine
        self._trainee, self._registry = trainee, trainee.registry
        self._every_seconds, self._clock = every_seconds, clock
        self._attempts = Attempts(clock, self._note_stale)
        self._last_step = LastStep(trainee, clock)
        self._due_at = clock() + every_seconds
        self._begun: Place = START
        """The newest place that the run has begun to save."""
        self._tried: Place = START
        """The newest that this worker has tried to write."""
        self._viewing: list[Attempt] = []
        """Those that read the state itself, and no copy."""
        self._turn = 0
        """How many workers come before this one as its folder's writer."""
        self._is_failing = False
        constants = self._registry.constants
        self._registry.items += [
            Item("ledger", Placement.OWN, self._save_ledger, self._load_ledger),
            Item(CONSTANTS, Placement.OWN, constants.save, constants.load),
        ]

    @property
    def place(self) -> Place:
        position = self._machine.position
        stage = max(2 * position.item - (position.terms is None), 0)
        lacking = sum(lot.size for lot in position.unmerged)
        return position.step, stage, -lacking - (self._backlog.size if self._backlog else 0)

    @property
    def run(self) -> int:
        return int(self._communicator.run_id[:8], 16)

    @property
    def cause(self) -> str:
        """Why this worker's last attempt failed, if it did."""
        return str(self._attempts.error or "")

    def report(self) -> Training:
        """For the coordinator. Any thread may call it."""
        ledger, step = self.ledger, self._machine.position.step
        age = max(time.time() - ledger.saved_at, 0.0) if ledger.saved_at else None
        return Training(step, self.checkpoints is not None, self._is_failing, ledger.newest[0], age)

    # Entering a run.

    def note_founding(self, *, has_resumed: bool) -> None:
        if has_resumed:
            saved_at = self.checkpoints.time_of_resumed if self.checkpoints else 0.0
            self._begun = self._tried = self._attempts.written = self.place
            self.ledger = self.ledger.with_whole(self.place, saved_at)
        if not self.ledger.lineage:
            self.ledger = replace(self.ledger, lineage=self._communicator.run_id[:16])
        self.find_label()

    def find_label(self) -> None:
        """Founders call it before and after a call of theirs, and then all see the same labels."""
        if self.checkpoints is not None:
            self.checkpoints.find_label(self.run)

    def note_join(self) -> None:
        if self.checkpoints is not None:
            self.checkpoints.note_join(Key(*self.place, self.run))

    def find_constants(self) -> None:
        """A founder's script has come to its first step."""
        if self.checkpoints is not None:
            self._registry.constants.begin(self._registry.pack().by_name())

    # Votes.

    def ballot(self) -> dict[str, Any]:
        """The fields of this worker's `Vote` that are about checkpoints."""
        if self.checkpoints is None:
            return {}
        attempts, is_in_a_step = self._attempts, self._machine.is_in_a_step
        attempts.collect()
        is_new, overtime = is_in_a_step or self.place != self._begun, attempts.seconds_past_patience
        return {
            "folder": self.checkpoints.label,
            "written_step": attempts.written[0],
            "written_stage": attempts.written[1],
            "written_balance": attempts.written[2],
            "save_is_due": is_new and self._clock() >= self._due_at,
            "may_hold": self._last_step.copies.has_time,
            "holds_unsaved": not self._turn and self._holds_unsaved,
            "is_writing": bool(attempts.running),
            "is_writing_this": not is_in_a_step
            and any(attempt.place == self.place for attempt in attempts.running),
            "failures": attempts.failures,
            "is_suspect": attempts.error is not None,
            "is_out_of_patience": overtime >= 0,
            "is_overdue": overtime >= _PERIODS_OF_GRACE * self._every_seconds,
            "is_superseded": attempts.is_superseded,
        }

    def hear(self, replicas: Replicas) -> None:
        if self.checkpoints is None:
            return
        crew, votes = self._crew(replicas), [vote for replica in replicas for vote in replica]
        self._attempts.note_written(crew.written)
        self._turn = crew.turns.index(self._communicator.rank)
        if (newest := writers.newest_saved(replicas)) and newest > self.ledger.newest:
            self.ledger = self.ledger.with_whole(newest, time.time())
        is_missed = self._begun > self.ledger.newest
        self._is_failing = is_missed and any(vote.failures for vote in votes)
        # The writer may also have been lost, and then nobody has seen a failure.
        if is_missed and not any(vote.is_writing for vote in votes):
            longest = max(_LONGEST_PAUSE_SECONDS, min(self._every_seconds / 10, 60))
            pause = _pause_after(max(vote.failures for vote in votes), longest)
            self._due_at = min(self._due_at, self._clock() + pause)

    # What the votes call for.

    def save_in_background(self) -> None:
        self._begun, self._due_at = self.place, self._clock() + self._every_seconds
        if self.checkpoints is None or self._turn or self._attempts.written == self.place:
            return
        if self._attempts.are_under_way:  # It has stalled, and each would keep a copy alive.
            self._attempts.note_failure(self.place, self._attempts.error or TimeoutError())
        else:
            self._start(*self._hold())

    def save(self, replicas: Replicas) -> None:
        """Takes a last save a little further. The state stays as it is until `go_on`."""
        self._begun = place = self.place
        if self.checkpoints is None:
            return
        crew, is_saved = self._crew(replicas), writers.newest_saved(replicas) == place
        is_begun = any(vote.is_writing_this for vote in crew.votes.values())
        if not self._turn and not is_begun and crew.owes(place, is_saved=is_saved):
            self.checkpoints.pause(_pause_after(self._attempts.failures, _WAIT_SECONDS))
            self._viewing.append(self._start(place, self._view()))
        if any(attempt.place == place for attempt in self._attempts.running):
            self._attempts.wait(_WAIT_SECONDS)

    def save_held(self) -> None:
        """The script is past the last whole step. A signal handler may call it."""
        with self._last_step.lending() as held:
            if held and self.checkpoints is not None and not self._turn and self._holds_unsaved:
                self._start(*held, tries=_TRIES_ON_NOTICE)

    def wait(self) -> None:
        self._attempts.wait(_WAIT_SECONDS)

    def go_on(self, *, holds: bool) -> None:
        """The script is about to run, and may change the state."""
        self._cancel_viewing()
        if (holds or self._last_step.expects_map(self.place[0])) and self._should_hold:
            self._hold()

    def mark(self) -> None:
        """A step begins."""
        if self.checkpoints is not None:
            self._last_step.mark(self.place)

    def unmark(self) -> None:
        """A merge changes the state in a way that no mark could take back."""
        self._last_step.unmark()

    def note_better_state(self) -> None:
        """A merge has made one for the same step, so any earlier copy must give way."""
        self._last_step.drop()

    def hold_start_of_step(self) -> None:
        """The step has changed nothing yet, and is about to change more than a mark would show."""
        self._last_step.unmark()
        if self._should_hold:
            self._hold()

    def note_map(self) -> None:
        """An evaluation inside a step may outlast a notice, which then needs the step's start."""
        if self._machine.may_have_updated:
            self._last_step.note_late_map(self.place[0])
        if self._machine.is_in_a_step and self._should_hold:
            may_be_updated = self._machine.may_have_updated
            with self._last_step.rewound(self.place, may_be_updated=may_be_updated) as is_whole:
                if is_whole:
                    self._hold()

    # Without the others.

    def save_alone(self) -> str:
        """After a `break`, which no call may follow. Returns the cause if it fails.

        The states have not been compared, so rank 0's must win.
        """
        with self._last_step.lending() as held:
            if held and held.place == self.place:  # The loop was left before the step counted.
                return self._write_alone(*held)
        return self._write_alone(self.place, replaces=self._communicator.rank == 0)

    def rescue(self, phase: Phase, *, is_in_an_item: bool) -> str:
        """The run has ended. Saves the last whole step, and returns the cause if that fails."""
        if self.checkpoints is None:
            return ""
        self._trainee.gradients.abandon()
        # An item's own code runs again after a resume, so its changes must not be saved.
        if phase is Phase.BETWEEN_STEPS or (phase is Phase.OUTSIDE and not is_in_an_item):
            return self._write_alone(self.place)
        may_be_updated = phase in AFTER_AVERAGING
        with self._last_step.rewound(self.place, may_be_updated=may_be_updated) as is_whole:
            if is_whole and phase is not Phase.OUTSIDE:
                return self._write_alone(self.place)
        with self._last_step.lending() as held:
            return self._write_alone(*held) if held else ""

    def announce(self) -> None:
        """Whoever sees a job end early wants to know first what it has kept."""
        if self.checkpoints is not None and (step := self.ledger.newest[0]):
            url = self.checkpoints.url
            logger.warning("step %d is saved in %s: start the job again to resume", step, url)

    def loss(self, cause: str) -> RingfoldError:
        """The error for a job that ends with steps that are saved nowhere."""
        step, saved = self.place[0], self.ledger.newest[0]
        self.give_up()
        supervision.tell_launcher(has_lost_steps=True)
        if not cause:
            return RingfoldError(
                f"the job was preempted at step {step} with nowhere to save its state. Set "
                "checkpoints= to a folder or a URL, on every worker"
            )
        newest = f"The newest checkpoint is of step {saved}" if saved else "There is no checkpoint"
        return RingfoldError(f"step {step} could not be saved, since {cause}. {newest}")

    def give_up(self) -> None:
        self._cancel_viewing()
        self.checkpoints = None

    def close(self) -> None:
        """Waits for what is being written, unless it hangs."""
        while self._attempts.running:
            self.wait()

    def _write_alone(
        self, place: Place, copy: Snapshot | None = None, *, replaces: bool = False
    ) -> str:
        """Without a `copy`, it writes the state as it is."""
        checkpoints, attempts = self.checkpoints, self._attempts
        self.close()
        if checkpoints is None or max(attempts.written, self.ledger.newest) >= place:
            return ""
        key, attempts.failures = Key(*place, self.run), 0
        wait = min(self._turn, _MOST_TURNS) * _SECONDS_FOR_A_TURN
        is_saved = checkpoints.await_other_writer(key, wait)
        while not (is_saved or attempts.is_superseded or attempts.seconds_past_patience >= 0):
            attempt = self._start(place, copy or self._view(), replaces=replaces)
            self.close()
            attempt.cancel()
            if copy and isinstance(attempt.error, Stale):
                return str(attempt.error)
            pause = _pause_after(attempts.failures, _WAIT_SECONDS)
            is_saved = attempts.written >= place or checkpoints.await_other_writer(key, pause)
            checkpoints.pause(0 if is_saved else pause)
        if is_saved:
            self.ledger = self.ledger.with_whole(place, time.time())
        return "" if is_saved else self.cause

    # Snapshots.

    @property
    def _holds_unsaved(self) -> bool:
        return self._last_step.held_place > max(self._attempts.written, self._tried)

    @property
    def _should_hold(self) -> bool:
        last_step, is_duty = self._last_step, self._last_step.is_small or not self._turn
        is_new = self.place > max(last_step.held_place, self._attempts.written)
        return self.checkpoints is not None and is_duty and is_new

    def _hold(self) -> tuple[Place, Snapshot]:
        return self._last_step.hold(self.place, is_in_use=lambda: self._attempts.are_under_way)

    def _view(self) -> Snapshot:
        return Snapshot.view(self._registry)

    def _start(self, place: Place, snapshot: Snapshot, **options: Any) -> Attempt:
        assert self.checkpoints is not None
        self._tried = max(self._tried, place)
        attempt = self.checkpoints.start(Key(*place, self.run), snapshot, self.ledger, **options)
        self._attempts.add(attempt)
        return attempt

    def _cancel_viewing(self) -> None:
        while self._viewing:
            self._viewing.pop().cancel()

    def _save_ledger(self) -> dict[str, Any]:
        """Without its time, which each worker reads off a clock of its own."""
        return {"lineage": self.ledger.lineage, "whole": self.ledger.whole}

    def _load_ledger(self, fields: dict[str, Any]) -> None:
        self.ledger = Ledger(**fields)

    def _note_stale(self) -> None:
        self._registry.constants.are_sure = False
        self._last_step.drop()

    def _crew(self, replicas: Replicas) -> writers.Crew:
        replica = self._communicator.replica
        return writers.crew_of(replicas, self._communicator.rank, replica.index if replica else 0)


def _pause_after(failures: int, longest: float) -> float:
    return min(_FIRST_PAUSE_SECONDS * math.pow(2, min(failures, 20)), longest) if failures else 0
