"""Runs a coordinator until it is told to stop."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import uvloop
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ringfold_protos.address import Address
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol import rpc
from ringfold_server.runs.coordinator import Policy
from ringfold_server.serving.certificates import Tls
from ringfold_server.serving.gate import Gate
from ringfold_server.serving.guard import Guard
from ringfold_server.serving.service import CoordinatorService
from ringfold_server.serving.shell import Shell
from ringfold_server.serving.watched import POLL_SECONDS, Watched
from ringfold_server.storage.store import Store, default_state_dir

_SHUTDOWN_SECONDS = 0.5

OnListening = Callable[[Address, str | None], None]
"""Is told the gRPC address, and the page's URL if there is one."""


@dataclass(frozen=True)
class ServerSettings:
    listen: Address
    state_dir: Path | None
    """None means the default, under the user's state folder."""
    policy: Policy
    http: Address | None = None
    gate: Gate = field(default_factory=Gate)
    tls: Tls | None = None
    one_run_within: float | None = None
    """Stop once the workers have come and gone, or if none comes within these seconds."""

    @property
    def watched_files(self) -> list[Watched[Any]]:
        return [*self.gate.files, *([self.tls.file] if self.tls else [])]


def serve(settings: ServerSettings, on_listening: OnListening) -> None:
    """Serves until SIGTERM or SIGINT."""
    _bind(settings.listen).close()  # gRPC would log at length and not say why it failed.
    _allow_many_connections()
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_our_fault)
    with contextlib.closing(Store(settings.state_dir or default_state_dir())) as store:
        uvloop.run(_serve(settings, Shell(settings.policy, store), on_listening))


async def _serve(settings: ServerSettings, shell: Shell, on_listening: OnListening) -> None:
    guard = Guard(settings.gate, shell.coordinator)
    service = CoordinatorService(shell, guard)
    async with contextlib.AsyncExitStack() as running:
        address = await _start_grpc(settings, service, guard, running)
        running.callback(shell.stop)
        url = await _start_http(settings, shell, running)
        running.callback(asyncio.create_task(_follow_files(settings, service)).cancel)
        clock = asyncio.create_task(shell.keep_time())
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop_signal, clock.cancel)
        if settings.one_run_within is not None:
            visit = asyncio.create_task(shell.await_visit(settings.one_run_within))
            visit.add_done_callback(lambda _: clock.cancel())
        on_listening(address, url)
        with contextlib.suppress(asyncio.CancelledError):
            await clock


async def _follow_files(settings: ServerSettings, service: CoordinatorService) -> None:
    while settings.watched_files:
        await asyncio.sleep(POLL_SECONDS)
        for file in settings.watched_files:
            # On another thread, since a read from a network file system can take any time.
            if await asyncio.to_thread(file.refresh):
                service.recheck_waiting_workers()


async def _start_grpc(
    settings: ServerSettings,
    service: CoordinatorService,
    guard: Guard,
    running: contextlib.AsyncExitStack,
) -> Address:
    server = grpc.aio.server(
        handlers=[service.handler()],
        interceptors=[guard],
        options=rpc.server_options(settings.policy.timing),
    )
    health_service = health.aio.HealthServicer()
    await health_service.set(rpc.SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    services = [rpc.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    try:
        if settings.tls:
            port = server.add_secure_port(str(settings.listen), settings.tls.grpc_credentials())
        else:
            port = server.add_insecure_port(str(settings.listen))
    except RuntimeError:
        raise RingfoldError(f"cannot listen on {settings.listen}") from None
    await server.start()
    running.push_async_callback(server.stop, _SHUTDOWN_SECONDS)
    running.push_async_callback(health_service.enter_graceful_shutdown)
    return Address(settings.listen.host, port)


async def _start_http(
    settings: ServerSettings, shell: Shell, running: contextlib.AsyncExitStack
) -> str | None:
    if settings.http is None:
        return None
    from ringfold_server.web.site import serving  # Spares the others aiohttp's start-up time.

    port = running.enter_context(_bind(settings.http))
    address = Address(settings.http.host, port.getsockname()[1])
    context = settings.tls.http_context() if settings.tls else None
    site = serving(shell, settings.gate, settings.watched_files, port, context)
    await running.enter_async_context(site)
    return f"{'https' if context else 'http'}://{address}/"


def _bind(address: Address) -> socket.socket:
    try:
        family, *_, target = socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        )[0]
        with contextlib.ExitStack() as unless_bound:
            port = unless_bound.enter_context(socket.socket(family))
            port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port.bind(target)
            unless_bound.pop_all()
            return port
    except OSError as error:
        raise RingfoldError(f"cannot listen on {address}: {error.strerror}") from None


def _allow_many_connections() -> None:
    """Each worker holds a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback for each undecodable request to health, which anyone may send."""
    return not (record.exc_info and isinstance(record.exc_info[1], DecodeError))
