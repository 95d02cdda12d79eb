"""`ringfold coordinator`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from ringfold.cli import options
from ringfold_protos.address import DEFAULT_PORT, Address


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
            metavar="DIR", help="Where runs are stored. [default: ~/.local/state/ringfold]"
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
    quiet: Annotated[bool, typer.Option("--quiet", help="Log only warnings and errors.")] = False,
) -> None:
    """Serve jobs until SIGTERM."""
    from ringfold_server.runs.coordinator import Policy
    from ringfold_server.serve import ServerSettings, serve

    default_topology = options.topology(topology).serialized() if topology is not None else b""
    policy = Policy(dead_after, default_topology, has_predecessor=listen.port != 0)
    level = logging.WARNING if quiet else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
    serve(
        ServerSettings(listen, state_dir, policy),
        on_listening=lambda address: print(f"listening on {address}", flush=True),
    )
