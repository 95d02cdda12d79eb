"""The training loop's state machine, and its decisions. Nothing here does any I/O.

A step is a fixed list of samples. The workers compute it in parts, average the parts in one call
that has the same outcome on all of them, and update their states alike. `commit` then moves the
position on, so the state and the position belong together only between two steps.

Each worker's `Vote` rides with the step's gradients. Between two steps every worker passes the same
votes to `between_steps`, does what that says, and votes again until it says to go on. Only there
do joiners enter, preempted workers leave, and checkpoints begin.
"""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ringfold.elastic import writers
from ringfold.elastic.votes import Replicas, Vote
from ringfold.state.folder import Place
from ringfold.state.position import Cursor, Position


class Phase(enum.Enum):
    OUTSIDE = enum.auto()
    """The script is in no loop over steps."""
    BETWEEN_STEPS = enum.auto()
    OPEN = enum.auto()
    """A step's body has begun, and nothing has been averaged."""
    COMPUTING = enum.auto()
    """The script is iterating over the step's micro-batches."""
    UPDATING = enum.auto()
    """The step has been averaged, so the script may have changed the state."""
    COMPUTING_AGAIN = enum.auto()
    """A further pass over the same micro-batches, as for a GAN's second network."""
    MAPPING = enum.auto()
    CLOSED = enum.auto()


class Event(enum.Enum):
    """Each value is what the script has done, for the error if it may not do that now."""

    BEGIN_ITEM = "epochs() cannot go on"
    BEGIN_LOOP = "another loop cannot begin"
    BEGIN_STEP = "the next step cannot begin"
    BEGIN_PASS = "a step cannot be iterated over"
    AVERAGE = "the step cannot be averaged"
    COMMIT = "the step cannot end"
    END_LOOP = "the loop cannot end"
    MEAN = "mean() cannot be called"
    MAP = "map() cannot be called"


_IN_A_STEP = Phase.OPEN, Phase.COMPUTING, Phase.UPDATING, Phase.COMPUTING_AGAIN
AFTER_AVERAGING = Phase.UPDATING, Phase.COMPUTING_AGAIN
_IN_SCRIPT = Phase.OUTSIDE, Phase.OPEN, Phase.UPDATING

TRANSITIONS: dict[tuple[Phase, Event], Phase] = {
    (Phase.OUTSIDE, Event.BEGIN_ITEM): Phase.OUTSIDE,
    (Phase.OUTSIDE, Event.BEGIN_LOOP): Phase.BETWEEN_STEPS,
    (Phase.BETWEEN_STEPS, Event.BEGIN_STEP): Phase.OPEN,
    (Phase.OPEN, Event.BEGIN_PASS): Phase.COMPUTING,
    (Phase.UPDATING, Event.BEGIN_PASS): Phase.COMPUTING_AGAIN,
    **{(phase, Event.AVERAGE): Phase.UPDATING for phase in _IN_A_STEP},
    (Phase.OPEN, Event.COMMIT): Phase.BETWEEN_STEPS,
    (Phase.UPDATING, Event.COMMIT): Phase.BETWEEN_STEPS,
    **{(phase, Event.END_LOOP): Phase.OUTSIDE for phase in (Phase.BETWEEN_STEPS, *_IN_A_STEP)},
    **{(phase, Event.MEAN): phase for phase in _IN_SCRIPT},
    **{(phase, Event.MAP): Phase.MAPPING for phase in _IN_SCRIPT},
}

_UNFINISHED = (
    "before the step's micro-batches have all been computed. Each worker has its own number of "
    "them, so finish the loop over the step first, and use step.add() inside it"
)
_WHY_NOT = {
    Phase.OUTSIDE: "since its loop has ended",
    Phase.COMPUTING: _UNFINISHED,
    Phase.COMPUTING_AGAIN: _UNFINISHED,
    Phase.MAPPING: "inside map(), whose function runs on one worker alone",
    Phase.CLOSED: "since this Elastic is closed: use it inside its `with` block",
}


class Machine:
    """One worker's phase, and the run's position. The loop's thread owns it."""

    def __init__(self, position: Position) -> None:
        self.phase = Phase.OUTSIDE
        self.position = position

    @property
    def is_in_a_step(self) -> bool:
        return self.phase in _IN_A_STEP

    @property
    def may_have_updated(self) -> bool:
        return self.phase in AFTER_AVERAGING

    def check(self, event: Event) -> None:
        if (self.phase, event) not in TRANSITIONS:
            why = _WHY_NOT.get(self.phase, "while a loop of this Elastic is still running")
            raise RuntimeError(f"{event.value} {why}")

    def move(self, event: Event) -> None:
        self.check(event)
        self.phase = TRANSITIONS[self.phase, event]

    def commit(self, cursor: Cursor, *, counts: bool = True) -> None:
        """The step's samples are in the state, and `cursor` stands after them."""
        self.move(Event.COMMIT)
        self.position = replace(self.position, step=self.position.step + counts, cursor=cursor)

    @contextlib.contextmanager
    def mapping(self) -> Iterator[None]:
        earlier = self.phase
        self.move(Event.MAP)
        try:
            yield
        finally:
            self.phase = earlier


class Point(enum.Enum):
    """What follows a boundary."""

    MORE = enum.auto()
    """A step, or an item of `epochs`."""
    REST_OF_ITEM = enum.auto()
    """The code after a loop, in an item of `epochs`."""
    END = enum.auto()


class Action(enum.Enum):
    CHECK = enum.auto()
    ALIGN = enum.auto()
    """Every worker takes rank 0's plain values."""
    ADMIT = enum.auto()
    SAVE = enum.auto()
    """Everyone waits a while for a checkpoint, which is begun unless it has been."""
    SAVE_IN_BACKGROUND = enum.auto()
    PART = enum.auto()
    """The workers that have had notice leave."""
    STAY = enum.auto()
    """Drained workers put off leaving, since the state would go with them."""
    FAIL = enum.auto()
    """Finished steps cannot be saved, and the job must not seem to be well."""
    WAIT = enum.auto()
    """Too few are left, until joiners come."""
    GO = enum.auto()


def between_steps(replicas: Replicas, point: Point, place: Place, min_workers: int) -> Action:
    votes = [vote for replica in replicas for vote in replica]
    if any(vote.is_superseded for vote in votes):
        return Action.FAIL
    staying = _staying(replicas)
    is_short = staying < min_workers
    saves = (is_short or point is Point.END) and writers.any_owes(replicas, place)
    saves_in_background = point is Point.MORE and not is_short and _save_is_due(votes)
    is_milestone = saves or saves_in_background or point is not Point.MORE
    if _check_is_due(votes, place[0], is_milestone=is_milestone):
        return Action.CHECK
    if any(len({vote.plain_digest for vote in each}) > 1 for each in zip(*replicas, strict=True)):
        return Action.ALIGN
    # Joiners enter before anyone leaves, since they may have to take over.
    if len(replicas) >= min_workers and _admits(votes, point, is_short=is_short):
        return Action.ADMIT
    if saves:
        return Action.SAVE
    if point is Point.END:
        is_lost = any(vote.folder for vote in votes) and writers.newest_saved(replicas) != place
        return Action.FAIL if is_lost else Action.GO
    if not staying and writers.newest_saved(replicas) != place:
        return Action.STAY if any(map(_can_wait, replicas)) else Action.FAIL
    if not is_short and any(vote.is_overdue for vote in votes) and writers.have_given_up(replicas):
        return Action.FAIL
    if saves_in_background:
        return Action.SAVE_IN_BACKGROUND
    if staying < len(replicas):
        return Action.PART
    return Action.WAIT if is_short else Action.GO


def during_map(replicas: Replicas, step: int, min_workers: int) -> Action:
    """A worker that has had notice leaves in the midst of a `map`, unless that would lose steps."""
    votes, staying = [vote for replica in replicas for vote in replica], _staying(replicas)
    if staying == len(replicas):
        return Action.GO
    if staying >= min_workers:
        return Action.PART
    if any(vote.holds_unsaved or vote.is_writing for vote in votes):
        return Action.SAVE
    saved = writers.newest_saved(replicas)
    may_part = saved is not None and saved[0] == step and not any(v.joiner_waits for v in votes)
    return Action.PART if may_part else Action.GO


def _staying(replicas: Replicas) -> int:
    return sum(not any(vote.has_notice for vote in replica) for replica in replicas)


def _can_wait(replica: Sequence[Vote]) -> bool:
    return all(vote.is_drained for vote in replica if vote.has_notice)


def _save_is_due(votes: Sequence[Vote]) -> bool:
    return any(vote.save_is_due for vote in votes) and not any(vote.is_writing for vote in votes)


def _check_is_due(votes: Sequence[Vote], step: int, *, is_milestone: bool) -> bool:
    if all(vote.is_checked for vote in votes):
        return False
    is_asked_for = any(vote.must_check for vote in votes) or all(vote.may_check for vote in votes)
    return is_milestone or is_asked_for or step.bit_count() == 1


def _admits(votes: Sequence[Vote], point: Point, *, is_short: bool) -> bool:
    """A joiner at the very end of an item's loop would have only the rest of that item to run."""
    is_convenient = point is not Point.REST_OF_ITEM and all(vote.may_admit for vote in votes)
    return (is_short or is_convenient) and any(vote.joiner_waits for vote in votes)
