"""The policy that averages every step.

Each worker adds up its own micro-batches, and the workers then average their sums. If one is lost
before that has ended, the others share out its micro-batches, add them to their own sums, and
average again. So a step always holds the same samples, and each of them once.

A weighted mean travels as a plain one. Each micro-batch is scaled by its weight over a unit that
all workers know beforehand. The votes bring the true total, and one more factor makes up for that.
"""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ringfold.api.communicator import Members, Team
from ringfold.elastic.assignment import Turn, bounds, deal
from ringfold.elastic.checks import IN_A_STEP
from ringfold.elastic.loop import Loop
from ringfold.elastic.machine import Event
from ringfold.elastic.pace import agreed_costs
from ringfold.elastic.policies.closing import Closed, close_round
from ringfold.elastic.policies.sums import Sums
from ringfold.elastic.sources.base import Piece, Work
from ringfold.elastic.votes import Vote
from ringfold.process.heap import HeapCeiling
from ringfold.state.position import Cursor
from ringfold.values.pool import pool
from ringfold_protos.errors import MismatchError

_NO_MEAN: Any = object()


@dataclass
class _MicroBatch:
    seed: int
    weight: float
    counts: bool
    unit: float
    ends_round: bool
    has_begun_backward: bool = False
    has_added: bool = False

    def begin_pass(self) -> float:
        self.has_begun_backward = True
        return self.weight / self.unit

    def is_last(self) -> bool:
        return self.ends_round

    def end_pass(self) -> None:
        """The step's iteration does the averaging."""


class AverageEveryStep:
    """The policy itself, which holds what outlasts a step."""

    def __init__(self) -> None:
        self.sums, self.heap = Sums(), HeapCeiling()

    def step(self, loop: Loop, work: Work) -> "AveragedStep":
        return AveragedStep(loop, work, self)


class AveragedStep:
    """One step of `steps`. The script may go over its micro-batches more than once."""

    gain = 1.0
    """It multiplies the mean of the gradients, for a framework that has divided the loss itself."""
    _shares_in_fractions = False

    def __init__(self, loop: Loop, work: Work, policy: AverageEveryStep) -> None:
        self.loop, self._work, self._sums, self._heap = loop, work, policy.sums, policy.heap
        self.team, self._trainee = self._own_team(), loop.trainee
        self._step = loop.machine.position.step
        turns = self._trainee.division.turns(self._pieces(work, self._step))
        self._costs = self._agreed_costs(len(turns))
        self._stand_in, self._turns = turns[0][0], self._take_on(turns)
        pieces = [piece for turn in self._turns for piece in turn]
        self._largest = max(self._stand_in.size, *(piece.size for piece in pieces))
        # With the first unit, equal shares need no factor afterwards. With the second, full
        # micro-batches need none before, which would cost a pass over the gradients for each.
        takers = len(self.team.members) * self._trainee.division.parts
        self._added_unit = sum(piece.size for piece in pieces) / takers
        self._unit = self._added_unit if self._trainee.gradients.may_overflow else self._largest
        self._own_turns: Sequence[Turn] = ()
        """Those that this worker has yet to begin in this round."""
        self._micro_batch: _MicroBatch | None = None
        self._weight = self._added_weight = 0.0
        self._passes = 0
        self._mean = _NO_MEAN

    @property
    def seed(self) -> int:
        if self._micro_batch is not None:
            return self._micro_batch.seed
        return self.loop.seed("averaged", self._passes, step=self._step)

    def micro_batches(self) -> Iterator[Any]:
        team, machine = self.team, self.loop.machine
        checks = self.loop.boundary.checks
        if machine.position.step != self._step:
            raise RuntimeError("a step cannot be iterated over after the next has begun")
        machine.move(Event.BEGIN_PASS)
        self._begin_sums()
        held: dict[int, list[Turn]] = {member: [] for member in team.members}
        missing, is_timed = self._turns, self._passes == 0
        while True:
            dealt = self._deal(missing)
            own = dealt.get(team.id, ())
            with checks.guarding(IN_A_STEP) if own else contextlib.nullcontext():
                yield from self._compute(own, is_timed=is_timed)
            for member, turns in dealt.items():
                held[member] += turns
            if closed := (yield from self._average(held)):
                break
            is_timed = False
            self._trainee.gradients.recall()
            # A survivor has more micro-batches, but must need no more memory than it did.
            pool.release_idle(0)
            self._heap.set_at_peak()
            missing = self._to_repeat(held)
        self._take(closed)
        machine.move(Event.AVERAGE)
        self._passes += 1
        self._trainee.seed(self.seed)

    def weigh(self, weight: float) -> None:
        micro_batch = self._current("weigh")
        if micro_batch.has_begun_backward or micro_batch.has_added:
            raise RuntimeError("weigh must come before the micro-batch's backward and its add")
        if self._trainee.gradients.may_overflow:
            raise TypeError(
                "weighed gradients could overflow in float16: keep the parameters in float32 under "
                "autocast, or in bfloat16"
            )
        micro_batch.weight = weight * micro_batch.counts

    def add(self, x: Any, weight: float | None) -> None:
        micro_batch = self._current("add")
        if micro_batch.has_added:
            raise RuntimeError("a micro-batch adds one value: pass a pytree, such as (loss, grads)")
        weight = micro_batch.weight if weight is None else weight * micro_batch.counts
        self._sums.add(x, weight / self._added_unit)
        self._added_weight += weight
        micro_batch.has_added = True

    def mean(self) -> Any:
        if self.loop.machine.position.step != self._step:
            raise RuntimeError("this step is over. Call step.mean() within it, and keep the result")
        if self._mean is _NO_MEAN:
            raise RuntimeError(
                "step.mean() belongs after a loop over the step, whose micro-batches call step.add"
            )
        return self._mean

    def cursor_if_left(self) -> Cursor | None:
        return self._work.after if self._passes else None

    def finish(self) -> None:
        """A step that the script has not iterated over is skipped."""
        self.loop.commit(self._work.after)
        self._mean = _NO_MEAN

    def is_repeated(self, piece: Piece) -> bool:
        """Whether it is of an earlier step."""
        return False

    # Who computes what.

    def _own_team(self) -> Team:
        return self.loop.communicator

    def _take_on(self, turns: list[Turn]) -> list[Turn]:
        """Those that the team computes."""
        return turns

    def _part_of_later(self, turns: list[Turn], step: int) -> Sequence[Turn]:
        """The same for a later step, unless something changes."""
        return turns

    def _to_repeat(self, held: dict[int, list[Turn]]) -> list[Turn]:
        lost = [member for member in held if member not in self.team.members]
        return [turn for member in lost for turn in held.pop(member)]

    def _pieces(self, work: Work, step: int) -> list[Piece]:
        division, micro_batch = self._trainee.division, self.loop.options.micro_batch
        replicas = max(self.loop.machine.position.founders, len(self.loop.communicator.members))
        pieces: list[Piece] = []
        for batch in work.batches:
            if micro_batch is None:
                sizes = division.even_sizes(batch.size, replicas * division.parts)
            else:
                sizes = division.consecutive_sizes(batch.size, micro_batch)
            for start, stop in bounds(sizes):
                pieces.append(Piece(batch, start, stop, self.loop.seed(len(pieces), step=step)))
        return pieces

    def _agreed_costs(self, count: int) -> dict[int, float]:
        boundary, votes = self.loop.boundary, self.loop.boundary.votes
        slowest = (max(replica, key=lambda vote: vote.usual_seconds) for replica in votes.values())
        paces = [vote.pace for vote in slowest]
        agreed = agreed_costs(paces, count, in_fractions=self._shares_in_fractions)
        costs = dict(zip(votes, agreed, strict=True))
        boundary.meter.cost = costs[self.loop.communicator.id]
        return costs

    def _deal(self, turns: Sequence[Turn]) -> dict[int, Sequence[Turn]]:
        return deal(turns, self._costs_of(self._ready(self.team.members)))

    def _costs_of(self, members: Sequence[int]) -> dict[int, float]:
        """A site may hear of a loss later than the run does."""
        return {member: self._costs.get(member, 1.0) for member in members}

    def _ready(self, members: Members) -> Sequence[int]:
        """A worker that is behind in a stream gets nothing, unless all are."""
        votes = self.loop.boundary.votes
        ready = [m for m in members if not any(vote.is_behind for vote in votes.get(m, ()))]
        return ready or members

    def forecast(self) -> Iterator[Piece]:
        division, own = self._trainee.division, self.team.id
        costs = self._costs_of(self.team.members)
        steps = (
            self._part_of_later(division.turns(self._pieces(work, step)), step)
            for step, work in self.loop.later_works(self._work.after)
        )
        later = (turn for turns in steps for turn in deal(turns, costs)[own])
        # A hot spare would otherwise search all the steps to come for a piece of its own.
        is_spare = not deal(self._turns, costs)[own]
        return (
            division.own(turn)[0]
            for turn in itertools.chain(self._own_turns, () if is_spare else later)
        )

    # One round.

    def _begin_sums(self) -> None:
        self._trainee.gradients.begin_sums()
        self._sums.clear()
        self._weight = self._added_weight = 0.0
        self._mean = _NO_MEAN

    def _compute(self, turns: Sequence[Turn], *, is_timed: bool) -> Iterator[Any]:
        source, meter = self.loop.source, self.loop.boundary.meter
        meter.start()
        for number, turn in enumerate(turns, 1):
            self._own_turns = turns[number:]
            piece, counts = self._trainee.division.own(turn)
            loaded = self._load(piece)
            with self._computing(piece, counts=counts, is_last=number == len(turns)):
                yield loaded
            self._heap.enforce()
        self._trainee.gradients.send_buckets()
        while not self._sums.is_ready and source.meanwhile and source.meanwhile():
            pass
        self._sums.wait()
        if is_timed:
            meter.stop(sum(turn[0].size for turn in turns) / self._largest)

    def _load(self, piece: Piece) -> Any:
        return self.loop.source.load(piece)

    @contextlib.contextmanager
    def _computing(self, piece: Piece, *, counts: bool, is_last: bool) -> Iterator[None]:
        trainee = self._trainee
        micro_batch = _MicroBatch(piece.seed, piece.size * counts, counts, self._unit, is_last)
        self._micro_batch = micro_batch
        if not counts:
            trainee.buffers.hold()
        trainee.seed(piece.seed)
        try:
            with trainee.gradients.computing(micro_batch):
                yield
        finally:
            trainee.buffers.release()
            self._micro_batch = None
        self._weight += micro_batch.weight

    def _average(self, held: dict[int, list[Turn]]) -> Generator[Any, None, Closed | None]:
        """Returns None if a worker has been lost. It may yield one stand-in micro-batch."""
        members = tuple(held)
        # The buffers are those of the first worker that has computed anything.
        first = next(member for member, turns in held.items() if turns)
        if not all(held.values()):
            yield from self._share_template([first])
        self._before_closing()
        while self.team.members == members:
            try:
                return self._close(members.index(first))
            except MismatchError:
                # The script may have passed over every one of some worker's micro-batches.
                if not (yield from self._share_template(members)):
                    raise
        return None

    def _close(self, root: int) -> Closed | None:
        vote = self.loop.boundary.vote(self._weight, self._added_weight)
        return close_round(self.loop, self.team, vote, self._sums.to_send(), root)

    def _before_closing(self) -> None:
        """A call in here counts only if the round does."""

    def _share_template(self, tellers: Sequence[int]) -> Generator[Any, None, bool]:
        """Workers that have added nothing learn what the others have. Returns whether any had to.

        If that is a tree of the script's own classes, which this worker has never met, then only
        the script can make one. So it gets a stand-in micro-batch, which has no weight.
        """
        team, source = self.team, self.loop.source
        own = self._sums.describe() if team.id in tellers else b""
        replicas = team.gather_bytes("what the step adds", own, source.meanwhile).values()
        index = team.replica.index if team.replica else 0
        text = max(replica[index] for replica in replicas)
        if text and self._sums.is_empty and not self._sums.become_zeros(text):
            loaded = source.load_any(piece := self._stand_in)
            with self._computing(piece, counts=False, is_last=False):
                yield loaded
            if self._sums.is_empty:
                raise RuntimeError(
                    "this worker has added nothing, and cannot make what the others have. To leave "
                    "a micro-batch out, call step.add with weight=0"
                )
        return any(any(each) and not all(each) for each in zip(*replicas, strict=True))

    def _take(self, closed: Closed) -> None:
        votes = list(self.loop.boundary.votes.values())

        def mean_of(weight_of: Callable[[Vote], float]) -> float:
            return sum(statistics.fmean(map(weight_of, each)) for each in votes) / len(votes)

        self._take_means(closed, mean_of(lambda v: v.weight), mean_of(lambda v: v.added_weight))

    def _take_means(self, closed: Closed, weight: float, added_weight: float) -> None:
        """The weights are means over the team's workers."""

        def scale(unit: float, weight: float) -> float:
            factor = unit / weight if weight else 1.0
            return 1.0 if math.isclose(factor, 1.0, rel_tol=1e-15) else factor

        gain = scale(self._unit * self.gain, weight)
        self._trainee.gradients.take(closed.last_bucket, closed.flags, gain)
        if not self._sums.is_empty:
            added = closed.added
            if self._trainee.division.parts > 1:
                added = self.team.mean_among_siblings("what the step adds", added)
            self._mean = self._sums.mean(added, scale(self._added_unit, added_weight))

    def _current(self, word: str) -> _MicroBatch:
        if self._micro_batch is None:
            raise RuntimeError(f"{word} belongs inside the loop over the step's micro-batches")
        return self._micro_batch
