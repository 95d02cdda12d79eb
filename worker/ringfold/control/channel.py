"""A gRPC channel to a coordinator that has proved itself, by the token or by an authority.

It is always under TLS. `ringfold_protos.protocol.trust` describes the proof by token. One thread
opens and uses a channel, and any thread may close it.
"""

import contextlib
import errno
import hmac
import os
import secrets
import select
import socket
import ssl
import threading
import time

import grpc
from google.protobuf.message import DecodeError

from ringfold.process import environment, user_files
from ringfold.process.forking import kept_from_children
from ringfold.process.settings import Network
from ringfold.transport import dialing, stepping
from ringfold.transport.stepping import Steps
from ringfold_protos.address import Address, Addresses
from ringfold_protos.errors import AttachError, RingfoldError
from ringfold_protos.protocol import rpc, trust
from ringfold_protos.v1.coordinator_pb2 import Introduction

_CONNECT_SECONDS = 3.0
_Code = grpc.StatusCode


class NoAnswer(RingfoldError):
    """The coordinator may yet come up."""

    def __init__(self, coordinator: Address | Addresses, cause: str) -> None:
        super().__init__(f"no coordinator answers at {coordinator} ({cause})")
        self.cause = cause

    @property
    def is_from_standby(self) -> bool:
        return self.cause.startswith(rpc.STANDS_BY)


class Refused(RingfoldError):
    """Trying again would not help."""


class Channel:
    """`timeout_seconds` bounds each step of the proof."""

    def __init__(self, coordinator: Address, network: Network, timeout_seconds: float) -> None:
        self.peers: set[tuple[str, int]] = set()
        """Wherever gRPC may have connected to."""
        self._coordinator = coordinator
        self._timeout_seconds = timeout_seconds
        self._authorities = _read_authorities(network.tls_ca) if network.tls_ca else None
        self._token = network.token
        self._may_be_unproved = network.encrypt is False
        self._certificate: bytes | None = None
        """The one that was last accepted, in PEM. It spares a reconnection the proof."""
        self._channel: grpc.Channel | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    def open(self) -> tuple[grpc.Channel, rpc.Metadata]:
        """A new connection in place of the last, and the metadata for calls on it.

        Raises `NoAnswer` or `Refused`, and `ValueError` once it has been closed.
        """
        if self._authorities is None:
            known = self._certificate
            channel = self._connect(known, trust.SERVER_NAME) if known else self._introduce()
            return channel, rpc.authorization(self._token)
        if self._has_no_given_token and self._certificate is None:
            try:
                self._introduce()  # An authority vouches for strangers' coordinators too.
            except Refused:
                self._token = None
        return self._connect(self._authorities), rpc.authorization(self._token)

    def explain(self, error: grpc.RpcError) -> NoAnswer | Refused:
        """For a failed call. If it met another certificate, the next `open` asks for proof."""
        details, code, at = error.details() or "", error.code(), f"at {self._coordinator}"
        if code is _Code.UNAUTHENTICATED and self._has_no_given_token:
            return Refused(
                f"the token is missing: none is given, and the coordinator {at} does not know this "
                "user's own. Set RINGFOLD_TOKEN to its token. Unless it was given one, that is in "
                "~/.local/state/ringfold/token on its host"
            )
        if code is _Code.UNAUTHENTICATED:
            return Refused(
                f"the server {at} says: {details}. Set RINGFOLD_TOKEN to its token, and check "
                "that it is the coordinator that you mean"
            )
        if code is _Code.PERMISSION_DENIED:
            return Refused(f"the coordinator {at} says: {details}")
        if code is _Code.UNIMPLEMENTED or "ALPN" in details:  # The page's port offers no HTTP/2.
            return Refused(f"the server {at} is no Ringfold coordinator, or is of an older release")
        if code in (_Code.INVALID_ARGUMENT, _Code.RESOURCE_EXHAUSTED):
            return Refused(f"the coordinator {at} refused the request: {details}")
        silence = NoAnswer(self._coordinator, details)
        words = details.replace(self._coordinator.host, "").lower()  # gRPC has no code for this.
        is_about_tls = any(sign in words for sign in ("ssl", "certificate", "verification"))
        if not is_about_tls or silence.is_from_standby:  # A standby may speak of etcd's TLS.
            return silence
        self._certificate = None
        if self._authorities is None:
            return self._impostor()
        return Refused(
            f"TLS with the coordinator at {self._coordinator} failed: check that it has a "
            "certificate for that name that RINGFOLD_TLS_CA has signed, or unset that to trust it "
            f"by its token ({details})"
        )

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._channel is not None:
            self._channel.close()

    def _connect(self, trusted: bytes, name: str | None = None) -> grpc.Channel:
        options: list[tuple[str, int | str]] = [*rpc.client_options()]
        if name is not None:
            options.append(("grpc.ssl_target_name_override", name))
        host, port = self._coordinator.host, self._coordinator.port
        with contextlib.suppress(OSError):  # gRPC will say so too.
            self.peers |= {(str(found[4][0]), port) for found in socket.getaddrinfo(host, port)}
        credentials, earlier = grpc.ssl_channel_credentials(trusted), self._channel
        with self._lock:
            self._check_is_open()
            self._channel = grpc.secure_channel(f"dns:///{self._coordinator}", credentials, options)
        if earlier is not None:
            earlier.close()
        return self._channel

    def _introduce(self) -> grpc.Channel:
        shown = self._look_at_certificate()
        self._find_token()  # No sooner, or NFS would remember that the file was not there yet.
        certificate = ssl.DER_cert_to_PEM_cert(shown).encode()
        channel = self._connect(certificate, trust.SERVER_NAME)
        # Anyone could prove an empty token, so one that nobody knows stands in for it.
        key = trust.digest(self._token or secrets.token_hex())
        subject = trust.fingerprint(shown), secrets.token_bytes(trust.NONCE_BYTES)
        request = Introduction(
            fingerprint=subject[0],
            nonce=subject[1],
            hint=trust.hint(key),
            proof=trust.proof(key, "client", *subject),
        )
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        call = channel.unary_unary(rpc.method("Introduce"))
        try:
            reply = Introduction.FromString(
                call(request.SerializeToString(), self._timeout_seconds)
            )
        except DecodeError:
            raise self._impostor() from None
        except grpc.RpcError as error:
            is_not_its_own = error.code() is _Code.FAILED_PRECONDITION
            raise (self._impostor() if is_not_its_own else self.explain(error)) from None

        if hmac.compare_digest(reply.proof, trust.proof(key, "coordinator", *subject)):
            self._may_be_unproved = False
        elif not reply.asks_for_no_token:
            raise self._impostor()
        elif self._may_be_unproved and self._has_no_given_token:
            self._token = None
        else:
            raise Refused(
                f"the coordinator at {self._coordinator} has --insecure and shares no token with "
                "this process, so nothing vouches for it. Give both the same RINGFOLD_TOKEN, or "
                "accept it unproved by setting RINGFOLD_ENCRYPT=0 and no token"
            )
        self._certificate = certificate
        return channel

    def _look_at_certificate(self) -> bytes:
        """gRPC cannot open a channel to a server that it has yet to trust, so `ssl` looks first."""
        try:
            steps = _certificate_of(self._coordinator, self._timeout_seconds)
            return stepping.finish(steps, self._check_is_open)
        except OSError as error:
            if type(error) is not ssl.SSLError:  # Its subclasses mean that the connection broke.
                raise NoAnswer(self._coordinator, error.strerror or str(error)) from None
            raise Refused(
                f"TLS with the server at {self._coordinator} failed ({error.reason}), and nothing "
                "is sent in clear text. It is no Ringfold coordinator, or is of an older release"
            ) from None

    def _impostor(self) -> Refused:
        return Refused(
            f"the token does not vouch for the TLS certificate of the server at {self._coordinator}"
            ", so it was sent nothing. It may be posing as the coordinator. If it is a proxy of "
            "yours that terminates TLS, set RINGFOLD_TLS_CA"
        )

    def _find_token(self) -> None:
        try:
            self._token = self._token or user_files.own_token()
        except environment.SettingError as error:
            raise Refused(str(error)) from None

    @property
    def _has_no_given_token(self) -> bool:
        return not self._token or isinstance(self._token, user_files.OwnToken)

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise ValueError("the channel has been closed")


def _certificate_of(server: Address, timeout_seconds: float) -> Steps[bytes]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with (yield from dialing.connect(server, _CONNECT_SECONDS)) as plain:
        connection = context.wrap_socket(
            plain, server_hostname=trust.SERVER_NAME, do_handshake_on_connect=False
        )
    deadline = time.monotonic() + timeout_seconds
    with kept_from_children(connection):
        while True:
            # Taken first, so that time spent waiting for the GIL counts against no server.
            is_overdue = time.monotonic() >= deadline
            try:
                connection.do_handshake()
                return connection.getpeercert(binary_form=True) or b""
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
                if is_overdue:
                    raise TimeoutError(errno.ETIMEDOUT, "the TLS handshake timed out") from None
            yield connection, select.POLLIN


def _read_authorities(file: str | os.PathLike[str]) -> bytes:
    setting = f"RINGFOLD_TLS_CA (Network.tls_ca) names {str(file)!r}"
    try:
        authorities = environment.expanded(file).read_bytes()
    except OSError as error:
        raise AttachError(f"{setting}, which cannot be read: {error.strerror}") from None
    if b"-----BEGIN CERTIFICATE-----" not in authorities:
        raise AttachError(f"{setting}, which holds no PEM certificate")
    return authorities
