"""Applies the gate to gRPC's calls, and to the sessions of workers."""

import contextlib
import hmac
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health

from ringfold_protos.protocol import rpc, trust
from ringfold_protos.protocol.messages import Hello
from ringfold_protos.v1.coordinator_pb2 import Introduction
from ringfold_server.jobs import claims
from ringfold_server.serving.gate import Forbidden, Gate, Unknown, bearer_token
from ringfold_server.serving.shell import Shell
from ringfold_server.serving.tokens import Grant, Role

Context = grpc.aio.ServicerContext[Any, Any]

_INTRODUCE = rpc.method("Introduce")
_SESSIONS = rpc.method("Attach"), rpc.method("WatchLeadership")


class Guard(grpc.aio.ServerInterceptor):
    """As an interceptor it turns away unknown tokens, before any request is read.

    A token that has been replaced or revoked still serves the runs that admitted members with it,
    so that a rotation ends no job. It admits nobody new, and serves no other call.
    """

    def __init__(self, gate: Gate, shell: Shell, fingerprint: bytes) -> None:
        self._gate = gate
        self._shell = shell
        self._fingerprint = fingerprint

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
            # A probe has no token, and a client sends its own only after the introduction.
            if not method.startswith(f"/{health.SERVICE_NAME}/") and method != _INTRODUCE:
                self._gate.grant_of(shown)
        except Unknown as error:
            refusal, is_session = error, method in _SESSIONS
            if not (is_session and shown in claims.admitted_tokens(self._shell.jobs)):
                # A streaming handler suits every kind of method, and reads no request.
                return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)

    async def introduce(self, request: Introduction, context: Context) -> Introduction:
        """Proves the token that the client has proved, and no other."""
        if request.fingerprint != self._fingerprint:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "that certificate is not the coordinator's"
            )
        subject = self._fingerprint, request.nonce
        known = [*self._gate.token_digests, *claims.admitted_tokens(self._shell.jobs)]
        for key in {each for each in known if trust.hint(each) == request.hint}:
            if hmac.compare_digest(request.proof, trust.proof(key, "client", *subject)):
                return Introduction(proof=trust.proof(key, "coordinator", *subject))
        if not self._gate.is_open:
            await self._refuse(context, Unknown("the token is wrong"))
        return Introduction(asks_for_no_token=True)

    async def require(self, context: Context, role: Role, *jobs: str) -> Grant:
        async with self.refusing(context):
            return self._gate.check(token_digest(context.invocation_metadata()), role, *jobs)

    def check_session(self, hello: Hello) -> None:
        """Raises `Unknown` or `Forbidden`."""
        touched = claims.roots_touched_by(self._shell.jobs, hello)
        try:
            self._gate.check(hello.token_digest, Role.JOIN, hello.root_job)
        except (Unknown, Forbidden):
            if touched != {hello.root_job} or not claims.is_admitted(self._shell.jobs, hello):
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
        peer = context.peer()  # For a relayed connection it is only the relay's Unix socket.
        self._gate.log_refusal(None if peer.startswith("unix") else peer, refusal)
        is_unknown = isinstance(refusal, Unknown)
        code = grpc.StatusCode.UNAUTHENTICATED if is_unknown else grpc.StatusCode.PERMISSION_DENIED
        await context.abort(code, str(refusal))


def token_digest(metadata: Iterable[Any] | None) -> bytes:
    return trust.digest(bearer_token(str(dict(metadata or ()).get("authorization", ""))))
