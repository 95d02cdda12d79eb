"""Who may talk to the coordinator: the token, and the certificate that it serves."""

import hashlib
import hmac
import logging
import math
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health

from ringfold_protos.errors import RingfoldError

logger = logging.getLogger("ringfold.coordinator")

# Strangers must not be able to fill the log.
_SECONDS_BETWEEN_WARNINGS = 10.0


class Gate:
    """Judges the tokens that callers show. Without a token of its own it lets everyone in."""

    def __init__(self, token: str | None) -> None:
        self._digest = _digest(token) if token else None
        self._warned_at = -math.inf

    def objection(self, shown: str | None) -> str | None:
        # Digests have one length, so the comparison's time gives away nothing of the token's.
        if self._digest is None or hmac.compare_digest(self._digest, _digest(shown or "")):
            return None
        return "the token is wrong" if shown else "the token is missing"

    def log_refusal(self, peer: str, objection: str) -> None:
        if time.monotonic() - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            logger.warning("refused a request from %s: %s", peer, objection)


def bearer_token(authorization: str) -> str | None:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


class TokenInterceptor(grpc.aio.ServerInterceptor):
    """Guards every method but those of health, which probes call without credentials."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        header = dict(handler_call_details.invocation_metadata).get("authorization", "")
        objection = self._gate.objection(bearer_token(str(header)))
        if objection is None or handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return await continuation(handler_call_details)

        async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> NoReturn:
            self._gate.log_refusal(context.peer(), objection)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, objection)

        # A streaming handler suits every kind of method, and starts before any request is read.
        return grpc.stream_stream_rpc_method_handler(refuse)


@dataclass(frozen=True)
class Tls:
    """One certificate, for gRPC and for HTTP, since the token travels over both."""

    grpc_credentials: grpc.ServerCredentials
    http_context: ssl.SSLContext

    @classmethod
    def load(cls, chain: Path, key: Path) -> "Tls":
        def ask_for_password() -> NoReturn:
            raise RingfoldError(f"the TLS key {str(key)!r} must not be encrypted")

        try:
            pair = key.read_bytes(), chain.read_bytes()
        except OSError as error:
            raise RingfoldError(f"cannot read {error.filename!r}: {error.strerror}") from None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(chain, key, ask_for_password)
        except ssl.SSLError:
            raise RingfoldError(
                f"{str(chain)!r} and {str(key)!r} are not a PEM certificate and its own key"
            ) from None
        return cls(grpc.ssl_server_credentials([pair]), context)
