"""When the workers' states are compared, beyond the moments that `between_steps` insists on."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from ringfold.api.communicator import Communicator
from ringfold.elastic.budget import Budget
from ringfold.elastic.trainee import Trainee
from ringfold.state import comparison
from ringfold.state.registry import Placement

logger = logging.getLogger("ringfold")

# There are three budgets, which together stay under 1% of the time.
_SHARE_OF_TIME = 0.003

IN_A_STEP = (
    "inside the loop over the step's micro-batches, where a worker sees only its own. Pass the "
    "values to step.add, and update it from step.mean() after that loop"
)
IN_MAP = (
    "inside map(), where a worker sees only its own batches. Return the values, and update it from "
    "the results"
)


class Checks:
    """A check compares the whole state. The plain values alone are cheaper, and ride on a vote."""

    def __init__(
        self, communicator: Communicator, trainee: Trainee, clock: Callable[[], float]
    ) -> None:
        self.whole, self.plain = Budget(clock, _SHARE_OF_TIME), Budget(clock, _SHARE_OF_TIME)
        self._guard = Budget(clock, _SHARE_OF_TIME)
        self._guarded: set[str] = set()
        self.compares_plain = False
        """Whether the next vote carries their digest. The workers agree on this."""
        self._communicator, self._trainee = communicator, trainee
        self._has_changed = False
        self._steps = 0
        """Since the last check."""
        self._is_new, self._has_warned = True, False

    @property
    def is_checked(self) -> bool:
        return not self._has_changed or len(self._communicator.members) == 1

    @property
    def must_check(self) -> bool:
        """A newcomer's first step shows whether its script keeps anything outside the state."""
        return self._is_new and self._steps > 0

    def note_change(self, steps: int) -> None:
        self._has_changed = True
        self._steps += steps

    def plain_digest(self) -> int:
        if not self.compares_plain or len(self._communicator.members) == 1:
            return 0
        with self.plain.spending():
            return comparison.digest(self._trainee.registry, [Placement.RANK_0])

    @contextlib.contextmanager
    def guarding(self, where: str) -> Iterator[None]:
        """Raises if the script changes the state in here, as by counting its samples.

        Each worker would count only its own. No comparison finds that, if their parts are equal.
        """
        if where in self._guarded and not self._guard.has_time:
            yield
            return
        self._guarded.add(where)
        with self._guard.spending():
            verify = self._trainee.watch(where)
        yield
        with self._guard.spending():
            verify()

    def align(self) -> None:
        with self.plain.spending():
            comparison.follow_rank_0(self._communicator, self._trainee.registry)

    def check(self, *, is_thorough: bool, adopts_anything: bool = False) -> None:
        communicator, buffers = self._communicator, self._trainee.buffers
        with self.whole.spending():
            if len(communicator.members) > 1:
                # A forward pass may have come after the last averaging.
                buffers.take(communicator.exchange("buffers", copied=buffers.to_send()).copied)
                steps = None if adopts_anything else self._steps
                has_adopted = comparison.check(
                    communicator, self._trainee.registry, steps, is_thorough=is_thorough
                )
                if has_adopted and not adopts_anything and not self._has_warned:
                    self._has_warned = True
                    logger.warning("the workers' states differed slightly, so all take rank 0's")
        self._is_new &= self._steps == 0
        self._has_changed, self._steps = False, 0
