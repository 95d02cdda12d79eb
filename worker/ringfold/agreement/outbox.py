"""What a worker has yet to tell the coordinator, and what it must say again on a new stream."""

from dataclasses import replace

from ringfold_protos.protocol.messages import (
    CoordinatorMessage,
    Hello,
    Join,
    Leave,
    Probed,
    Relayed,
    Report,
    Verdict,
    Welcome,
    WorkerMessage,
)
from ringfold_protos.protocol.plan import Plan


class Outbox:
    """A message replaces an unsent one on its subject, which bounds it. It is not thread-safe."""

    def __init__(self, hello: Hello) -> None:
        self._hello = hello
        self._plan: Plan | None = None
        self._standing: dict[object, WorkerMessage] = {}
        self._unsent: dict[object, WorkerMessage] = {}

    def __bool__(self) -> bool:
        return bool(self._unsent)

    def reopen(self) -> None:
        """The coordinator at the end of a new stream may have restarted, and forgotten these."""
        self._unsent = {Hello: self._hello, **self._standing}

    def put(self, message: WorkerMessage) -> None:
        subject: object = type(message)
        if isinstance(message, Probed):
            subject = subject, message.target
        elif isinstance(message, Relayed):
            subject = subject, message.peer, message.channel, bool(message.epoch)
        self._unsent[subject] = message
        if isinstance(message, Report | Join | Leave):
            self._standing[subject] = message

    def take(self) -> WorkerMessage:
        return self._unsent.pop(next(iter(self._unsent)))

    def note(self, message: CoordinatorMessage) -> CoordinatorMessage:
        """Keeps track of where the worker stands. Returns a verdict with its whole plan."""
        if isinstance(message, Verdict) and message.amendment and self._plan:
            whole = message.amendment.applied_to(self._plan)
            message = replace(message, plan=whole, amendment=None)
        if isinstance(message, Welcome) and message.joins_run:
            self._hello = replace(self._hello, run_id=message.joins_run)
        elif isinstance(message, Verdict) and (plan := message.plan) is not None:
            self._hello = replace(self._hello, run_id=plan.run_id, epoch=plan.epoch)
            self._plan = plan
            self._standing.pop(Join, None)
        return message
