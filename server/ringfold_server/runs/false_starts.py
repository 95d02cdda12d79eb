"""Puts a job into the history though it never came to a run."""

from collections.abc import Callable

from ringfold_protos.protocol import history
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.rpc import RECONNECT_SECONDS
from ringfold_server.runs.actions import Action, NoteOutcome
from ringfold_server.runs.lobby import Job, Lobby


class FalseStarts:
    def __init__(self, random_bytes: Callable[[int], bytes], actions: list[Action]) -> None:
        self._random_bytes, self._actions = random_bytes, actions
        self._emptied: dict[Job, tuple[Lobby, float]] = {}

    def suspect(self, job: Job, lobby: Lobby, now: float) -> None:
        """The lobby's last worker has gone, but its stream may only have been reset."""
        self._emptied[job] = lobby, now + 2 * RECONNECT_SECONDS

    def cancel(self, job: Job) -> None:
        self._emptied.pop(job, None)

    def tick(self, now: float) -> None:
        for job, (lobby, due) in list(self._emptied.items()):
            if now >= due:
                self.note(job, lobby, history.FAILED, "its workers left")

    def note(self, job: Job, lobby: Lobby, outcome: str, reason: str) -> None:
        self.cancel(job)
        if lobby.parent is None:
            plan = Plan(job[0], self._random_bytes(16).hex(), 0, 0, b"", (), ())
            count = f"{lobby.most_waiting} of {lobby.settings.founders} workers had attached"
            self._actions.append(
                NoteOutcome(plan, outcome, f"before it started, when {count}: {reason}")
            )
