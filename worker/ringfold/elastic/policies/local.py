"""The policy of local steps: a site averages only its own part of a step.

The step's micro-batches are dealt out among all the members, just as when they average. With them
go any that are owed since a site was lost. Those come first, and their gradients are cleared in
the fragments that have merged them already.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ringfold.api.communicator import Team
from ringfold.elastic.assignment import Turn, deal
from ringfold.elastic.local.backlog import Dealt
from ringfold.elastic.local.fragments import per_element
from ringfold.elastic.local.merges import Trained
from ringfold.elastic.loop import Loop
from ringfold.elastic.policies.averaging import AveragedStep, AverageEveryStep
from ringfold.elastic.policies.closing import Closed, close_round
from ringfold.elastic.sources.base import Piece, Work
from ringfold.state.position import Cursor, Lot
from ringfold.values.dtypes import Array
from ringfold.values.leaves import kind_of
from ringfold.values.portable import Description, host_array, rebuilt
from ringfold.values.tree import flatten, unflatten

logger = logging.getLogger("ringfold")


class MergeNowAndThen(AverageEveryStep):
    def step(self, loop: Loop, work: Work) -> "LocalStep":
        return LocalStep(loop, work, self)


class LocalStep(AveragedStep):
    """One step of `steps` under `Local`."""

    def __init__(self, loop: Loop, work: Work, policy: AverageEveryStep) -> None:
        assert loop.boundary.merges is not None
        self._merges = merges = loop.boundary.merges
        self._paid = merges.backlog.due(1 if work.is_extra else loop.steps_left)
        self._owed_to: dict[tuple[int, ...], Array] = {}
        """For each micro-batch that is trained on again, the fragments in which it counts."""
        self._tally = np.zeros((2, merges.fragments + 1))
        """The weights of the gradients and of what was added, in each fragment and in all."""
        self._dealt: Dealt = {}
        self._is_idle = False
        """Whether it is a hot spare, whose update then needs a stand-in's gradient of zeros."""
        self._shares_in_fractions = merges.local.delay > 0
        super().__init__(loop, work, policy)

    def micro_batches(self) -> Iterator[Any]:
        if self._passes and self._merges.is_paused:
            raise RuntimeError(
                "this step has been merged for an evaluation, so it cannot be iterated over again. "
                "Under Local, evaluate after the step's last update"
            )
        self._merges.resume()
        yield from super().micro_batches()

    def cursor_if_left(self) -> Cursor | None:
        return self._work.after if self._work.is_extra else super().cursor_if_left()

    def finish(self) -> None:
        if self._work.is_extra and not self._passes:
            logger.warning("the script has skipped a step, and with it lost micro-batches")
            self._merges.backlog.note_step({}, self._paid)
        if self._passes:
            self.loop.boundary.meter.add_to_last()  # A slow worker is slow in its update too.
        if self._passes and not self._merges.is_paused:
            self._trainee.check_is_merged_state(is_updated=True)
        super().finish()

    def is_repeated(self, piece: Piece) -> bool:
        return _key_of(piece) in self._owed_to

    # Who computes what.

    def _own_team(self) -> Team:
        return self._merges.sites.team

    def _take_on(self, turns: list[Turn]) -> list[Turn]:
        division, work = self._trainee.division, self._work
        lots: list[tuple[Lot, Turn]] = []
        for lot in self._paid:
            batches = self.loop.source.take_again(lot.at, lot.batches)
            pieces = [Piece(batches[offset], *rest) for offset, *rest in lot.pieces]
            self._owed_to |= dict.fromkeys(map(_key_of, pieces), np.array(lot.fragments, float))
            lots += [(lot, turn) for turn in division.turns(pieces)]
        if not work.is_extra:
            whole = Lot(work.at, len(work.batches), (), (True,) * self._merges.fragments)
            lots += [(whole, turn) for turn in turns]
        dealt = self._by_site(lots, self._ready(self.loop.communicator.members), self._step)
        self._dealt = {site: [_lot_of(*each) for each in own] for site, own in dealt.items()}
        own = [turn for _, turn in dealt.get(self._own_site, ())]
        self._is_idle = not own
        return own or turns[:1]

    def _part_of_later(self, turns: list[Turn], step: int) -> Sequence[Turn]:
        return self._by_site(turns, self.loop.communicator.members, step).get(self._own_site, ())

    def _by_site(
        self, turns: Sequence[Any], members: Sequence[int], step: int
    ) -> dict[int, list[Any]]:
        by_site: dict[int, list[Any]] = {}
        dealt = deal(turns, self._costs_of(members), step if self._shares_in_fractions else None)
        for member, own in dealt.items():
            by_site.setdefault(self._merges.sites.of[member], []).extend(own)
        return by_site

    @property
    def _own_site(self) -> int:
        return self._merges.sites.of[self.loop.communicator.id]

    def forecast(self) -> Iterator[Piece]:
        pieces = iter(()) if self._is_idle else super().forecast()
        return (piece for piece in pieces if not self.is_repeated(piece))

    def _to_repeat(self, held: dict[int, list[Turn]]) -> list[Turn]:
        """What is owed must come first, so the site then starts its sums afresh."""
        missing = super()._to_repeat(held)
        if not self._owed_to:
            return missing
        self._rescale(np.zeros(self._merges.fragments))
        self._begin_sums()
        for turns in held.values():
            turns.clear()
        return self._turns

    # One round.

    def _begin_sums(self) -> None:
        super()._begin_sums()
        self._tally[:] = 0

    def _load(self, piece: Piece) -> Any:
        if self._is_idle:
            return self.loop.source.load_any(piece)
        return (
            self.loop.source.load_aside(piece) if self.is_repeated(piece) else super()._load(piece)
        )

    @contextlib.contextmanager
    def _computing(self, piece: Piece, *, counts: bool, is_last: bool) -> Iterator[None]:
        counts, before = counts and not self._is_idle, (self._weight, self._added_weight)
        # FSDP gives a worker that has only a stand-in its shard of the others' gradients.
        has_gradients = counts or self._trainee.division.parts > 1
        owed_to = self._owed_to.get(_key_of(piece)) if has_gradients else None
        with super()._computing(piece, counts=counts, is_last=is_last and owed_to is None):
            yield
        weights = np.subtract((self._weight, self._added_weight), before)
        self._tally += np.outer(weights, 1.0 if owed_to is None else np.append(owed_to, 1))
        if owed_to is not None:
            self._rescale(owed_to)

    def _close(self, root: int) -> Closed | None:
        added = self._sums.to_send(), self._tally
        return close_round(self.loop, self.team, None, added, root)

    def _take(self, closed: Closed) -> None:
        """Each fragment's mean is over the micro-batches that count in it."""
        self._trainee.check_is_merged_state(is_updated=False)
        self._merges.outer.follow()
        added, tally = closed.added
        if self._trainee.division.parts > 1:
            tally = self.team.mean_among_siblings("the weights", tally)
        by_fragment, totals = tally[:, :-1], tally[:, -1]
        factors = totals[:, None] / np.where(by_fragment > 0, by_fragment, np.inf)
        if self._owed_to:
            added = self._rescaled(added, factors[1])
        self._take_means(replace(closed, added=added), *map(float, totals))
        if self._owed_to:
            self._trainee.gradients.rescale(lambda shape: per_element(shape, factors[0]))
        is_by_added = totals[1] > 0 and not self._trainee.gradients.are_in_model
        if not self._passes:
            weights = by_fragment[int(is_by_added)] * len(self.team.members)
            self._merges.step_in_hand = Trained(self._dealt, self._paid, weights)
        self.loop.boundary.meter.start()

    def _rescale(self, by_fragment: Array) -> None:
        self._trainee.gradients.rescale(lambda shape: per_element(shape, by_fragment))
        self._sums.totals = self._rescaled(self._sums.totals, by_fragment)

    def _rescaled(self, tree: Any, by_fragment: Array) -> Any:
        """Whatever has the shape of a parameter is taken for its gradient."""
        (leaves, structure), shapes = flatten(tree), self._merges.outer.shapes
        for index, leaf in enumerate(leaves):
            spec = kind_of(leaf).spec(leaf)
            if spec.shape in shapes and not spec.carries.startswith("float0"):
                scaled = host_array(leaf) * per_element(spec.shape, by_fragment)
                array = scaled.astype(spec.dtype).reshape(spec.shape)
                leaves[index] = rebuilt(array, Description.of(leaf), leaf)
        return unflatten(structure, leaves)


def _key_of(piece: Piece) -> tuple[int, ...]:
    return piece.batch.epoch, piece.batch.number, piece.start


def _lot_of(step: Lot, turn: Turn) -> Lot:
    pieces = (
        (each.batch.number - step.at.batch, each.start, each.stop, each.seed) for each in turn
    )
    return replace(step, pieces=tuple(pieces))
