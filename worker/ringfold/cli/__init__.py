"""The `ringfold` command. Whatever a user can get wrong ends in one line and a non-zero status."""

import io
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ringfold.cli import bench, coordinator, doctor, history, operations, run, status, topology
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.messages import PROTOCOL
from ringfold_protos.text import printable

app = typer.Typer(
    help="Fast collective communication that survives a killed worker.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(coordinator.coordinator)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(bench.bench)
app.command()(status.status)
app.command()(history.history)
app.command()(operations.drain)
app.command()(operations.evict)
app.command()(operations.stop)
app.command()(coordinator.copy_store)
app.command()(doctor.doctor)
app.add_typer(topology.app, name="topology")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"ringfold {version('ringfold')} (protocol {PROTOCOL})")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Takes the options that come before any command."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names can hold letters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_status = app(prog_name="ringfold", standalone_mode=False)
        sys.stdout.flush()
    except RingfoldError as error:
        exit_status = _complain(str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        exit_status = 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_status = 128 + signal.SIGPIPE
    except Exception as error:
        # Typer does not export the base of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        exit_status = _complain(f"{error.format_message()} (see --help)", 2)
    sys.exit(exit_status)


def _complain(message: str, exit_status: int) -> int:
    print(f"ringfold: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return exit_status
