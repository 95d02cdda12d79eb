"""The gRPC face of the coordinator."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ringfold_protos.limits import MAX_SUBGROUP_NAME_LENGTH, MAX_WATCHERS
from ringfold_protos.protocol import rpc, wire
from ringfold_protos.protocol.messages import Hello
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import clipped
from ringfold_protos.v1 import coordinator_pb2
from ringfold_server.runs.survey import survey
from ringfold_server.screening import Malformed, read_message
from ringfold_server.shell import Shell, Stream

Context = grpc.aio.ServicerContext[Any, Any]

_HELLO_SECONDS = 60.0
# A status travels percent-encoded, and clients drop one of over 8 KB.
_QUOTED_LENGTH = 300


class CoordinatorService:
    """Takes and gives raw bytes, so that a plan is serialized once for all of its readers."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._watchers = asyncio.Semaphore(MAX_WATCHERS)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "GetPlan": grpc.unary_unary_rpc_method_handler(self._get_plan),
            "WatchPlan": grpc.unary_stream_rpc_method_handler(self._watch_plan),
            "GetStatus": grpc.unary_unary_rpc_method_handler(self._get_status),
            "Attach": grpc.stream_stream_rpc_method_handler(self._attach),
        }
        return grpc.method_handlers_generic_handler(rpc.SERVICE, methods)

    async def _get_plan(self, request: bytes, context: Context) -> bytes:
        job = await _job_of(request, context) or "default"
        plan = self._shell.coordinator.plan_of(job)
        if plan is None:
            missing = f"no job named {clipped(repr(job), _QUOTED_LENGTH)} is running"
            await context.abort(grpc.StatusCode.NOT_FOUND, missing)
        return _encode_plan(plan)

    async def _watch_plan(self, request: bytes, context: Context) -> None:
        job = await _job_of(request, context) or "default"
        if self._watchers.locked():
            full = f"the coordinator is at its limit of {MAX_WATCHERS} watchers"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, full)
        async with self._watchers:
            with self._shell.watch(job) as plans:
                while plan := await plans.get():
                    await context.write(_encode_plan(plan))
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the watch has ended: start it again")

    async def _get_status(self, request: bytes, context: Context) -> bytes:
        status = survey(self._shell.coordinator, await _job_of(request, context))
        return wire.encode(status, coordinator_pb2.Status)

    async def _attach(self, requests: AsyncIterator[bytes], context: Context) -> None:
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                hello = read_message(await anext(requests, b""))
        except (Malformed, TimeoutError):
            hello = None
        if not isinstance(hello, Hello):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a session opens with a Hello")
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


async def _job_of(request: bytes, context: Context) -> str:
    try:
        job = coordinator_pb2.PlanRequest.FromString(request).job
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request cannot be decoded")
    if len(job) > MAX_SUBGROUP_NAME_LENGTH:
        too_long = f"the job's name is over the limit of {MAX_SUBGROUP_NAME_LENGTH} characters"
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, too_long)
    return job


def _encode_plan(plan: Plan) -> bytes:
    return wire.encode(plan, coordinator_pb2.Plan)
