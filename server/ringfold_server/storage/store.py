"""What the shell asks of a store."""

import abc
import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ringfold_protos.errors import RingfoldError
from ringfold_protos.limits import MAX_PAST_CHANGES, MAX_PAST_RUNS
from ringfold_protos.protocol.history import History
from ringfold_server.runs.steps import Write
from ringfold_server.verdicts.records import RunRecord


class StoreError(RingfoldError):
    """The store cannot be used, so the coordinator must not go on."""


class Deposed(Exception):
    """This coordinator no longer leads, and can write nothing more."""


class Store(abc.ABC):
    """It is read and written on a thread of its own, so that no disk holds up the event loop."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "ringfold-store")

    @property
    def problem(self) -> str:
        """Why a write is taking so long, if that is known."""
        return ""

    async def open(self) -> list[RunRecord]:
        return await asyncio.wrap_future(self._thread.submit(self.load))

    async def write(self, writes: Sequence[Write], time: float) -> None:
        await asyncio.wrap_future(self._thread.submit(self.commit, writes, time))

    def close(self) -> None:
        self._thread.shutdown()

    @abc.abstractmethod
    def load(self) -> list[RunRecord]: ...

    @abc.abstractmethod
    def commit(self, writes: Sequence[Write], time: float) -> None:
        """All or none of them, so that the history always agrees with the records."""

    @abc.abstractmethod
    def read_history(
        self,
        wanted: Callable[[str], bool],
        most_ended: int = MAX_PAST_RUNS,
        most_changes: int = MAX_PAST_CHANGES,
    ) -> History:
        """Any thread may call it, and a long read holds up no write."""
