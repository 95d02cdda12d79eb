"""Applies the gate to gRPC's calls, and to the sessions of workers."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health

from ringfold_protos.protocol import rpc
from ringfold_protos.protocol.messages import Hello
from ringfold_server.runs import claims
from ringfold_server.runs.coordinator import Coordinator
from ringfold_server.serving.gate import Forbidden, Gate, Unknown, bearer_token
from ringfold_server.serving.tokens import Grant, Role, digest

Context = grpc.aio.ServicerContext[Any, Any]


class Guard(grpc.aio.ServerInterceptor):
    """As an interceptor it turns away unknown tokens, before any request is read.

    A token that has been replaced or revoked still serves the runs that admitted members with it,
    so that a rotation ends no job. It admits nobody new, and serves no other call.
    """

    def __init__(self, gate: Gate, coordinator: Coordinator) -> None:
        self._gate = gate
        self._coordinator = coordinator

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        shown = token_digest(handler_call_details.invocation_metadata)

        async def refuse(_: object, context: Context) -> None:
            await self._refuse(context, refusal)

        try:
            if not method.startswith(f"/{health.SERVICE_NAME}/"):  # Probes have no credentials.
                self._gate.grant_of(shown)
        except Unknown as error:
            refusal, is_session = error, method == rpc.method("Attach")
            if not (is_session and claims.has_admitted_with(self._coordinator, shown)):
                # A streaming handler suits every kind of method, and reads no request.
                return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)

    async def require(self, context: Context, role: Role, *jobs: str) -> Grant:
        async with self.refusing(context):
            return self._gate.check(token_digest(context.invocation_metadata()), role, *jobs)

    def check_session(self, hello: Hello) -> None:
        """Raises `Unknown` or `Forbidden`."""
        touched = claims.roots_touched_by(self._coordinator, hello)
        try:
            self._gate.check(hello.token_digest, Role.JOIN, hello.root_job)
        except (Unknown, Forbidden):
            if touched != {hello.root_job} or not claims.is_admitted(self._coordinator, hello):
                raise
            return
        if not all(map(self._gate.grant_of(hello.token_digest).covers, touched)):
            raise Forbidden("the request names a run or a worker of a job that the token lacks")

    @contextlib.asynccontextmanager
    async def refusing(self, context: Context) -> AsyncIterator[None]:
        try:
            yield
        except (Unknown, Forbidden) as refusal:
            await self._refuse(context, refusal)

    async def _refuse(self, context: Context, refusal: Unknown | Forbidden) -> NoReturn:
        self._gate.log_refusal(context.peer(), refusal)
        is_unknown = isinstance(refusal, Unknown)
        code = grpc.StatusCode.UNAUTHENTICATED if is_unknown else grpc.StatusCode.PERMISSION_DENIED
        await context.abort(code, str(refusal))


def token_digest(metadata: Iterable[Any] | None) -> bytes:
    return digest(bearer_token(str(dict(metadata or ()).get("authorization", ""))))
