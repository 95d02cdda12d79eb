"""The gRPC face of the coordinator."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from ringfold_protos.limits import MAX_SUBGROUP_NAME_LENGTH, MAX_WATCHERS
from ringfold_protos.protocol import rpc, wire
from ringfold_protos.protocol.messages import FailureKind, Hello
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import clipped
from ringfold_protos.v1 import coordinator_pb2
from ringfold_server.runs import claims, operations
from ringfold_server.runs.coordinator import Coordinator
from ringfold_server.runs.survey import survey
from ringfold_server.serving.gate import Forbidden, Unknown
from ringfold_server.serving.guard import Context, Guard, token_digest
from ringfold_server.serving.screening import Malformed, read_message
from ringfold_server.serving.shell import Shell, Stream
from ringfold_server.serving.tokens import Grant, Role
from ringfold_server.storage.store import StoreError

M = TypeVar("M", bound=Message)

_HELLO_SECONDS = 60.0
# A status travels percent-encoded, and clients drop one of over 8 KB.
_LONGEST_DETAILS = 600
_CODES = {
    operations.NoSuchTarget: grpc.StatusCode.NOT_FOUND,
    operations.NotPossible: grpc.StatusCode.FAILED_PRECONDITION,
    StoreError: grpc.StatusCode.INTERNAL,
}


class CoordinatorService:
    """Takes and gives raw bytes, so that a plan is serialized once for all of its readers."""

    def __init__(self, shell: Shell, guard: Guard) -> None:
        self._shell = shell
        self._coordinator = shell.coordinator
        self._guard = guard
        self._watchers = asyncio.Semaphore(MAX_WATCHERS)
        self._reading_history = asyncio.Lock()

    def handler(self) -> grpc.GenericRpcHandler:
        unary: dict[str, Callable[[bytes, Context], Any]] = {
            "Introduce": self._introduce,
            "GetPlan": self._get_plan,
            "GetStatus": self._get_status,
            "GetHistory": self._get_history,
            "DrainWorker": functools.partial(self._command, operations.drain),
            "EvictWorker": functools.partial(self._command, operations.evict),
            "StopJob": functools.partial(self._command, operations.stop),
        }
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            **{name: grpc.unary_unary_rpc_method_handler(each) for name, each in unary.items()},
            "WatchPlan": grpc.unary_stream_rpc_method_handler(self._watch_plan),
            "Attach": grpc.stream_stream_rpc_method_handler(self._attach),
        }
        return grpc.method_handlers_generic_handler(rpc.SERVICE, methods)

    def recheck_waiting_workers(self) -> None:
        """After the tokens have changed. A run must not admit a worker on one that is revoked."""

        def recheck(coordinator: Coordinator, now: float) -> None:
            for hello in coordinator.waiting_workers():
                try:
                    self._guard.check_session(hello)
                except (Unknown, Forbidden) as refusal:
                    message = f"the coordinator's tokens have changed, and now {refusal}"
                    coordinator.turn_away(hello.id, FailureKind.REFUSED, message, now)

        self._shell.carry_out(recheck)

    async def _introduce(self, request: bytes, context: Context) -> bytes:
        parsed = await _decoded(coordinator_pb2.Introduction, request, context)
        return (await self._guard.introduce(parsed, context)).SerializeToString()

    async def _get_plan(self, request: bytes, context: Context) -> bytes:
        job = (await _parsed(request, context)).job or "default"
        await self._require_reader(context, job)
        if (plan := self._coordinator.plan_of(job)) is None:
            missing = f"no job named {clipped(repr(job), _LONGEST_DETAILS)} is running"
            await context.abort(grpc.StatusCode.NOT_FOUND, missing)
        return _encode_plan(plan)

    async def _watch_plan(self, request: bytes, context: Context) -> None:
        job = (await _parsed(request, context)).job or "default"
        await self._require_reader(context, job)
        if self._watchers.locked():
            full = f"the coordinator is at its limit of {MAX_WATCHERS} watchers"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, full)
        async with self._watchers:
            with self._shell.watch(job) as plans:
                while plan := await plans.get():
                    await self._require_reader(context, job)  # The token may have been revoked.
                    await context.write(_encode_plan(plan))
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the watch has ended: start it again")

    async def _get_status(self, request: bytes, context: Context) -> bytes:
        job = (await _parsed(request, context)).job
        grant = await self._require_reader(context, job)
        return wire.encode(survey(self._coordinator, job, grant.covers), coordinator_pb2.Status)

    async def _get_history(self, request: bytes, context: Context) -> bytes:
        job = (await _parsed(request, context)).job
        grant = await self._require_reader(context, job)

        def read() -> bytes:
            found = self._shell.store.read_history(lambda j: job in ("", j) and grant.covers(j))
            return wire.encode(found, coordinator_pb2.History)

        # One thread at a time, so that no number of readers can hold up a verdict.
        async with self._reading_history:
            try:
                return await asyncio.to_thread(read)
            except StoreError as error:
                await context.abort(_CODES[StoreError], str(error))

    async def _command(
        self, operation: Callable[..., str], request: bytes, context: Context
    ) -> bytes:
        target = await _parsed(request, context)
        grant = await self._guard.require(context, Role.ADMIN, target.job)
        names = [target.job] if operation is operations.stop else [target.job, target.worker]
        try:
            done = self._shell.carry_out(lambda c, now: operation(c, *names, grant.operator, now))
        except (operations.NoSuchTarget, operations.NotPossible, StoreError) as error:
            await context.abort(_CODES[type(error)], clipped(str(error), _LONGEST_DETAILS))
        return coordinator_pb2.Receipt(message=done).SerializeToString()

    async def _require_reader(self, context: Context, job: str) -> Grant:
        """An empty `job` stands for whichever jobs the token covers."""
        roots = claims.roots_of_name(self._coordinator, job) if job else ()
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
        async with self._guard.refusing(context):
            self._guard.check_session(hello)
        stream = self._shell.open(hello)
        reader = asyncio.create_task(self._read(requests, stream))
        try:
            while (data := await stream.outbox.get()) is not None:
                await context.write(data)
            problem = reader.result() if reader.done() else None
        finally:
            reader.cancel()
            self._shell.close(stream)
        if problem:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)

    async def _read(self, requests: AsyncIterator[bytes], stream: Stream) -> str | None:
        """Returns what was wrong with the stream, if anything."""
        try:
            async for data in requests:
                self._shell.deliver(stream, read_message(data))
            return None
        except Malformed as problem:
            return str(problem)
        finally:
            stream.outbox.put_nowait(None)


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
