"""`ringfold coordinator` and `ringfold copy-store`."""

import contextlib
import logging
import os
import secrets
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ringfold.cli import options
from ringfold.control import private_list
from ringfold.control.private_coordinator import Starter
from ringfold.process import environment, user_files
from ringfold_protos.address import DEFAULT_PORT, Address
from ringfold_protos.errors import RingfoldError

if TYPE_CHECKING:
    from ringfold_server.serve import ServerSettings
    from ringfold_server.serving.gate import Gate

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
    store: Annotated[str | None, options.store("Shared with standbys, in place of SQLite.")] = None,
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
    from ringfold_server.jobs.coordinator import Policy
    from ringfold_server.serve import ServerSettings, serve
    from ringfold_server.serving import certificates
    from ringfold_server.storage.etcd.settings import EtcdSettings

    level = logging.WARNING if quiet else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    if (tls_cert is None) != (tls_key is None):
        raise typer.BadParameter("--tls-cert and --tls-key go together")
    gate = _gate(token_file, access, insecure=insecure)
    default_topology = options.topology(topology).serialized() if topology is not None else b""
    settings = ServerSettings(
        listen,
        state_dir or user_files.state_folder(),
        Policy(dead_after, default_topology, may_lack_runs=listen.port != 0),
        gate,
        http,
        certificates.watch(tls_cert, tls_key) if tls_cert and tls_key else None,
        insecure and not tls_cert,  # Whoever brings a certificate wants it used.
        one_run_within,
        None if store is None else EtcdSettings.parse(store, os.environ),
    )

    if starter is not None:
        _serve_privately(settings, Starter(starter, owns_coordinator=one_run_within is None))
    elif store is None or state_dir:
        serve(settings, _announce)
    else:  # Standbys may share a home, and each needs a certificate of its own.
        with tempfile.TemporaryDirectory(prefix="ringfold-") as folder:
            serve(replace(settings, state_dir=Path(folder)), _announce)


def copy_store(
    store: Annotated[str, options.store("It must hold no runs yet.")],
    state_dir: Annotated[
        Path | None,
        typer.Option(
            parser=environment.expanded,
            metavar="DIR",
            help="That of a coordinator which has stopped. [default: ~/.local/state/ringfold]",
        ),
    ] = None,
) -> None:
    """Copy a coordinator's SQLite store into etcd, with its runs and its history."""
    from ringfold_server.leadership.elected import copy_in
    from ringfold_server.storage import sqlite
    from ringfold_server.storage.etcd.settings import EtcdSettings

    settings, folder = EtcdSettings.parse(store, os.environ), state_dir or user_files.state_folder()
    copy_in(sqlite.image_of(folder), settings)
    print(f"copied the store in {folder} to {settings}")


def _gate(token_file: Path | None, access: Path | None, *, insecure: bool) -> "Gate":
    from ringfold_server.serving.gate import Gate
    from ringfold_server.serving.tokens import parse_access_file
    from ringfold_server.serving.watched import Watched

    def watched(file: Path) -> Watched[str]:
        return Watched("token file", environment.token_in, file)

    grants = Watched("access file", parse_access_file, access) if access else None
    if token_file is None and environment.text("RINGFOLD_TOKEN"):
        return Gate(str(environment.token()), grants)
    if token_file := token_file or environment.path("RINGFOLD_TOKEN_FILE"):
        return Gate(watched(token_file), grants)
    if is_open := insecure and not access:
        logger.warning("with --insecure and no token, anyone who reaches it can do anything")
    try:
        own_file = user_files.own_token_file()
    except environment.SettingError:
        if not (access or insecure):
            raise
        return Gate(secrets.token_hex(), grants, is_open)
    return Gate(watched(own_file), grants, is_open, own_file)


def _announce(address: Address, url: str | None) -> None:
    print(f"listening on {address}", flush=True)
    if url:
        print(f"page and metrics at {url}", flush=True)


def _serve_privately(settings: "ServerSettings", starter: Starter) -> None:
    from ringfold_server.serve import serve

    with contextlib.ExitStack() as held:

        def report(address: Address, _: str | None) -> None:
            held.enter_context(private_list.listed(address, str(environment.token())))
            starter.report_listening(address)

        folder = held.enter_context(tempfile.TemporaryDirectory(prefix="ringfold-"))
        try:
            serve(replace(settings, state_dir=Path(folder)), report)
        except RingfoldError as error:
            starter.report_failure(error)
            raise
