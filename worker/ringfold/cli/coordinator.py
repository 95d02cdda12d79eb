"""`ringfold coordinator`."""

import contextlib
import logging
import secrets
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ringfold.cli import options
from ringfold.control import private_list
from ringfold.control.private_coordinator import Starter
from ringfold.process import environment, user_files
from ringfold_protos.address import DEFAULT_PORT, Address
from ringfold_protos.errors import RingfoldError

logger = logging.getLogger("ringfold.coordinator")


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
        bool,
        typer.Option(
            "--insecure",
            help="Take clear text from other hosts too, and ask for no token unless one is given.",
        ),
    ] = False,
    tls_cert: Annotated[Path | None, _file("Also serve this PEM chain of your own.")] = None,
    tls_key: Annotated[Path | None, _file("The PEM key of --tls-cert.")] = None,
    one_run_within: Annotated[float | None, typer.Option(hidden=True)] = None,
    starter: Annotated[int | None, typer.Option(hidden=True)] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Log only warnings and errors.")] = False,
) -> None:
    """Serve jobs until SIGTERM. The files of tokens and of TLS are read again when they change."""
    from ringfold_server.runs.coordinator import Policy
    from ringfold_server.serve import ServerSettings, serve
    from ringfold_server.serving import certificates
    from ringfold_server.serving.gate import Gate
    from ringfold_server.serving.tokens import parse_access_file
    from ringfold_server.serving.watched import Watched

    level = logging.WARNING if quiet else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    if (tls_cert is None) != (tls_key is None):
        raise typer.BadParameter("--tls-cert and --tls-key go together")
    if not (token_file or environment.text("RINGFOLD_TOKEN")):
        token_file = environment.path("RINGFOLD_TOKEN_FILE")
    token = None if token_file else environment.token()
    own_file = None if token or token_file else _own_token_file(is_needed=not (access or insecure))
    file = token_file or own_file
    gate = Gate(
        Watched("token file", environment.token_in, file) if file else token or secrets.token_hex(),
        Watched("access file", parse_access_file, access) if access else None,
        is_open=insecure and not (token or token_file or access),
    )
    default_topology = options.topology(topology).serialized() if topology is not None else b""
    settings = ServerSettings(
        listen,
        state_dir or user_files.state_folder(),
        Policy(dead_after, default_topology, has_predecessor=listen.port != 0),
        gate,
        http,
        certificates.watch(tls_cert, tls_key) if tls_cert and tls_key else None,
        insecure,
        one_run_within,
    )

    def announce(address: Address, url: str | None) -> None:
        print(f"listening on {address}", flush=True)
        if url:
            print(f"page and metrics at {url}", flush=True)
        if gate.is_open:
            logger.warning("with --insecure and no token, anyone who reaches it can do anything")
        elif own_file:
            logger.info("its token is in %s. Other hosts need it as RINGFOLD_TOKEN", own_file)

    def report(address: Address, _: str | None) -> None:
        held.enter_context(private_list.listed(address, str(token)))
        channel.report_listening(address)

    if starter is None:
        serve(settings, announce)
        return
    channel = Starter(starter, owns_coordinator=one_run_within is None)
    try:
        with contextlib.ExitStack() as held:
            folder = held.enter_context(tempfile.TemporaryDirectory(prefix="ringfold-"))
            serve(replace(settings, state_dir=Path(folder)), report)
    except RingfoldError as error:
        channel.report_failure(error)
        raise


def _own_token_file(*, is_needed: bool) -> Path | None:
    try:
        return user_files.own_token_file()
    except environment.SettingError:
        if is_needed:
            raise
        return None
