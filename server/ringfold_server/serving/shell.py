"""Leads whenever it holds the office, and stands by in between. The event loop owns all of it."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn, TypeVar

from ringfold_protos.protocol import rpc
from ringfold_protos.protocol.status import Status
from ringfold_protos.text import printable
from ringfold_server.jobs import events
from ringfold_server.jobs.coordinator import Coordinator, Policy
from ringfold_server.jobs.seating import Jobs
from ringfold_server.jobs.survey import survey
from ringfold_server.leadership.office import Office, Standing
from ringfold_server.serving.term import Term
from ringfold_server.storage.store import Deposed

logger = logging.getLogger("ringfold.coordinator")

T = TypeVar("T")

_TICK_SECONDS = 0.1
_STANDBY_SECONDS = 0.02
_LAST_WRITE_SECONDS = 2.0


class Shell:
    def __init__(self, policy: Policy, office: Office) -> None:
        self.term: Term | None = None
        self.standing = Standing(0)
        self.changed = asyncio.Event()
        """It is set, and replaced, when `term` or the store's identity changes."""
        self._policy, self._office = policy, office
        self._no_jobs = Coordinator(policy, (), bytes, 0).jobs
        self._problem = ""
        self.has_stopped = False

    @property
    def jobs(self) -> Jobs:
        return self.term.jobs if self.term else self._no_jobs

    @property
    def leads(self) -> bool:
        return self.term is not None and not self.standing.doubt

    @property
    def why_not_leading(self) -> str:
        leader = "" if self.standing.term else printable(self.standing.leader)
        cause = f"{leader} leads: name all the coordinators" if leader else "none leads yet"
        return f"{rpc.STANDS_BY}, and {self.standing.doubt or cause}"

    def status(self, job: str, may_see: Callable[[str], bool]) -> Status:
        found = survey(self.jobs, job, may_see)
        return replace(found, leader=self.standing.leader, problem=self._problem)

    async def run(self) -> NoReturn:
        """Until it is cancelled, or raises `StoreError`."""
        served = None
        while True:
            while not (standing := self._look()).term or standing.tenure == served:
                # A store that another has just been writing is no lost or old one.
                if standing.leader and not standing.term:
                    self._policy = replace(self._policy, may_lack_runs=False)
                await asyncio.sleep(_STANDBY_SECONDS)
            served = standing.tenure
            with contextlib.suppress(Deposed):
                await self._lead(standing)
            logger.warning("this coordinator has lost its lease, and stands by")

    def stop(self) -> None:
        self.has_stopped = True
        self._note_change()

    async def await_visit(self, wait_seconds: float) -> None:
        """Returns once workers have come and gone, or none has come in time."""
        while wait_seconds > 0 and not (self.term and self.term.has_had_workers):
            await asyncio.sleep(_TICK_SECONDS)
            wait_seconds -= _TICK_SECONDS
        while self.term and self.term.has_workers:
            await asyncio.sleep(_TICK_SECONDS)

    async def _lead(self, elected: Standing) -> None:
        def is_sure() -> bool:
            standing = self._office.standing  # It may have been frozen since its last look.
            return standing.tenure == elected.tenure and not standing.doubt

        with contextlib.closing(self._office.store_of(elected.term)) as store:
            records = await self._in_office(elected, asyncio.ensure_future(store.open()))
            term = Term(elected.term, self._policy, store, records, is_sure)
            writing = asyncio.create_task(term.keep_writing())
            try:
                self._begin(term)
                await self._in_office(elected, writing)
            except asyncio.CancelledError:
                term.step(events.Tick())
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(term.settled(), _LAST_WRITE_SECONDS)
                raise
            finally:
                writing.cancel()
                term.end()
                self._begin(None)

    async def _in_office(self, elected: Standing, work: asyncio.Future[T]) -> T:
        """Awaits it, and ticks meanwhile."""
        work.add_done_callback(lambda _: work.cancelled() or work.exception())
        while not (await asyncio.wait([work], timeout=_TICK_SECONDS))[0]:
            if self._look().tenure != elected.tenure:
                raise Deposed
            if self.term:
                self.term.step(events.Tick())
        return work.result()

    def _begin(self, term: Term | None) -> None:
        self.term = term
        self._note_change()
        if term and self.standing.leader:
            logger.info("this coordinator leads, in term %d", term.number)

    def _look(self) -> Standing:
        earlier, self.standing = self.standing, (standing := self._office.standing)
        if standing.store != earlier.store:
            self._note_change()
        if standing.leader not in ("", earlier.leader) and not standing.term:
            logger.info("standing by for %s", printable(standing.leader))
        problem = standing.doubt or (self.term.store.problem if self.term else "")
        if problem and not self._problem:
            logger.warning("nothing can be settled, since %s", problem)
        elif self._problem and not problem:
            logger.warning("the store answers again")
        self._problem = problem
        return standing

    def _note_change(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
