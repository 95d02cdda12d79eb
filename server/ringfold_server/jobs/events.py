"""All that can happen to a coordinator."""

from dataclasses import dataclass

from ringfold_protos.protocol.messages import Hello, WorkerMessage


@dataclass(frozen=True)
class Opened:
    """A worker that is still seated, on a stream that it has given up, is seated anew."""

    hello: Hello


@dataclass(frozen=True)
class Received:
    worker: int
    message: WorkerMessage


@dataclass(frozen=True)
class Closed:
    worker: int


@dataclass(frozen=True)
class Tick:
    """It comes several times a second."""


@dataclass(frozen=True)
class Revoked:
    """The token of a worker that is not yet a member no longer admits it."""

    worker: int
    reason: str


@dataclass(frozen=True)
class DrainWorker:
    job: str
    operator: str
    """What the workers' errors and the history call whoever gave the command."""
    worker: str


@dataclass(frozen=True)
class EvictWorker:
    job: str
    operator: str
    worker: str


@dataclass(frozen=True)
class StopJob:
    job: str
    operator: str


Command = DrainWorker | EvictWorker | StopJob
Event = Opened | Received | Closed | Tick | Revoked | Command
