"""Entering a run, for a job's group and for its subgroups alike."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from ringfold.agreement import splitting
from ringfold.agreement.splitting import Step
from ringfold.calls.engine import Engine
from ringfold.member.enrolment import Endpoint, Enrolment
from ringfold.process import supervision, user_files
from ringfold.process.settings import Settings
from ringfold.transport import routes
from ringfold_protos.errors import AttachError
from ringfold_protos.protocol.messages import FailureKind, Parent


class Attachment:
    """One worker's place in one run that has started, or that it is joining."""

    def __init__(self, enrolment: Enrolment, *, is_subgroup: bool) -> None:
        self.settings = enrolment.settings
        self._enrolment = enrolment
        with _closed_on_error(enrolment):
            is_joiner = enrolment.engine.await_start()
            self.dispatcher = enrolment.open_for_calls()
            if is_joiner:
                return  # It has no links to prove until its first sync.
            outcome = self.dispatcher.run_opening_call()
            if outcome.failure is not None and is_subgroup:
                raise outcome.error("attach")
            if outcome.failure is not None:
                raise AttachError(f"attach: {outcome.failure.message}")

    @classmethod
    def attach(cls, settings: Settings) -> "Attachment":
        deadline = time.monotonic() + settings.timeout
        local_ip = routes.await_route(settings.coordinator, settings.timeout)
        # By now a coordinator of this user's has made the user's own token. Subgroups keep it.
        token = settings.network.token or user_files.own_token()
        settings = replace(settings, network=replace(settings.network, token=token))
        with contextlib.ExitStack() as unless_enrolled:
            listener, address = routes.open_data_port(settings.network, local_ip)
            unless_enrolled.callback(listener.close)
            endpoint = Endpoint(listener, address)
            enrolment = Enrolment(settings, endpoint, deadline - time.monotonic())
            unless_enrolled.pop_all()
        attachment = cls(enrolment, is_subgroup=False)
        if settings.shared.elastic:
            supervision.tell_launcher(
                job=settings.job, name=settings.name, min_workers=settings.shared.min_workers
            )
        return attachment

    def subgroup(self, key: str, ranks: list[int], timeout: float) -> "Attachment":
        """A child run of `ranks`, in that order. Only they call it, with one key."""
        return Attachment(self._enrol(key, ranks, timeout), is_subgroup=True)

    def split(self, key: str, ranks: list[int]) -> "Attachment | None":
        """As `subgroup`, but with one outcome. Every member calls it, if only with no `ranks`."""
        enrolment, child, problem = None, None, None
        timeout = max(self._enrolment.engine.snapshot.timeout, self.settings.timeout)
        with contextlib.ExitStack() as unless_agreed:
            for step in splitting.STEPS:
                if step is Step.VOTE:
                    self._vote(problem)
                    continue
                try:
                    if step is Step.ENROL and ranks:
                        enrolment = self._enrol(key, ranks, timeout)
                        unless_agreed.enter_context(_closed_on_error(enrolment))
                        enrolment.engine.await_enrolment()
                    elif enrolment is not None:
                        child = Attachment(enrolment, is_subgroup=True)
                except Exception as error:
                    problem = error
        return child

    @property
    def engine(self) -> Engine:
        return self._enrolment.engine

    def close(self, error: BaseException | None = None) -> None:
        self._enrolment.close(error)

    def _enrol(self, key: str, ranks: list[int], timeout: float) -> Enrolment:
        plan, shared = self.dispatcher.plan, self.settings.shared
        rank, members = self.dispatcher.place.rank, plan.counterparts(self._enrolment.engine.id)
        if self.settings.replica:
            key = f"{key}-{self.settings.replica.index}"
        min_workers = 1 if shared.elastic else None
        settings = replace(
            self.settings,
            job=f"{plan.job}/{plan.run_id[:8]}-{key}",
            shared=replace(shared, workers=len(ranks), min_workers=min_workers, replica_size=0),
            timeout=timeout,
            rank=ranks.index(rank),
            task=members[rank].task,
            devices=members[rank].devices,
            replica=None,
        )
        parent = Parent(
            plan.run_id, tuple(members[each].id for each in ranks), self._enrolment.root_job
        )
        endpoint = self._enrolment.endpoint
        return Enrolment(settings, endpoint, settings.timeout, (self._enrolment, parent))

    def _vote(self, problem: Exception | None) -> None:
        """Raises the same kind of error on every member, unless none had a problem."""
        outcome = self.dispatcher.run_vote(problem)
        failure = outcome.failure
        if failure is not None and failure.kind is FailureKind.MISMATCH:
            raise AttachError(f"split: a subgroup did not start, so {failure.message}") from problem
        self.dispatcher.deliver("split", outcome)
        if problem is not None:
            raise AttachError(f"split: a subgroup did not start: {problem}") from problem


@contextlib.contextmanager
def _closed_on_error(enrolment: Enrolment) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        enrolment.close(error)
        raise
