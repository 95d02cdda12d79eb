"""The gRPC face of the coordinator."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from ringfold_protos.limits import MAX_SUBGROUP_NAME_LENGTH, MAX_WATCHERS
from ringfold_protos.protocol import rpc, wire
from ringfold_protos.protocol.messages import Hello
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import clipped
from ringfold_protos.v1 import coordinator_pb2
from ringfold_server.jobs import claims, events, operations
from ringfold_server.serving.gate import Forbidden, Unknown
from ringfold_server.serving.guard import Context, Guard, token_digest
from ringfold_server.serving.screening import Malformed, read_message
from ringfold_server.serving.shell import Shell
from ringfold_server.serving.streams import Stream
from ringfold_server.serving.term import Term
from ringfold_server.serving.tokens import Grant, Role
from ringfold_server.storage.store import Deposed, StoreError

M = TypeVar("M", bound=Message)

_HELLO_SECONDS = 60.0
# A status travels percent-encoded, and clients drop one of over 8 KB.
_LONGEST_DETAILS = 600
# An operator who asks while the store is out of reach gets an answer before the client gives up.
_SETTLING_SECONDS = 3.0
_CODES: dict[type, grpc.StatusCode] = {
    operations.NoSuchTarget: grpc.StatusCode.NOT_FOUND,
    operations.NotPossible: grpc.StatusCode.FAILED_PRECONDITION,
}


class CoordinatorService:
    """Takes and gives raw bytes, so that a plan is serialized once for all of its readers."""

    def __init__(self, shell: Shell, guard: Guard) -> None:
        self._shell = shell
        self._guard = guard
        self._watchers = asyncio.Semaphore(MAX_WATCHERS)
        self._reading_history = asyncio.Lock()

    def handler(self) -> grpc.GenericRpcHandler:
        unary: dict[str, Callable[[bytes, Context], Any]] = {
            "Introduce": self._introduce,
            "GetPlan": self._get_plan,
            "GetStatus": self._get_status,
            "GetHistory": self._get_history,
            "DrainWorker": functools.partial(self._command, events.DrainWorker),
            "EvictWorker": functools.partial(self._command, events.EvictWorker),
            "StopJob": functools.partial(self._command, events.StopJob),
        }
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            **{name: grpc.unary_unary_rpc_method_handler(each) for name, each in unary.items()},
            "WatchPlan": grpc.unary_stream_rpc_method_handler(self._watch_plan),
            "WatchLeadership": grpc.unary_stream_rpc_method_handler(self._watch_leadership),
            "Attach": grpc.stream_stream_rpc_method_handler(self._attach),
        }
        return grpc.method_handlers_generic_handler(rpc.SERVICE, methods)

    def recheck_waiting_workers(self) -> None:
        """After the tokens have changed. A run must not admit a worker on one that is revoked."""
        if (term := self._shell.term) is None:
            return
        for hello in term.jobs.seats.waiting():
            try:
                self._guard.check_session(hello)
            except (Unknown, Forbidden) as refusal:
                reason = f"the coordinator's tokens have changed, and now {refusal}"
                term.step(events.Revoked(hello.id, reason))

    async def _introduce(self, request: bytes, context: Context) -> bytes:
        parsed = await _decoded(coordinator_pb2.Introduction, request, context)
        return (await self._guard.introduce(parsed, context)).SerializeToString()

    async def _watch_leadership(self, _: bytes, context: Context) -> None:
        shell = self._shell
        while not shell.has_stopped:
            changed, term = shell.changed, shell.term.number if shell.term else 0
            news = coordinator_pb2.Leadership(store=shell.standing.store, term=term)
            await context.write(news.SerializeToString())
            await changed.wait()

    async def _get_plan(self, request: bytes, context: Context) -> bytes:
        job = (await _parsed(request, context)).job or "default"
        await self._require_reader(context, job)
        term = await self._term(context)
        if (plan := term.jobs.names.plan_of(job)) is None:
            missing = f"no job named {clipped(repr(job), _LONGEST_DETAILS)} is running"
            await context.abort(grpc.StatusCode.NOT_FOUND, missing)
        await self._settle(term, context, grpc.StatusCode.UNAVAILABLE, "its plan is not stored yet")
        return _encode_plan(plan)

    async def _watch_plan(self, request: bytes, context: Context) -> None:
        job = (await _parsed(request, context)).job or "default"
        await self._require_reader(context, job)
        if self._watchers.locked():
            full = f"the coordinator is at its limit of {MAX_WATCHERS} watchers"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, full)
        async with self._watchers:
            term = await self._term(context)
            with term.watch(job) as plans:
                while plan := await plans.get():
                    await self._require_reader(context, job)  # The token may have been revoked.
                    await context.write(_encode_plan(plan))
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the watch has ended: start it again")

    async def _get_status(self, request: bytes, context: Context) -> bytes:
        job = (await _parsed(request, context)).job
        grant = await self._require_reader(context, job)
        await self._term(context)
        return wire.encode(self._shell.status(job, grant.covers), coordinator_pb2.Status)

    async def _get_history(self, request: bytes, context: Context) -> bytes:
        job = (await _parsed(request, context)).job
        grant = await self._require_reader(context, job)
        term = await self._term(context)
        with contextlib.suppress(TimeoutError, Deposed):
            await asyncio.wait_for(term.settled(), _SETTLING_SECONDS)

        def read() -> bytes:
            found = term.store.read_history(lambda j: job in ("", j) and grant.covers(j))
            return wire.encode(found, coordinator_pb2.History)

        # One thread at a time, so that no number of readers can hold up a verdict.
        async with self._reading_history:
            try:
                return await asyncio.to_thread(read)
            except StoreError as error:
                await context.abort(grpc.StatusCode.INTERNAL, str(error))

    async def _command(
        self, command: Callable[..., events.Command], request: bytes, context: Context
    ) -> bytes:
        target = await _parsed(request, context)
        grant = await self._guard.require(context, Role.ADMIN, target.job)
        worker = [] if command is events.StopJob else [target.worker]
        term, failed = await self._term(context), grpc.StatusCode.INTERNAL
        await self._settle(term, context, failed, "nothing was done")
        receipt = term.step(command(target.job, grant.operator, *worker)).receipt
        if isinstance(receipt, Exception):
            await context.abort(_CODES[type(receipt)], clipped(str(receipt), _LONGEST_DETAILS))
        await self._settle(term, context, failed, "the command may or may not take effect")
        return coordinator_pb2.Receipt(message=receipt).SerializeToString()

    async def _term(self, context: Context) -> Term:
        if self._shell.term is None:
            why = clipped(self._shell.why_not_leading, _LONGEST_DETAILS)
            await context.abort(grpc.StatusCode.UNAVAILABLE, why)
        return self._shell.term

    async def _settle(
        self, term: Term, context: Context, code: grpc.StatusCode, consequence: str
    ) -> None:
        try:
            await asyncio.wait_for(term.settled(), _SETTLING_SECONDS)
        except (TimeoutError, Deposed):
            text = f"the coordinator cannot write its store for now, so {consequence}"
            await context.abort(code, text)

    async def _require_reader(self, context: Context, job: str) -> Grant:
        """An empty `job` stands for whichever jobs the token covers."""
        roots = claims.roots_of_name(self._shell.jobs, job) if job else ()
        return await self._guard.require(context, Role.READ, *roots)

    async def _attach(self, requests: AsyncIterator[bytes], context: Context) -> None:
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                hello = read_message(await anext(requests, b""))
        except (Malformed, TimeoutError):
            hello = None
        if not isinstance(hello, Hello):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a session opens with a Hello")
        hello = replace(hello, token_digest=token_digest(context.invocation_metadata()))
        term = await self._term(context)
        async with self._guard.refusing(context):
            self._guard.check_session(hello)
        stream = term.open(hello)
        reader = asyncio.create_task(_read(requests, term, stream))
        try:
            while (data := await stream.outbox.get()) is not None:
                await context.write(data)
            problem = reader.result() if reader.done() else None
        finally:
            reader.cancel()
            term.close(stream)
        if problem:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)
        if term.has_ended:  # A worker that is leaving takes a clean end for the answer.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it has ceased to lead")


async def _read(requests: AsyncIterator[bytes], term: Term, stream: Stream) -> str | None:
    """Returns what was wrong with the stream, if anything."""
    try:
        async for data in requests:
            term.deliver(stream, read_message(data))
        return None
    except Malformed as problem:
        return str(problem)
    finally:
        term.once_settled(stream.end)


async def _parsed(request: bytes, context: Context) -> coordinator_pb2.WorkerRequest:
    """On the wire, a `PlanRequest` is a `WorkerRequest` that names no worker."""
    parsed = await _decoded(coordinator_pb2.WorkerRequest, request, context)
    if max(len(parsed.job), len(parsed.worker)) > MAX_SUBGROUP_NAME_LENGTH:
        too_long = f"a name is over the limit of {MAX_SUBGROUP_NAME_LENGTH} characters"
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, too_long)
    return parsed


async def _decoded(kind: type[M], request: bytes, context: Context) -> M:
    try:
        return kind.FromString(request)
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request cannot be decoded")


def _encode_plan(plan: Plan) -> bytes:
    return wire.encode(plan, coordinator_pb2.Plan)
