"""Lowers transfers to a program for the pump: forms become sizes, and folds become kernels."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ringfold import _native
from ringfold.fold.forms import Form
from ringfold.lowering.transfers import Piece, Transfer, Wiring, size_of
from ringfold.schedules import choice, rewrites
from ringfold.schedules.steps import Input, Operand, Peer, Schedule, Scratch, Step
from ringfold.transport.linkset import link_key, rank_of

_BYTES = _native.Format(1, 1)
_NO_BYTES = _native.Format(1, 0)
_LEAST_LENT_BYTES = 128 << 10


def lower(
    wiring: Wiring,
    transfers: Sequence[Transfer],
    *,
    closes: bool,
    loan: _native.Loan = _native.Loan.UNTIL_FLUSHED,
    is_in_place: bool = False,
) -> _native.Program:
    """The transfers run one after another. With `closes`, the closing barrier follows.

    Under `Loan.UNTIL_RECEIVED`, on which all counterparts must agree, Linux reads the arrays only
    when a peer receives them. A worker that gave up on the call may by then have changed them, so
    two more barriers come before anyone holds it. The first shows each worker that all has been
    received, and the second shows everyone that each was still in the call after that.
    """
    lowering = _Lowering(wiring, loan, is_in_place=is_in_place)
    for transfer in transfers or [Transfer([])]:
        lowering.add(_in_plan(wiring, transfer))
    for _ in range(2 if loan is _native.Loan.UNTIL_RECEIVED else 0):
        # Siblings take no part, since their shards may be too small for such a loan.
        lowering.add(Transfer(_barrier(wiring, spans_run=False)), _NO_BYTES)
    if closes:
        lowering.add(Transfer(_barrier(wiring, spans_run=True)), _NO_BYTES)
    is_implied = bool(transfers) and transfers[0].hears_every_rank
    return lowering.program(
        _native.Ending.BARRIER if closes else _native.Ending.NONE, is_implied=is_implied
    )


def lower_small(
    wiring: Wiring, sharing: Sequence[Transfer], delivery: Sequence[Transfer]
) -> _native.Program:
    """With nothing to share, a barrier's frames bring every rank word from every other."""
    lowering = _Lowering(wiring)
    if not sharing:
        lowering.add(Transfer(_barrier(wiring, spans_run=True)), _NO_BYTES)
    for transfer in (*sharing, *delivery):
        lowering.add(transfer)
    return lowering.program(_native.Ending.KEEPS, is_implied=True)


def lower_delivery(
    wiring: Wiring, delivery: Sequence[Transfer], kept_array: int
) -> _native.Program:
    """For kept bytes that another worker has handed on, and that are one more array here."""
    lowering = _Lowering(wiring)
    for transfer in delivery:
        inputs = [[(kept_array, *extent[1:]) for extent in piece] for piece in transfer.inputs]
        lowering.add(replace(transfer, inputs=inputs))
    return _native.Program([], lowering.spaces, lowering.phases)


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
        barrier = choice.barrier(layout.size, wiring.tuning.costs)
        for lane in _in_plan(
            wiring, Transfer(barrier(layout), is_among_siblings=among_siblings)
        ).schedule:
            steps += lane
    return [steps]


class _Lowering:
    """Numbers the links and the spaces of one program, as its phases name them."""

    def __init__(
        self,
        wiring: Wiring,
        loan: _native.Loan = _native.Loan.UNTIL_FLUSHED,
        *,
        is_in_place: bool = False,
    ) -> None:
        self.spaces: list[_native.Space] = []
        self.phases: list[_native.Phase] = []
        self._links: dict[int, int] = {}
        self._wiring = wiring
        self._tuning = wiring.tuning
        self._loan = loan
        self._is_in_place = is_in_place

    def program(self, ending: _native.Ending, *, is_implied: bool) -> _native.Program:
        wiring, layout, check = self._wiring, self._wiring.layout, None
        if layout.size > 1:
            neighbours = (Peer(wiring.place_of(layout.neighbour(0, way).rank)) for way in (1, -1))
            successor, predecessor = map(self._link, neighbours)
            check = _native.SignatureCheck(successor, predecessor, is_implied)
        links = self._links
        siblings = [
            links[key] for key in links if rank_of(key) // wiring.replica_size == layout.rank
        ]
        return _native.Program(
            list(links), self.spaces, self.phases, check, ending, self._is_in_place, siblings
        )

    def add(self, transfer: Transfer, unfolded: _native.Format = _BYTES) -> None:
        """`unfolded` is the format of its elements, unless it has a fold."""
        fold = transfer.fold
        formats = dict.fromkeys(Form, unfolded)
        if fold:
            formats = {form: _native.Format(*block) for form, block in fold.blocks.items()}
        itemsize = fold.blocks[Form.RAW][1] if fold else 1
        first_input = self._add_spaces(transfer.inputs)
        first_output = self._add_spaces(transfer.outputs)

        def operand(each: Operand) -> _native.Operand:
            format_ = formats[each.form]
            if isinstance(each, Peer):
                return _native.Operand(_native.Place.LINK, self._link(each), 0, format_)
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
        widest, tile = (fold.blocks[Form.PARTIAL][1], fold.tile_elements) if fold else (1, 1)
        slice_elements = self._tuning.slice_elements(widest, tile, transfer.buffers)
        # An array that is reduced in place has just been read, so it is in the cache anyway.
        bypasses_cache = not self._is_in_place and self._outgrows_cache(transfer)
        is_copied = self._loan is _native.Loan.REVOCABLE and (
            bypasses_cache or not _is_worth_lending(transfer)
        )
        self.phases.append(
            _native.Phase(
                slice_elements,
                self._tuning.window,
                transfer.contributors,
                [lane for lane in lanes if lane],
                _native.Loan.UNTIL_FLUSHED if is_copied else self._loan,
                bypasses_cache,
            )
        )

    def _outgrows_cache(self, transfer: Transfer) -> bool:
        touched = sum(map(size_of, (*transfer.inputs, *transfer.outputs)))
        return self._tuning.bypasses_cache(touched * self._wiring.layout.size)

    def _link(self, peer: Peer) -> int:
        return self._links.setdefault(link_key(peer.rank, peer.channel), len(self._links))

    def _add_spaces(self, pieces: Sequence[Piece]) -> int:
        first = len(self.spaces)
        self.spaces += [_native.Space([_native.Extent(*e) for e in piece]) for piece in pieces]
        return first


def _is_worth_lending(transfer: Transfer) -> bool:
    """For a peer to read from this process. Linux copies slowly and pins each page first, so that
    pays only for long pieces that the sender would not otherwise touch."""
    longest = max(map(size_of, transfer.inputs), default=0)
    # An all-gather's sender reads its one input anyway, to copy it into its own result.
    is_all_gather = len(transfer.outputs) > len(transfer.inputs) and transfer.hears_every_rank
    return not transfer.fold and not is_all_gather and longest >= _LEAST_LENT_BYTES


def _does_something(step: Step) -> bool:
    return step.count > 0 and bool(step.targets or isinstance(step.sources[0], Peer))
