"""How a worker comes to the run's state, and to the run's place in the script.

A joiner or a resumed job gets the state first, since only that says where the run is. Its script
then runs up to that place, through code that the run has already been through. If that code has
changed the state, the worker gets the state again when it arrives.
"""

import contextlib
import enum
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ringfold.api.communicator import Communicator, everyone
from ringfold.elastic.checks import Checks
from ringfold.elastic.machine import Machine
from ringfold.elastic.preemption import PreemptionNotice
from ringfold.elastic.saving import Saver
from ringfold.elastic.trainee import Trainee
from ringfold.state import comparison
from ringfold.state.handover import Handover
from ringfold.state.resuming import Founding
from ringfold.values.dtypes import family
from ringfold_protos.errors import MismatchError, RingfoldError


class Standing(enum.Enum):
    JOINING = enum.auto()
    """It is no member yet, and nobody waits for it."""
    JOINED = enum.auto()
    """It has the state, and the others wait for it to arrive."""
    FOUNDED = enum.auto()
    RESUMED = enum.auto()
    ARRIVED = enum.auto()


class _Arrival(NamedTuple):
    has_state: bool


class Entry:
    def __init__(
        self,
        communicator: Communicator,
        trainee: Trainee,
        machine: Machine,
        saver: Saver,
        checks: Checks,
        notice: PreemptionNotice,
    ) -> None:
        self.standing = Standing.JOINING
        self._communicator, self._trainee, self._machine = communicator, trainee, machine
        self._saver, self._checks, self._notice = saver, checks, notice
        self._digest: int | None = None
        """Of the state as it was loaded, if the script has run since."""
        self._on_its_way = contextlib.ExitStack()

    @property
    def is_alone(self) -> bool:
        """Whether nobody would answer a call of the script's."""
        return self.standing in (Standing.JOINING, Standing.JOINED)

    def begin(self) -> None:
        """Founders get their state at once. A joiner waits until its script is ready to train."""
        if self._communicator.is_member:
            self._found()
            return
        self._notice.exits_at_once = True
        dtypes = {spec.dtype for spec in self._trainee.specs if family(spec.dtype) == "float"}
        self._communicator.compile_mean([np.zeros(1, d) for d in {np.float32, np.float64, *dtypes}])

    def join(self) -> None:
        if self.standing is Standing.JOINING:
            with self._notice.exiting_at_once():
                self._trainee.reserve_for_state()
                self._hand_over(has_state=False, admits=True)
            self._saver.note_join()
            self.standing = Standing.JOINED

    def admit(self) -> None:
        """The members' side of `join` and `arrive`. Too few members wait in it for joiners."""
        self._hand_over(has_state=True, admits=True)
        self._meet(has_state=True)

    def note_state(self) -> None:
        """The script is about to run on, before this worker has arrived."""
        if self._digest is None:
            self._digest = comparison.digest(self._trainee.registry)
            self._on_its_way.enter_context(self._trainee.on_its_way())

    def arrive(self) -> None:
        communicator = self._communicator
        self.close()
        if self.standing is Standing.FOUNDED:
            self._checks.check(is_thorough=True, adopts_anything=True)
        elif self.standing is Standing.JOINED:
            self._meet(has_state=self._is_intact())
        elif self.standing is Standing.RESUMED:
            arrivals = communicator.gather("the resumed state", _Arrival(self._is_intact()))
            if not all(arrival.has_state for arrival in everyone(arrivals)):
                self._resume_again()
        if self.standing in (Standing.FOUNDED, Standing.RESUMED):
            self._saver.find_constants()
        self.standing = Standing.ARRIVED
        if not self._machine.position.founders:
            founders = len(communicator.members)
            self._machine.position = replace(self._machine.position, founders=founders)

    def close(self) -> None:
        self._on_its_way.close()

    def _found(self) -> None:
        self._saver.find_label()
        founding = Founding(self._communicator, self._trainee.registry, self._saver.checkpoints)
        self.standing = Standing.FOUNDED if founding.run() is None else Standing.RESUMED
        self._saver.note_founding(has_resumed=self.standing is Standing.RESUMED)
        if self.standing is Standing.RESUMED:
            self.note_state()
            return
        # The state comes from counterparts, but a replica's workers must share one seed too.
        position = self._machine.position
        first, *_ = self._communicator.gather_bytes("the seed", b"%d" % position.seed).values()
        self._machine.position = replace(position, seed=int(first[0]))

    def _is_intact(self) -> bool:
        return self._digest is None or self._digest == comparison.digest(self._trainee.registry)

    def _resume_again(self) -> None:
        position = self._machine.position
        key = Founding(self._communicator, self._trainee.registry, self._saver.checkpoints).run()
        if key is None or self._machine.position != position:
            raise RingfoldError("the checkpoint that this job resumed from is gone: start it again")
        self._saver.note_founding(has_resumed=True)

    def _hand_over(self, *, has_state: bool, admits: bool) -> None:
        handover = Handover(self._trainee.registry, in_place=True)
        handover.run(self._communicator, has_state=has_state, admits=admits)
        handover.load()

    def _meet(self, *, has_state: bool) -> None:
        while True:
            # A joiner's script may make a call on its way here, and only that joiner must pay.
            with contextlib.suppress(MismatchError):
                arrivals = self._communicator.gather("a joiner's arrival", _Arrival(has_state))
                break
        if all(arrival.has_state for arrival in everyone(arrivals)):
            return
        self._hand_over(has_state=has_state, admits=False)
        # If no worker that had the state is left, that has passed on a changed one.
        holders = [arrivals[member] for member in self._communicator.members]
        if not all(any(a.has_state for a in shard) for shard in zip(*holders, strict=True)):
            raise RingfoldError(
                "the run's last members were lost while this worker joined, and its script had "
                "changed its own copy of the state by then. Start the job again"
            )
