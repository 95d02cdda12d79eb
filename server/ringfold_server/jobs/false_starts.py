"""Puts a job into the history though it never came to a run."""

from collections.abc import Callable

from ringfold_protos.protocol import history
from ringfold_protos.protocol.rpc import RECONNECT_SECONDS
from ringfold_server.jobs.lobby import Lobby
from ringfold_server.jobs.seats import Job
from ringfold_server.runs.steps import NoteOutcome, Step


class FalseStarts:
    def __init__(self, random_bytes: Callable[[int], bytes]) -> None:
        self._random_bytes = random_bytes
        self._emptied: dict[Job, tuple[Lobby, float]] = {}

    def suspect(self, job: Job, lobby: Lobby, now: float) -> None:
        """The lobby's last worker has gone, but its stream may only have been reset."""
        self._emptied[job] = lobby, now + 2 * RECONNECT_SECONDS

    def cancel(self, job: Job) -> None:
        self._emptied.pop(job, None)

    def tick(self, step: Step) -> None:
        for job, (lobby, due) in list(self._emptied.items()):
            if step.now >= due:
                self.note(job, lobby, history.FAILED, "its workers left", step)

    def note(self, job: Job, lobby: Lobby, outcome: str, reason: str, step: Step) -> None:
        self.cancel(job)
        if lobby.parent is None:
            count = f"{lobby.most_waiting} of {lobby.settings.founders} workers had attached"
            reason = f"before it started, when {count}: {reason}"
            step.writes.append(NoteOutcome(job[0], self._random_bytes(16).hex(), outcome, reason))
