"""Runs a coordinator until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import grpc
import uvloop
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ringfold_protos.address import Address
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol import rpc, trust
from ringfold_server.jobs.coordinator import Policy
from ringfold_server.leadership.office import Office, Sole
from ringfold_server.serving import ports, relay
from ringfold_server.serving.certificates import Certificate, Tls
from ringfold_server.serving.gate import Gate
from ringfold_server.serving.guard import Guard
from ringfold_server.serving.service import CoordinatorService
from ringfold_server.serving.shell import Shell
from ringfold_server.serving.watched import POLL_SECONDS, Watched
from ringfold_server.storage import sqlite
from ringfold_server.storage.etcd.settings import EtcdSettings

logger = logging.getLogger("ringfold.coordinator")

# At the default of 700, the collector would look at each worker many times while they attach.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_START_SECONDS = 0.002
_SHUTDOWN_SECONDS = 0.5
_LOOPBACK, _WILDCARDS = ("127.0.0.1", "::1"), ("0.0.0.0", "::")

OnListening = Callable[[Address, str | None], None]
"""Is told the gRPC address, and the page's URL if there is one."""


@dataclass(frozen=True)
class ServerSettings:
    listen: Address
    state_dir: Path
    policy: Policy
    gate: Gate
    http: Address | None = None
    certificate: Watched[Certificate] | None = None
    """The user's own."""
    is_insecure: bool = False
    """Whether clear text is taken from other hosts too."""
    one_run_within: float | None = None
    """Stop once the workers have come and gone, or if none comes within these seconds."""
    etcd: EtcdSettings | None = None
    """It takes the place of the SQLite file, and `state_dir` then has only the certificate."""

    @property
    def watched_files(self) -> list[Watched[Any]]:
        return [*self.gate.files, *filter(None, [self.certificate])]


def serve(settings: ServerSettings, on_listening: OnListening) -> None:
    """Serves until SIGTERM or SIGINT."""
    ports.free_port(settings.listen)  # Before the store, which a second coordinator fails on too.
    _allow_many_connections()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_our_fault)
    with contextlib.ExitStack() as held:
        if settings.etcd is None:
            store = held.enter_context(contextlib.closing(sqlite.SqliteStore(settings.state_dir)))
        else:
            from ringfold_server.leadership.elected import Elected  # It needs an extra.

            held.enter_context(sqlite.locked(settings.state_dir))
        tls = Tls(settings.state_dir, settings.certificate)
        # Port 0 is settled after the slow steps, since others can take it until it is bound.
        listen = Address(settings.listen.host, ports.free_port(settings.listen))
        office: Office
        if settings.etcd is None:
            office = Sole(store, tls.fingerprint.hex())
        else:
            name = Address(socket.gethostname(), listen.port) if listen.is_wildcard else listen
            # Each host makes a token of its own by default. One that is given may be in rotation.
            gate = settings.gate
            hint = "" if gate.is_open else trust.hint(gate.token_digests[0]).hex()
            elected = Elected(settings.etcd, str(name), hint, may_differ=not gate.users_file)
            office = held.enter_context(elected)
        uvloop.run(_serve(replace(settings, listen=listen), office, tls, on_listening))


async def _serve(
    settings: ServerSettings, office: Office, tls: Tls, on_listening: OnListening
) -> None:
    shell = Shell(settings.policy, office)
    guard = Guard(settings.gate, shell, tls.fingerprint)
    service = CoordinatorService(shell, guard)
    clock = asyncio.create_task(shell.run())
    while settings.etcd is None and not shell.term:  # A damaged store is refused before all else.
        if (await asyncio.wait([clock], timeout=_START_SECONDS))[0]:
            clock.result()
    async with contextlib.AsyncExitStack() as running:
        await _start_grpc(settings, shell, service, guard, tls, running)
        running.callback(shell.stop)
        url = await _start_http(settings, shell, tls, running)
        running.callback(asyncio.create_task(_follow_files(settings, service)).cancel)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop_signal, clock.cancel)
        if settings.one_run_within is not None:
            visit = asyncio.create_task(shell.await_visit(settings.one_run_within))
            visit.add_done_callback(lambda _: clock.cancel())
        if (file := settings.gate.users_file) and not settings.gate.is_open:
            logger.info("its token is in %s. Other hosts need it as RINGFOLD_TOKEN", file)
        on_listening(settings.listen, url)
        with contextlib.suppress(asyncio.CancelledError):
            await clock
        office.resign()  # Before the ports close, which takes a while.


async def _follow_files(settings: ServerSettings, service: CoordinatorService) -> None:
    while settings.watched_files:
        await asyncio.sleep(POLL_SECONDS)
        for file in settings.watched_files:
            # On another thread, since a read from a network file system can take any time.
            if await asyncio.to_thread(file.refresh):
                service.recheck_waiting_workers()


async def _start_grpc(
    settings: ServerSettings,
    shell: Shell,
    service: CoordinatorService,
    guard: Guard,
    tls: Tls,
    running: contextlib.AsyncExitStack,
) -> None:
    """The relay takes the connections that may be in clear text, and gRPC itself all others."""
    listen = settings.listen
    is_direct = not (listen.is_loopback or settings.is_insecure)
    # Beside a wildcard, Linux gives a connection to the socket that is bound to its very address.
    shares_port = is_direct and listen.is_wildcard
    server = grpc.aio.server(
        handlers=[service.handler()],
        interceptors=[guard],
        options=rpc.server_options(settings.policy.timing, shares_port=shares_port),
    )
    health_service = health.aio.HealthServicer()
    running.callback(asyncio.create_task(_report_health(shell, health_service)).cancel)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    services = [rpc.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    held = running.enter_context(contextlib.ExitStack())
    relayed = []
    if shares_port:
        relayed = ports.listen(listen, held, _LOOPBACK, shared=True)
    elif not is_direct:
        relayed = ports.listen(listen, held, _WILDCARDS if listen.is_wildcard else ())
    try:
        accepting = relay.to_grpc(relayed, server, tls.grpc_credentials()) if relayed else None
        if is_direct:
            server.add_secure_port(str(listen), tls.grpc_credentials())
    except RuntimeError:
        raise RingfoldError(f"cannot listen on {listen}") from None
    await server.start()
    if accepting:
        held.enter_context(accepting)
    running.push_async_callback(server.stop, _SHUTDOWN_SECONDS)
    running.push_async_callback(health_service.enter_graceful_shutdown)


async def _report_health(shell: Shell, health_service: health.aio.HealthServicer) -> None:
    """A standby's server is healthy, but its service is not, which a load balancer can ask."""
    states = health_pb2.HealthCheckResponse
    while True:
        changed = shell.changed
        await health_service.set(rpc.SERVICE, states.SERVING if shell.term else states.NOT_SERVING)
        await changed.wait()


async def _start_http(
    settings: ServerSettings, shell: Shell, tls: Tls, running: contextlib.AsyncExitStack
) -> str | None:
    """Returns an address that opens the page."""
    if (http := settings.http) is None:
        return None
    from ringfold_server.web.site import Site  # Spares the others aiohttp's start-up time.

    held = running.enter_context(contextlib.ExitStack())
    listening = ports.listen(http, held, _WILDCARDS if http.host == "::" else ())
    site = Site(shell, settings.gate, settings.watched_files, is_insecure=settings.is_insecure)
    await running.enter_async_context(site.serving(listening, tls.http_context()))
    is_https = settings.certificate or not (http.is_loopback or settings.is_insecure)
    if is_https and not settings.certificate:
        logger.info("the page's certificate has the SHA-256 %s", tls.fingerprint.hex(":").upper())
    host = _LOOPBACK[":" in http.host] if http.is_wildcard else http.host
    if http.is_wildcard:
        logger.info("to open the page from another host, put this one's name in place of %s", host)
    address = Address(host, listening[0].getsockname()[1])
    query = "" if settings.gate.is_open else f"?key={settings.gate.page_key}"
    return f"{'https' if is_https else 'http'}://{address}/{query}"


def _allow_many_connections() -> None:
    """Each worker holds a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each undecodable request to health, which anyone may send."""
    return not (record.exc_info and isinstance(record.exc_info[1], DecodeError))
