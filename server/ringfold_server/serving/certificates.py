"""The certificates that the coordinator serves: one that it signs itself, and perhaps its user's.

A client that trusts by token asks for the first by name. All others get the user's, if there is
one, and each new connection gets its latest good version.
"""

import functools
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import grpc

from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol import trust
from ringfold_server.serving import self_signed
from ringfold_server.serving.watched import Watched

CERTIFICATE_NAME, KEY_NAME = "self-signed.crt", "self-signed.key"


@dataclass(frozen=True)
class Certificate:
    chain: bytes
    key: bytes = field(repr=False)
    for_http: ssl.SSLContext


def watch(chain_file: Path, key_file: Path) -> Watched[Certificate]:
    parse = functools.partial(_parse, chain_file, key_file)
    return Watched("TLS certificate", parse, chain_file, key_file)


class Tls:
    """For gRPC and for HTTP, since tokens travel over both. The caller holds `folder`'s lock."""

    def __init__(self, folder: Path, users: Watched[Certificate] | None) -> None:
        self._own, self._users = _kept_in(folder), users
        self.fingerprint = trust.fingerprint(ssl.PEM_cert_to_DER_cert(self._own.chain.decode()))
        """That of the self-signed certificate."""

    def grpc_credentials(self) -> grpc.ServerCredentials:
        """For one port, since they give each certificate only to the first port that asks."""
        served = self._default()

        def configuration() -> grpc.ServerCertificateConfiguration:
            """gRPC serves the first of these that has the name asked for, and else the first."""
            pairs = [(each.key, each.chain) for each in (served, self._own)]
            return grpc.ssl_server_certificate_configuration(pairs)

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            """gRPC calls it before each handshake, and keeps what it has if it is given None."""
            nonlocal served
            earlier, served = served, self._default()
            return None if served is earlier else configuration()

        if self._users is None:
            return grpc.ssl_server_credentials([(served.key, served.chain)])
        return grpc.dynamic_ssl_server_credentials(configuration(), renewed)  # type: ignore[arg-type]

    def http_context(self) -> ssl.SSLContext:
        def choose(connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> None:
            served = self._own if name == trust.SERVER_NAME else self._default()
            connection.context = served.for_http

        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.sni_callback = choose  # OpenSSL calls it even if the client names no server.
        return context

    def _default(self) -> Certificate:
        return self._users.value if self._users else self._own


def _kept_in(folder: Path) -> Certificate:
    """It outlives a restart, for browsers and Prometheus. Workers would accept a new one."""
    files = folder / CERTIFICATE_NAME, folder / KEY_NAME
    try:
        return watch(*files).value
    except RingfoldError:
        try:
            self_signed.write(*files)
        except OSError as error:
            raise RingfoldError(
                f"cannot write a certificate in {folder}: {error.strerror}. Check that its disk is "
                "not full and is writable"
            ) from None
    return watch(*files).value


def _parse(chain_file: Path, key_file: Path, chain: bytes, key: bytes) -> Certificate:
    def ask_for_password() -> NoReturn:
        raise RingfoldError(f"its key {str(key_file)!r} must not be encrypted")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(chain_file, key_file, ask_for_password)
    except OSError:
        raise RingfoldError(
            f"it and {str(key_file)!r} are not a PEM certificate and its own key"
        ) from None
    return Certificate(chain, key, context)
