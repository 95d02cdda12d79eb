"""The certificate that the coordinator serves. Each new connection gets the latest good one."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import grpc

from ringfold_protos.errors import RingfoldError
from ringfold_server.serving.watched import Watched


@dataclass(frozen=True)
class _Certificate:
    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext


class Tls:
    """One certificate, for gRPC and for HTTP, since tokens travel over both."""

    def __init__(self, chain: Path, key: Path) -> None:
        self._chain, self._key = chain, key
        self.file = Watched("TLS certificate", self._parse, chain, key)

    def grpc_credentials(self) -> grpc.ServerCredentials:
        served = self.file.value

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            """gRPC calls it before each handshake, and keeps what it has if it is given None."""
            nonlocal served
            earlier, served = served, self.file.value
            return None if served is earlier else served.for_grpc

        return grpc.dynamic_ssl_server_credentials(served.for_grpc, renewed)  # type: ignore[arg-type]

    def http_context(self) -> ssl.SSLContext:
        def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = self.file.value.for_http

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.sni_callback = choose  # OpenSSL calls it even if the client names no server.
        return context

    def _parse(self, chain: bytes, key: bytes) -> _Certificate:
        def ask_for_password() -> NoReturn:
            raise RingfoldError(f"its key {str(self._key)!r} must not be encrypted")

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self._chain, self._key, ask_for_password)
        except OSError:
            raise RingfoldError(
                f"it and {str(self._key)!r} are not a PEM certificate and its own key"
            ) from None
        return _Certificate(grpc.ssl_server_certificate_configuration([(key, chain)]), context)
