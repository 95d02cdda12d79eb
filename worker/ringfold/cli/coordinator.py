"""`ringfold coordinator`."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ringfold.cli import options
from ringfold.control.private_coordinator import Starter
from ringfold.process import environment
from ringfold_protos.address import DEFAULT_PORT, Address
from ringfold_protos.errors import RingfoldError


def _file(meaning: str) -> Any:
    return typer.Option(parser=environment.expanded, metavar="FILE", help=meaning)


def coordinator(
    listen: Annotated[
        Address, typer.Option(parser=options.address, metavar="HOST:PORT", help="Port 0 picks one.")
    ] = f"127.0.0.1:{DEFAULT_PORT}",  # type: ignore[assignment]
    topology: Annotated[
        str | None, typer.Option(metavar="FILE_OR_SLICE", help="For jobs that bring none.")
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            parser=environment.expanded,
            metavar="DIR",
            help="Where runs are stored. [default: ~/.local/state/ringfold]",
        ),
    ] = None,
    dead_after: Annotated[
        float,
        typer.Option(
            parser=options.seconds,
            metavar="SECONDS",
            help="Evict a worker that is silent for this long while another waits for it.",
        ),
    ] = 10,
    http: Annotated[
        Address | None,
        typer.Option(
            parser=options.address_with_port,
            metavar="HOST:PORT",
            help="Serve a live page at / and Prometheus metrics at /metrics.",
        ),
    ] = None,
    token_file: Annotated[
        Path | None, _file("Ask callers for this token, not for RINGFOLD_TOKEN.")
    ] = None,
    access: Annotated[
        Path | None, _file("More tokens, each with its own jobs and role, in TOML.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback even without a token.")
    ] = False,
    tls_cert: Annotated[Path | None, _file("Serve TLS with this PEM chain.")] = None,
    tls_key: Annotated[Path | None, _file("The PEM key of --tls-cert.")] = None,
    one_run_within: Annotated[float | None, typer.Option(hidden=True)] = None,
    starter: Annotated[int | None, typer.Option(hidden=True)] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Log only warnings and errors.")] = False,
) -> None:
    """Serve jobs until SIGTERM. The files of tokens and of TLS are read again when they change."""
    from ringfold_server.runs.coordinator import Policy
    from ringfold_server.serve import ServerSettings, serve
    from ringfold_server.serving.certificates import Tls
    from ringfold_server.serving.gate import Gate
    from ringfold_server.serving.tokens import parse_access_file
    from ringfold_server.serving.watched import Watched

    if not (token_file or environment.text("RINGFOLD_TOKEN")):
        token_file = environment.path("RINGFOLD_TOKEN_FILE")
    gate = Gate(
        Watched("token file", environment.token_in, token_file)
        if token_file
        else environment.token(),
        Watched("access file", parse_access_file, access) if access else None,
    )
    for address in filter(None, (listen, http)):
        if not (address.is_loopback or gate.own_token or gate.access or insecure):
            raise RingfoldError(
                f"{address} is not a loopback address, so anyone could reach it: "
                "set RINGFOLD_TOKEN, give --token-file or --access, or accept that with --insecure"
            )
    if (tls_cert is None) != (tls_key is None):
        raise typer.BadParameter("--tls-cert and --tls-key go together")
    tls = Tls(tls_cert, tls_key) if tls_cert and tls_key else None
    default_topology = options.topology(topology).serialized() if topology is not None else b""
    policy = Policy(dead_after, default_topology, has_predecessor=listen.port != 0)
    level = logging.WARNING if quiet else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    settings = ServerSettings(listen, state_dir, policy, http, gate, tls, one_run_within)
    if starter is None:
        serve(settings, _announce)
        return
    channel = Starter(starter, owns_coordinator=one_run_within is None)
    try:
        with tempfile.TemporaryDirectory(prefix="ringfold-") as folder:
            serve(replace(settings, state_dir=Path(folder)), channel.report_listening)
    except RingfoldError as error:
        channel.report_failure(error)
        raise


def _announce(address: Address, url: str | None) -> None:
    print(f"listening on {address}", flush=True)
    if url:
        print(f"page and metrics at {url}", flush=True)
