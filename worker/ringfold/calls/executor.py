"""Runs one attempt at a call under one plan: it lowers programs, opens links and drives the pump.

The thread that has the turn owns it.
"""

import functools
import logging
import time
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import replace
from typing import Any

from ringfold import _native
from ringfold.calls.call import Call
from ringfold.calls.prepared import PreparedCall
from ringfold.collectives.comparison import compare_folds
from ringfold.collectives.requests import AttemptAborted, Pause, Round
from ringfold.lowering.programs import lower
from ringfold.lowering.transfers import Wiring
from ringfold.transport.linkset import LinkSet, Unreachable, rank_of
from ringfold_protos.protocol.messages import Cause
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import printable

logger = logging.getLogger("ringfold")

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

    def run(self, call: Call, *, sync_needs_verdict: bool) -> None:
        """Runs the call to the end of its closing barrier, after `Pump.begin`."""
        prepared = call.prepared
        if folds := self._uncompared_folds(prepared):
            self._run_rounds(prepared, self._compare(folds))
        if call.is_one_program:
            self._run(self._bind(prepared), call.arrays)
            return
        rounds = call.rounds(self._wiring, sync_needs_verdict=sync_needs_verdict)
        if not self._run_rounds(prepared, rounds):
            self.run_without_data()

    def run_without_data(self) -> None:
        self._run(self._closing_barrier, [])

    def take_over(self, call: Call, status: int) -> None:
        """Goes on with an attempt that native code began, and that stopped with `status`."""
        self._drive(call.prepared.programs[_ONLY_PROGRAM], call.arrays, status)

    def bind_early(self, call: Call) -> None:
        """Lets native code start even the first use of a call, where that is possible."""
        if call.is_one_program and not self._uncompared_folds(call.prepared):
            self._bind(call.prepared)

    # Programs.

    def _bind(self, prepared: PreparedCall) -> _native.Program:
        """From here on, native code runs this call by itself for as long as the plan lasts."""
        collective, wiring = prepared.collective, self._wiring
        zero_copy = collective.plain_bytes >= wiring.tuning.zero_copy_from_bytes
        program = self._program(
            prepared,
            _ONLY_PROGRAM,
            lambda: lower(wiring, collective.transfers(wiring), closes=True, zero_copy=zero_copy),
        )
        prepared.bind(program, self.plan.epoch, collective.reduced_bytes)
        return program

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

    def _lower_round(self, round_: Round) -> _native.Program:
        return lower(self._wiring, round_.transfers(), closes=round_.is_last)

    def _uncompared_folds(self, prepared: PreparedCall) -> list[Any]:
        folds = prepared.collective.replicated_folds(self._wiring)
        return [fold for fold in folds if fold.name not in self._compared_folds]

    def _compare(self, folds: list[Any]) -> Generator[Round, None, None]:
        identical = yield from compare_folds(self._wiring, folds)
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
