"""Runs one attempt at a call under one plan: it lowers programs, opens links and drives the pump.

The thread that has the turn owns it.
"""

import functools
import logging
import time
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ringfold import _native
from ringfold.calls import in_place
from ringfold.calls.call import Call
from ringfold.calls.prepared import PreparedCall
from ringfold.collectives import small
from ringfold.collectives.comparison import compare_folds
from ringfold.collectives.requests import AttemptAborted, Collective, Pause, Round, SmallCall
from ringfold.lowering.programs import lower, lower_delivery, lower_small
from ringfold.lowering.transfers import Wiring
from ringfold.transport.linkset import LinkSet, Unreachable, rank_of
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.messages import Cause, Kept
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import printable

logger = logging.getLogger("ringfold")

T = TypeVar("T")

# A collective whose rows vary has a program for each pattern of rows that it has met.
_MOST_PROGRAMS_OF_A_CALL = 16
_ONLY_PROGRAM = ()


class Executor:
    """`check_abort` is called whenever the pump stops for Python, and raises to end the attempt."""

    def __init__(
        self,
        pump: _native.Pump,
        plan: Plan,
        wiring: Wiring,
        links: LinkSet,
        check_abort: Callable[[], None],
    ) -> None:
        self.plan = plan
        self.links = links
        self._wiring = wiring
        self._pump = pump
        self._check_abort = check_abort
        self._corrupt_frames = pump.corrupt_frames
        self._compared_folds: set[str] = set()
        """Every member makes the same calls in an epoch, so all compare a fold in the same one."""
        self._is_new = True
        """Whether its first call is yet to come, which may be one that runs again."""
        self._key = b""
        """It seals kept results. The epoch's first small call shares it out."""

    def run(self, call: Call, *, sync_needs_verdict: bool) -> None:
        """Runs the call to its end, after `Pump.begin`."""
        prepared = call.prepared
        is_first, self._is_new = self._is_new, False
        if is_first and prepared.collective.is_in_place and self._mend(call):
            self.run_without_data()
            return
        if folds := self._uncompared_folds(prepared):
            self._compare(prepared, folds)
        if call.is_one_program:
            if self._lacks_key(prepared.collective):
                self._key = self._run_preamble(prepared, small.share_key(self._wiring))
            self._run(self._bind(prepared), call.arrays)
            return
        rounds = call.rounds(self._wiring, sync_needs_verdict=sync_needs_verdict)
        if not self._run_rounds(prepared, rounds):
            self.run_without_data()

    def run_without_data(self) -> None:
        self._is_new = False
        self._run(self._closing_barrier, [])

    def take_over(self, call: Call, status: int) -> None:
        """Goes on with an attempt that native code began, and that stopped with `status`."""
        self._drive(call.prepared.programs[_ONLY_PROGRAM], call.arrays, status)

    def bind_early(self, call: Call) -> None:
        """Lets native code start even the first use of a call, where that is possible."""
        prepared = call.prepared
        needs_rounds = self._uncompared_folds(prepared) or self._lacks_key(prepared.collective)
        if call.is_one_program and not needs_rounds and not self._is_new:
            self._bind(prepared)

    def note_stopped(self, call: Call) -> None:
        """After an attempt that has not finished."""
        if call.prepared.collective.is_in_place:
            in_place.note_folded(call, self._pump.folded)

    def _mend(self, call: Call) -> bool:
        return self._run_preamble(call.prepared, in_place.mend(self._wiring, call))

    # Small calls.

    def kept(self, call: int) -> Kept | None:
        if self._pump.kept_call != call or call < 0:
            return None
        result = self._pump.kept_result
        return Kept(call, result and _native.seal(self._key, result))

    def finish_from(self, call: Call, kept: Kept) -> None:
        """Fills the call's outputs from what another worker has kept of it."""
        form = self._small_form(call.prepared.collective)
        assert form is not None
        if not form.delivery:
            return
        if (result := _native.unseal(self._key, kept.sealed)) is None:
            raise RingfoldError("the result that the coordinator passed on has been changed")
        arrays = [*call.arrays, np.frombuffer(result, np.uint8)]
        program = lower_delivery(self._wiring, form.delivery, kept_array=len(call.arrays))
        status = self._pump.start(program, arrays)
        while status != _native.DONE:
            self._pump.clear_interrupt()  # It uses no link, and the engine looks for events next.
            status = self._pump.resume()

    def _small_form(self, collective: Collective) -> SmallCall | None:
        """Replicas hold different shards, so only a closing barrier gives them one outcome."""
        wiring = self._wiring
        is_possible = wiring.replica_size == 1 and wiring.layout.size > 1
        return collective.small(wiring) if is_possible else None

    def _lacks_key(self, collective: Collective) -> bool:
        return (
            not self._key
            and (form := self._small_form(collective)) is not None
            and bool(form.sharing)
        )

    # Programs.

    def _bind(self, prepared: PreparedCall) -> _native.Program:
        """From here on, native code runs this call by itself for as long as the plan lasts."""
        collective = prepared.collective
        program = self._program(prepared, _ONLY_PROGRAM, lambda: self._lower(collective))
        input_bytes = prepared.tree.nbytes if collective.reads_input else 0
        prepared.bind(program, self.plan.epoch, input_bytes, collective.reduced_bytes)
        return program

    def _lower(self, collective: Collective) -> _native.Program:
        wiring = self._wiring
        if form := self._small_form(collective):
            return lower_small(wiring, form.sharing, form.delivery)
        loan = wiring.tuning.loan_for(collective.plain_bytes)
        return lower(
            wiring,
            collective.transfers(wiring),
            closes=True,
            loan=loan,
            is_in_place=collective.is_in_place,
        )

    def _program(
        self, prepared: PreparedCall, key: Hashable, make: Callable[[], _native.Program]
    ) -> _native.Program:
        if key is None:
            return make()
        if prepared.plan is not self.plan or len(prepared.programs) >= _MOST_PROGRAMS_OF_A_CALL:
            prepared.plan, prepared.programs = self.plan, {}
        if key not in prepared.programs:
            prepared.programs[key] = make()
        return prepared.programs[key]

    def _run_rounds(self, prepared: PreparedCall, rounds: Iterator[Round | Pause]) -> bool:
        """Returns whether the closing barrier has run."""
        has_closed = False
        for each in rounds:
            if isinstance(each, Pause):
                self._check_abort()
                if each.seconds:
                    time.sleep(each.seconds)
                continue
            make = functools.partial(self._lower_round, each)
            self._run(self._program(prepared, each.key, make), each.arrays)
            has_closed = each.is_last
        return has_closed

    def _run_preamble(self, prepared: PreparedCall, rounds: Generator[Round, None, T]) -> T:
        """For rounds that come before a call's own, and that return what they have found."""
        found: list[T] = []

        def noting() -> Iterator[Round]:
            found.append((yield from rounds))

        self._run_rounds(prepared, noting())
        return found[0]

    def _lower_round(self, round_: Round) -> _native.Program:
        return lower(self._wiring, round_.transfers(), closes=round_.is_last)

    def _uncompared_folds(self, prepared: PreparedCall) -> list[Any]:
        folds = prepared.collective.replicated_folds(self._wiring)
        return [fold for fold in folds if fold.name not in self._compared_folds]

    def _compare(self, prepared: PreparedCall, folds: list[Any]) -> None:
        identical = self._run_preamble(prepared, compare_folds(self._wiring, folds))
        self._compared_folds.update(fold.name for fold in folds)
        self._wiring = replace(
            self._wiring, identical_folds=self._wiring.identical_folds | identical
        )

    @functools.cached_property
    def _signature_check(self) -> _native.Program:
        return lower(self._wiring, [], closes=False)

    @functools.cached_property
    def _closing_barrier(self) -> _native.Program:
        return lower(self._wiring, [], closes=True)

    # The pump.

    def _run(self, program: _native.Program, arrays: list[Any]) -> None:
        self._drive(program, arrays, self._pump.start(program, arrays))

    def _drive(self, program: _native.Program, arrays: list[Any], status: int) -> None:
        pump = self._pump
        while status != _native.DONE:
            if status in (_native.BROKEN, _native.MISMATCH):
                if pump.corrupt_frames > self._corrupt_frames:
                    sender = printable(self.plan.members[rank_of(pump.faulty_link)].name)
                    logger.warning(
                        "a frame from %s arrived corrupt, so the call runs again", sender
                    )
                cause = Cause.MISMATCH if status == _native.MISMATCH else Cause.LINK
                raise AttemptAborted(cause, [rank_of(pump.faulty_link)])
            if status == _native.NEEDS_LINKS:
                self._open_links(program)
                status = pump.start(program, arrays)
                continue
            if status != _native.FAILED:  # Resuming then raises what went wrong.
                self._check_abort()
            status = pump.resume()

    def _open_links(self, program: _native.Program) -> None:
        # A peer that is in another call would never open these, so signatures are checked first.
        if not self._pump.has_checked_signature and program is not self._signature_check:
            self._run(self._signature_check, [])
        try:
            self.links.open(program.links, self._check_abort)
        except Unreachable as unreachable:
            raise AttemptAborted(Cause.LINK, [unreachable.rank]) from unreachable
