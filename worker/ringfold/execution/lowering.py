"""Lowers schedules to a program for the pump: forms become sizes, and folds kernel numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ringfold import _native
from ringfold.execution.tuning import Tuning
from ringfold.links.linkset import link_key
from ringfold.schedules import agreement
from ringfold.schedules.steps import Form, Input, Layout, Operand, Peer, Schedule, Scratch

if TYPE_CHECKING:
    from ringfold.fold.program import Fold

Segment = tuple[int, int, int]
"""The index of an array among the call's, an offset into it, and a length, in bytes."""
Piece = Sequence[Segment]
"""Segments that a schedule sees as one run of elements. This is how leaves fuse without a copy."""

_BYTES = _native.Format(1, 1)
_NOTHING = _native.Format(1, 0)


@dataclass(frozen=True)
class Site:
    """This worker's place in one plan."""

    layout: Layout
    tuning: Tuning


@dataclass(frozen=True)
class Transfer:
    """A schedule and the memory that it works on. Without a fold, its elements are bytes."""

    schedule: Schedule
    inputs: Sequence[Piece] = ()
    outputs: Sequence[Piece] = ()
    fold: "Fold | None" = None
    contributors: int = 0
    buffers: int = 1
    """How many slices of scratch any rank may need for each one in flight."""


@dataclass(frozen=True)
class Runnable:
    program: _native.Program
    folds: tuple[Callable[[Any], None], ...]


def lower(
    site: Site, transfers: Sequence[Transfer], *, closes: bool = True, lends_pages: bool = False
) -> Runnable:
    """The transfers run one after another. With `closes`, the closing barrier follows.

    With `lends_pages`, on which all ranks must agree, the kernel reads arrays only when a peer
    receives them. A worker that gave up on the call may by then have changed them, so two more
    barriers come before anyone holds it. The first shows each worker that all has been received,
    and the second shows everyone that each was still in the call after that.
    """
    lowering = _Lowering(site.tuning, lends_pages)
    phases = [lowering.phase(transfer, _BYTES) for transfer in transfers or [Transfer([])]]
    barrier = Transfer(agreement.closing_barrier(site.layout))
    phases += [lowering.phase(barrier, _NOTHING) for _ in range(2 * lends_pages + closes)]
    peers = agreement.greeting(site.layout)
    return lowering.finish(
        phases, peers and (lowering.link(peers[0]), lowering.link(peers[1])), closes
    )


def lower_alone(
    tuning: Tuning, transfers: Sequence[Transfer], receipt: Schedule | None = None
) -> Runnable:
    """For `send` and `recv`, which neither greet nor close. A receipt makes lending pages safe."""
    lowering = _Lowering(tuning, lends_pages=receipt is not None)
    phases = [lowering.phase(each, _BYTES) for each in transfers]
    phases += [lowering.phase(Transfer(receipt), _NOTHING)] if receipt else []
    return lowering.finish(phases, None, False)


class _Lowering:
    def __init__(self, tuning: Tuning, lends_pages: bool = False) -> None:
        self._tuning = tuning
        self._lends_pages = lends_pages
        self._links: dict[int, int] = {}
        self._spaces: list[_native.Space] = []
        self._folds: list[Callable[[Any], None]] = []

    def link(self, peer: Peer) -> int:
        return self._links.setdefault(link_key(peer.rank, peer.channel), len(self._links))

    def phase(self, transfer: Transfer, unfolded: _native.Format) -> _native.Phase:
        fold = transfer.fold
        formats = dict.fromkeys(Form, unfolded)
        if fold:
            formats = {form: _native.Format(*codec.block) for form, codec in fold.codecs.items()}
        itemsize = fold.codecs[Form.RAW].block[1] if fold else 1
        first_input = self._add_spaces(transfer.inputs)
        first_output = self._add_spaces(transfer.outputs)

        def lowered(operand: Operand) -> _native.Operand:
            format_ = formats[operand.form]
            if isinstance(operand, Peer):
                return _native.Operand(_native.Place.LINK, self.link(operand), 0, format_)
            if isinstance(operand, Scratch):
                return _native.Operand(_native.Place.SCRATCH, operand.register, 0, format_)
            space = operand.piece + (first_input if isinstance(operand, Input) else first_output)
            return _native.Operand(_native.Place.MEMORY, space, operand.start * itemsize, format_)

        lanes, has_kernels = [], False
        for lane in transfer.schedule:
            steps = []
            for step in lane:
                if step.count and (step.targets or isinstance(step.sources[0], Peer)):
                    kernel = fold.kernel_of(step) if fold else None
                    has_kernels |= kernel is not None
                    sources, targets = map(lowered, step.sources), map(lowered, step.targets)
                    steps.append(_native.Step(step.count, kernel, list(sources), list(targets)))
            lanes += [steps] if steps else []
        if fold and has_kernels:
            self._folds.append(fold.executable.run)
        widest = fold.reducer.dtype.itemsize if fold else 1
        return _native.Phase(
            len(self._folds) - 1 if has_kernels else None,
            self._tuning.slice_elements(widest, transfer.buffers),
            fold.tile_elements if fold else 1,
            self._tuning.window,
            transfer.contributors,
            lanes,
            self._lends_pages,
        )

    def finish(
        self, phases: list[_native.Phase], greeting: tuple[int, int] | None, closes: bool
    ) -> Runnable:
        program = _native.Program(list(self._links), self._spaces, phases, greeting, closes)
        return Runnable(program, tuple(self._folds))

    def _add_spaces(self, pieces: Sequence[Piece]) -> int:
        first = len(self._spaces)
        self._spaces += [_native.Space([_native.Segment(*s) for s in piece]) for piece in pieces]
        return first
