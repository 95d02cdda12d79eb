"""The times that both sides derive from `--dead-after`, and the clock that they measure them on."""

import time
from dataclasses import dataclass

TICK_SECONDS = 0.25
"""How often a worker looks at its calls."""
WAITING_SECONDS = 1.0
"""A worker counts as waiting for the others once its call has moved no byte for this long."""
LONGEST_MEASUREMENT_SECONDS = 2.0
"""For which two hosts fill the link between them."""

_LONGEST_STEP_SECONDS = 1.0
# Of a large run. Each costs the coordinator about 0.1 ms.
_HEARTBEATS_A_SECOND = 256


@dataclass(frozen=True)
class Timing:
    """Every property is in seconds."""

    dead_after: float = 10.0
    workers: int = 1

    @property
    def heartbeat(self) -> float:
        """It stays below `ping_timeout`, by which a closed stream is told from a silent one."""
        return max(self.probe, min(self.workers / _HEARTBEATS_A_SECOND, self.dead_after / 2))

    @property
    def quiet(self) -> float:
        """A member that has sent no heartbeat for this long is worth a probe."""
        return 2.5 * self.heartbeat

    @property
    def probe(self) -> float:
        """How long a probe waits for its answer."""
        return min(max(self.dead_after / 4, TICK_SECONDS), 1.0)

    @property
    def ping_interval(self) -> float:
        return 0.2 * self.dead_after

    @property
    def ping_timeout(self) -> float:
        """The coordinator closes a stream whose ping has gone unanswered for this long."""
        return 0.6 * self.dead_after

    @property
    def cut(self) -> float:
        """A collective gives up a link that is unacknowledged for this long, and runs again."""
        return self.dead_after / 2

    @property
    def link_opening(self) -> float:
        """By then a link for a measurement has opened or failed, unless one end is busy."""
        return self.cut + 1

    @property
    def backoff(self) -> float:
        """How long TCP may stay silent after an outage that was too short to count.

        It doubles its pause after each retransmission, so the last pause can be as long again as
        the outage was.
        """
        return self.dead_after + 2


class RunningClock:
    """Counts only the time in which its reader ran, so read it several times a second.

    A process that was itself suspended must not hold that time against another.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = self._read_at

    def now(self) -> float:
        earlier, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - earlier, _LONGEST_STEP_SECONDS)
        return self._seconds
