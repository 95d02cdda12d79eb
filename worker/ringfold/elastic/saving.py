"""Which positions of a run go into checkpoints."""

import logging
from collections.abc import Callable, Sequence

from ringfold.api.communicator import Communicator
from ringfold.elastic.machine import AFTER_AVERAGING, Machine, Phase, Vote
from ringfold.elastic.trainee import Trainee
from ringfold.state.checkpoints import Checkpoints, Key

logger = logging.getLogger("ringfold")


class Saver:
    """Without `checkpoints`, it has nothing to save."""

    def __init__(
        self,
        communicator: Communicator,
        trainee: Trainee,
        machine: Machine,
        checkpoints: Checkpoints | None,
        every_seconds: float,
        clock: Callable[[], float],
    ) -> None:
        self.checkpoints = checkpoints
        self._communicator, self._trainee, self._machine = communicator, trainee, machine
        self._every_seconds, self._clock = every_seconds, clock
        self._began_at = clock()
        self._begun = self._saved = (0, 0)
        """The step and the item of the last save, and of the last that this worker waited for."""

    @property
    def has_unsaved(self) -> bool:
        is_new = self._machine.is_in_a_step or self._place != self._saved
        return self.checkpoints is not None and is_new

    @property
    def is_due(self) -> bool:
        is_new = self._machine.is_in_a_step or self._place != self._begun
        return self.has_unsaved and is_new and self._clock() - self._began_at >= self._every_seconds

    @property
    def is_writing(self) -> bool:
        return self.checkpoints is not None and self.checkpoints.is_busy

    @property
    def written(self) -> Sequence[int]:
        return self.checkpoints.written[:2] if self.checkpoints else (0, 0)

    def note_resume(self) -> None:
        self._begun = self._saved = self._place

    def note_written(self, replicas: Sequence[Sequence[Vote]]) -> None:
        """Shards on private disks can be pruned only by what the votes say of the others."""
        if self.checkpoints is None:
            return
        by_index = zip(*replicas, strict=True)
        newest = {max((v.written_step, v.written_item) for v in shard) for shard in by_index}
        if len(newest) == 1 and newest != {(0, 0)}:
            self.checkpoints.note_whole(self._key(*newest.pop()))

    def mark(self) -> None:
        if self.checkpoints is not None:
            self._trainee.mark()

    def save(self, *, in_background: bool = False) -> None:
        if self.checkpoints is None or self._place == self._saved:
            return
        self._began_at, self._begun = self._clock(), self._place
        if in_background:
            self.checkpoints.start_writing(self._key(*self._place), self._trainee.registry.pack)
        else:
            self.checkpoints.write(self._key(*self._place), self._trainee.registry.pack)
            self._saved = self._place

    def save_unchecked(self) -> None:
        """After a `break`, which no call may follow, since others may go on. Rank 0's must win."""
        if self.checkpoints is not None and self._place != self._saved:
            key, replaces = self._key(*self._place), self._communicator.rank == 0
            self.checkpoints.write(key, self._trainee.registry.pack, replaces=replaces)

    def rescue(self, phase: Phase, *, is_in_an_item: bool) -> None:
        """The run has ended. This saves the last finished step, if that can still be told."""
        if self.checkpoints is None or self._place == self._saved:
            return
        if phase in (Phase.OUTSIDE, Phase.BETWEEN_STEPS):
            # An item's own code runs again after a resume, so its changes must not be saved.
            is_whole = phase is Phase.BETWEEN_STEPS or not is_in_an_item
        elif phase in AFTER_AVERAGING and not self._machine.is_in_a_step:
            is_whole = False  # The loop was left there, so the step counts, however far it got.
        else:
            is_whole = self._trainee.rewind(may_be_updated=phase in AFTER_AVERAGING)
        if is_whole:
            self.save()
        else:
            logger.error("no checkpoint is written, since the run ended in the midst of an update")
        self.give_up()

    def give_up(self) -> None:
        self.checkpoints = None

    @property
    def _place(self) -> tuple[int, int]:
        return self._machine.position.step, self._machine.position.item

    def _key(self, step: int, item: int) -> Key:
        return Key(step, item, int(self._communicator.run_id[:12], 16))
