"""Lowers transfers to a program for the pump: forms become sizes, and folds become kernels."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ringfold import _native
from ringfold.fold.forms import Form
from ringfold.lowering.transfers import Piece, Transfer, Wiring
from ringfold.schedules import choice, rewrites
from ringfold.schedules.steps import Input, Operand, Peer, Schedule, Scratch, Step
from ringfold.transport.linkset import link_key, rank_of

_BYTES = _native.Format(1, 1)
_NO_BYTES = _native.Format(1, 0)


def lower(
    wiring: Wiring, transfers: Sequence[Transfer], *, closes: bool, zero_copy: bool = False
) -> _native.Program:
    """The transfers run one after another. With `closes`, the closing barrier follows.

    With `zero_copy`, on which all counterparts must agree, Linux reads the arrays only when a peer
    receives them. A worker that gave up on the call may by then have changed them, so two more
    barriers come before anyone holds it. The first shows each worker that all has been received,
    and the second shows everyone that each was still in the call after that.
    """
    lowering, layout = _Lowering(wiring, zero_copy), wiring.layout
    placed = [_in_plan(wiring, transfer) for transfer in transfers]
    phases = [lowering.phase(transfer, _BYTES) for transfer in placed or [Transfer([])]]
    if zero_copy:
        # Siblings take no part, since their shards may be too small for zero_copy.
        phases += [lowering.phase(Transfer(_barrier(wiring, spans_run=False)), _NO_BYTES)] * 2
    if closes:
        phases.append(lowering.phase(Transfer(_barrier(wiring, spans_run=True)), _NO_BYTES))
    check = None
    if layout.size > 1:
        neighbours = (Peer(wiring.place_of(layout.neighbour(0, way).rank)) for way in (1, -1))
        successor, predecessor = map(lowering.link, neighbours)
        is_implied = bool(transfers) and transfers[0].hears_every_rank
        check = _native.SignatureCheck(successor, predecessor, is_implied)
    links = lowering.links
    siblings = [links[key] for key in links if rank_of(key) // wiring.replica_size == layout.rank]
    return _native.Program(list(links), lowering.spaces, phases, check, closes, siblings)


def _in_plan(wiring: Wiring, transfer: Transfer) -> Transfer:
    """Links are named by their peers' places among all the plan's members."""
    if wiring.replica_size == 1:
        return transfer
    place_of = functools.partial(wiring.place_of, is_sibling=transfer.is_among_siblings)
    return replace(transfer, schedule=rewrites.renumbered(transfer.schedule, place_of))


def _barrier(wiring: Wiring, *, spans_run: bool) -> Schedule:
    """Among counterparts, and then among siblings if it is to span every worker of the run."""
    steps: list[Step] = []
    stages = [(wiring.layout, False), (wiring.within_replica.layout, True)]
    for layout, among_siblings in stages[: 1 + spans_run]:
        barrier = choice.barrier(layout.size, frames_are_cheap=wiring.tuning.frames_are_cheap)
        for lane in _in_plan(
            wiring, Transfer(barrier(layout), is_among_siblings=among_siblings)
        ).schedule:
            steps += lane
    return [steps]


class _Lowering:
    """Numbers the links and the spaces of one program, as its phases name them."""

    def __init__(self, wiring: Wiring, zero_copy: bool) -> None:
        self.links: dict[int, int] = {}
        self.spaces: list[_native.Space] = []
        self._tuning = wiring.tuning
        self._zero_copy = zero_copy

    def link(self, peer: Peer) -> int:
        return self.links.setdefault(link_key(peer.rank, peer.channel), len(self.links))

    def phase(self, transfer: Transfer, unfolded: _native.Format) -> _native.Phase:
        fold = transfer.fold
        formats = dict.fromkeys(Form, unfolded)
        if fold:
            formats = {form: _native.Format(*codec.block) for form, codec in fold.codecs.items()}
        itemsize = fold.codecs[Form.RAW].block[1] if fold else 1
        first_input = self._add_spaces(transfer.inputs)
        first_output = self._add_spaces(transfer.outputs)

        def operand(each: Operand) -> _native.Operand:
            format_ = formats[each.form]
            if isinstance(each, Peer):
                return _native.Operand(_native.Place.LINK, self.link(each), 0, format_)
            if isinstance(each, Scratch):
                return _native.Operand(_native.Place.SCRATCH, each.register, 0, format_)
            space = each.piece + (first_input if isinstance(each, Input) else first_output)
            return _native.Operand(_native.Place.MEMORY, space, each.start * itemsize, format_)

        def step(each: Step) -> _native.Step:
            forms = tuple(source.form for source in each.sources)
            kernel = fold.kernel(forms, each.targets[0].form, each.finishes) if fold else None
            sources, targets = list(map(operand, each.sources)), list(map(operand, each.targets))
            return _native.Step(each.count, kernel, sources, targets)

        lanes = [list(map(step, filter(_does_something, lane))) for lane in transfer.schedule]
        widest, tile = (fold.reducer.dtype.itemsize, fold.tile_elements) if fold else (1, 1)
        return _native.Phase(
            self._tuning.slice_elements(widest, tile, transfer.buffers),
            self._tuning.window,
            transfer.contributors,
            [lane for lane in lanes if lane],
            self._zero_copy,
        )

    def _add_spaces(self, pieces: Sequence[Piece]) -> int:
        first = len(self.spaces)
        self.spaces += [_native.Space([_native.Extent(*e) for e in piece]) for piece in pieces]
        return first


def _does_something(step: Step) -> bool:
    return step.count > 0 and bool(step.targets or isinstance(step.sources[0], Peer))
