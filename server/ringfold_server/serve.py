"""Runs a coordinator until it is told to stop."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ringfold_protos import rpc
from ringfold_protos.address import Address
from ringfold_protos.errors import RingfoldError
from ringfold_server.runs.coordinator import Policy
from ringfold_server.service import CoordinatorService
from ringfold_server.shell import Shell
from ringfold_server.store import Store, default_state_dir

_SHUTDOWN_SECONDS = 0.5


@dataclass(frozen=True)
class ServerSettings:
    listen: Address
    state_dir: Path | None
    """None means the default, under the user's state folder."""
    policy: Policy


def serve(settings: ServerSettings, on_listening: Callable[[Address], None]) -> None:
    """Serves until SIGTERM or SIGINT."""
    _check_bindable(settings.listen)
    with contextlib.closing(Store(settings.state_dir or default_state_dir())) as store:
        uvloop.run(_serve(settings, Shell(settings.policy, store), on_listening))


async def _serve(
    settings: ServerSettings, shell: Shell, on_listening: Callable[[Address], None]
) -> None:
    server = grpc.aio.server(options=rpc.server_options(shell.silence_seconds))
    server.add_generic_rpc_handlers([CoordinatorService(shell).handler()])
    health_service = health.aio.HealthServicer()
    await health_service.set(rpc.SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    services = [rpc.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    try:
        port = server.add_insecure_port(str(settings.listen))
    except RuntimeError:
        raise RingfoldError(f"cannot listen on {settings.listen}") from None

    clock = asyncio.create_task(shell.keep_time())
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop_signal, clock.cancel)
    await server.start()
    on_listening(Address(settings.listen.host, port))
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await clock
    finally:
        shell.stop()
        await health_service.enter_graceful_shutdown()
        await server.stop(_SHUTDOWN_SECONDS)


def _check_bindable(address: Address) -> None:
    """gRPC would log at length and not say why, so the address is tried first."""
    try:
        family, *_, target = socket.getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(target)
    except OSError as error:
        raise RingfoldError(f"cannot listen on {address}: {error.strerror}") from None
