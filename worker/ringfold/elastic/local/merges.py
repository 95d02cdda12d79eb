"""Takes each fragment to its merges, in asynchronous calls that also carry the workers' votes.

All workers begin a merge after the same step, and take its result a fixed number of steps later,
however soon it has come. So they learn of losses, and of each other's votes, after the same step.
"""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ringfold.api.communicator import Communicator, Merged, Records, everyone
from ringfold.elastic.local import settings
from ringfold.elastic.local.backlog import Backlog, Dealt
from ringfold.elastic.local.fragments import due_after
from ringfold.elastic.local.outer import Cut, Outer
from ringfold.elastic.local.settings import Local
from ringfold.elastic.local.sites import Sites
from ringfold.elastic.local.waiting import Waiting, advice
from ringfold.elastic.local.wishes import Wishes
from ringfold.elastic.trainee import Trainee
from ringfold.elastic.votes import Vote
from ringfold.state.position import Lot
from ringfold.state.registry import Item, Placement
from ringfold.values.dtypes import Array
from ringfold_protos.errors import MismatchError

logger = logging.getLogger("ringfold")

# Where merges are further apart than this, votes go in calls of their own.
_SECONDS_BETWEEN_VOTES = 1.0
_LEAST_STEPS_BETWEEN_VOTES = 2
# Merges that training waits for go in calls of this size. Smaller ones would cost more round trips,
# and larger ones more memory.
_BYTES_AT_ONCE = 16 << 20
_FEWEST_CALLS_OF_A_LARGE_MODEL = 8
# A machine that has had notice may be gone in 30 s, and has yet to save.
_SECONDS_ON_NOTICE = 10.0
# Each hop of a ring rounds the sum again. With more, the remainders would grow from merge to merge.
_MOST_MEMBERS_FOR_INT4 = 16

_COPIES_DIFFER = (
    "the workers' merged copies of the model differ. Most likely each has changed its parameters "
    "in a way of its own after they were merged for an evaluation. Evaluate before a step's "
    "micro-batches or after its update, and swap in other weights only inside the function of "
    "map(). If the script does all that, suspect a host's memory"
)
_OWN_LOSS = (
    "Under Local each worker has a loss of its own, so let only elastic.step, or the results of "
    "map and mean, decide when the script makes a call"
)


class Trained(NamedTuple):
    """One step's part in the merges."""

    dealt: Dealt
    paid: Collection[Lot]
    weights: Array
    """This worker's site's, for each fragment."""


@dataclass
class _Flight:
    cuts: list[Cut]
    until: int
    """By the backlog's clock, as is `lands_at`."""
    lands_at: int
    name: str
    changes: Array
    weights: Array
    has_changed: dict[str, bool]
    vote: Vote
    may_repeat: bool
    has_fresh_votes: bool = True
    wait: Callable[[], Merged[Vote]] = field(init=False)


class Merges:
    """The loop's thread owns it."""

    def __init__(
        self,
        local: Local,
        compress: str | None,
        communicator: Communicator,
        trainee: Trainee,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        parameters = trainee.train_apart(extrapolates=settings.extrapolates(local))
        self.fragments = self._scheduled = settings.count_of_fragments(local, parameters.nbytes)
        if not local.delay:  # Each that is scheduled is then merged in parts, one after another.
            calls = min(parameters.nbytes / _BYTES_AT_ONCE, _FEWEST_CALLS_OF_A_LARGE_MODEL)
            self.fragments *= max(math.ceil(calls / self._scheduled), 1)
        self.terms = settings.terms_of(local, compress)
        self.outer, self.backlog = Outer(local, parameters, self.fragments), Backlog(self.fragments)
        self.sites, self.waiting = Sites(local.site, communicator, trainee), Waiting(local, clock)
        self.step_in_hand: Trained | None = None
        """It counts once it is committed, or once a merge has taken its update."""
        self.is_paused = False
        """From a merge of everything inside a step, until that step computes again or ends."""
        self.is_landing = False
        self.is_leaving = False
        """Whether the script has broken out of its loop, which the others may not have."""
        self.wishes = Wishes()
        self.local, self._compress, self._communicator = local, compress, communicator
        self._clock = clock
        self._at_once = max(_BYTES_AT_ONCE * self.fragments // max(parameters.nbytes, 1), 1)
        self._flights: collections.deque[_Flight] = collections.deque()
        self._weights = np.zeros(self.fragments)
        self._changed: set[int] = set()
        """The fragments that the script may have changed since their last cut."""
        self._voted_at, self._steps_between_votes = 0, _LEAST_STEPS_BETWEEN_VOTES
        self._has_advised = False

        registry = trainee.registry
        registry.amend = self.outer.stand_in
        registry.items += [
            Item("outer", Placement.SAME, self.outer.save_momentum, self.outer.load_momentum),
            Item("wishes", Placement.OWN, lambda: self.wishes.granted, self.wishes.load),
        ]

    @property
    def is_merged(self) -> bool:
        """Whether no step has been taken since all workers last had the same model."""
        return self.backlog.is_merged and self.step_in_hand is None

    def begin_step(self) -> None:
        if not self.outer.is_apart:
            self._voted_at = self.backlog.clock
            self._steps_between_votes = _LEAST_STEPS_BETWEEN_VOTES
        self.outer.follow()
        self._changed = set(range(self.fragments))
        self.waiting.note_step()

    def resume(self) -> None:
        """A change during the pause, as back to the best weights, is no part of training."""
        if self.is_paused:
            self.is_paused = False
            self.outer.start_afresh()

    @contextlib.contextmanager
    def before_update(self) -> Iterator[None]:
        """A merge inside it leaves the step in hand for the next, though it has been averaged."""
        step, self.step_in_hand = self.step_in_hand, None
        yield
        self.resume()
        self.step_in_hand = step

    def count_step(self) -> None:
        self.resume()
        if (step := self.step_in_hand) is not None:
            self.backlog.note_step(step.dealt, step.paid)
            self._weights += step.weights
        self.step_in_hand = None

    def advance(self, step: int, vote: Callable[[], Vote]) -> Records[Vote] | None:
        """Once `step` steps are done. Returns the newest votes, if any have come."""
        clock = self.backlog.clock
        votes = self._land_until(clock)
        # A skipped step moves no clock, so a fragment's last merge may yet be under way.
        busy = {cut.fragment for flight in self._flights for cut in flight.cuts}
        wholes = due_after(step, self.local.steps, self._scheduled)
        parts = self.fragments // self._scheduled
        due = [f for f in range(self.fragments) if f // parts in wholes and f not in busy]
        name = f"a merge after step {step}"
        while not self.local.delay and len(due) > self._at_once:
            self._start(name, due[: self._at_once], vote(), 0)
            self._land_until(clock)
            del due[: self._at_once]
        if due or clock - self._voted_at >= self._steps_between_votes:
            delay = self.local.delay if due else self._steps_between_votes
            self._start(name, due, vote(), delay)
        return self._land_until(clock) or votes

    def merge_all(
        self, step: int, vote: Callable[[], Vote], *, is_in_step: bool, is_on_notice: bool = False
    ) -> None:
        """All workers then have the same model, unless `is_on_notice` and it takes too long."""
        self.count_step()
        deadline = self._clock() + _SECONDS_ON_NOTICE if is_on_notice else math.inf
        self._land_until(math.inf)
        at_once = 1 if is_on_notice else self._at_once
        while due := sorted(self._changed, key=self._staleness)[:at_once]:
            own = vote()._replace(is_out_of_time=self._clock() >= deadline)
            self._start(f"the merge of all after step {step}", due, own, 0)
            votes = self._land_until(math.inf) or {}
            if self._changed and any(each.is_out_of_time for each in everyone(votes)):
                return
        self.outer.is_apart = self.is_paused = is_in_step
        self._changed = set(range(self.fragments)) if is_in_step else set()

    def disregard_votes(self) -> None:
        """Newer ones have overtaken those that are on their way."""
        for flight in self._flights:
            flight.has_fresh_votes = False

    def _staleness(self, fragment: int) -> tuple[int, int]:
        return self.backlog.merged_until[fragment], fragment

    def _start(self, name: str, fragments: Sequence[int], vote: Vote, delay: int) -> None:
        clock, site_size = self.backlog.clock, self.sites.size
        steps = {each: clock - self.backlog.merged_until[each] for each in fragments}
        # What a script changes outside any step has no samples, and all sites count alike.
        weights = np.array([self._weights[f] if steps[f] else 1.0 for f in fragments]) / site_size
        cuts, changes, has_changed = self.outer.cut(steps, weights.tolist(), keeps=delay > 0)
        self._weights[fragments] = 0
        self._changed.difference_update(fragments)
        vote = vote._replace(
            merged_digest=self.outer.digest,
            site_size=site_size,
            waiting_share=self.waiting.share * self.waiting.is_steady,
            step_seconds=self.waiting.step_seconds,
            wishes=self.wishes.tell(),
        )
        self._voted_at = clock
        flight = _Flight(
            cuts,
            clock,
            clock + delay,
            name,
            changes,
            weights,
            has_changed,
            vote,
            not self.is_leaving,
        )
        self._send(flight)
        self._flights.append(flight)

    def _send(self, flight: _Flight) -> None:
        is_too_coarse = len(self._communicator.members) > _MOST_MEMBERS_FOR_INT4
        compress = "int8" if self._compress == "int4" and is_too_coarse else self._compress
        flight.wait = self._communicator.start_merge(
            flight.name,
            flight.changes.view(flight.changes.real.dtype),
            [*flight.weights, *flight.has_changed.values()],
            flight.vote,
            compress if flight.cuts else None,
        )

    def _send_again(self, flight: _Flight) -> None:
        """The later ones too, or a site that is missing from this one could count in those."""
        for each in (flight, *self._flights):
            self._send(each)

    def _land_until(self, clock: float) -> Records[Vote] | None:
        votes = None
        while any(flight.lands_at <= clock for flight in self._flights):
            flight = self._flights.popleft()
            members, start = self._communicator.members, self._clock()
            merged = self._await_whole_sites(flight)
            if members == self._communicator.members:  # A loss says nothing of the link.
                self.waiting.note_wait(self._clock() - start)
            self._hear(merged.records)
            self._land(flight, merged)
            votes = merged.records if flight.has_fresh_votes else votes
        return votes

    def _await_whole_sites(self, flight: _Flight) -> Merged[Vote]:
        """A site's workers each send an equal part. If one is lost, the others make up for it."""
        while True:
            merged = self._await(flight)
            sizes = collections.Counter(self.sites.of[member] for member in merged.records)
            if not flight.cuts or all(
                votes[0].site_size == sizes[self.sites.of[member]]
                for member, votes in merged.records.items()
            ):
                return merged
            size = sizes[self.sites.of[self._communicator.id]]
            flight.changes *= (factor := flight.vote.site_size / size)
            flight.weights *= factor
            flight.vote = flight.vote._replace(site_size=size)
            self._send_again(flight)

    def _await(self, flight: _Flight) -> Merged[Vote]:
        """A worker that breaks out of its loop alone makes another call once, and then leaves."""
        for _ in self._communicator.members if flight.may_repeat else ():
            with contextlib.suppress(MismatchError):
                return flight.wait()
            self._send_again(flight)
        try:
            return flight.wait()
        except MismatchError as error:
            error.add_note(_OWN_LOSS)
            raise

    def _land(self, flight: _Flight, merged: Merged[Vote]) -> None:
        self.is_landing = True
        total = merged.total.view(dtype := flight.changes.dtype)
        weights, changers = merged.weights[: len(flight.cuts)], merged.weights[len(flight.cuts) :]
        unchanged = {x for x, count in zip(flight.has_changed, changers, strict=True) if not count}
        for cut, own, weight in zip(flight.cuts, flight.weights, weights, strict=True):
            self.outer.land(cut, total, weight, unchanged)
            if merged.remainder is not None:
                self.outer.carry(cut, merged.remainder.view(dtype), float(own), weight)
        sites = {self.sites.of[member] for member in merged.records}
        self.backlog.note_merge((cut.fragment for cut in flight.cuts), flight.until, sites)
        self.is_landing = False

    def _hear(self, records: Records[Vote]) -> None:
        for counterparts in zip(*records.values(), strict=True):
            if len({vote.merged_digest for vote in counterparts}) > 1:
                raise MismatchError(_COPIES_DIFFER)
        votes = list(everyone(records))
        for vote in votes:
            self.wishes.granted |= vote.wishes
        if seconds := max(vote.step_seconds for vote in votes):
            steps = math.ceil(_SECONDS_BETWEEN_VOTES / seconds)
            self._steps_between_votes = max(steps, _LEAST_STEPS_BETWEEN_VOTES)
        share = min(vote.waiting_share for vote in votes) if len(records) > 1 else 0
        if not self._has_advised and (text := advice(self.local, self._scheduled, share)):
            self._has_advised = True
            if self._communicator.rank == 0:
                logger.warning("%s", text)
