"""`ringfold status`."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Annotated, NoReturn

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ringfold.cli import options, target
from ringfold.control.client import fetch_status
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.status import LINK_HEADINGS, JobStatus, Status
from ringfold_protos.text import printable

_WATCH_SECONDS = 1.0
_MOST_WORKERS = 64
_MOST_LINKS = 32
_MOST_CHANGES = 8
# A pipe has no width, and a line that is cut or folded would escape grep.
_PIPE_WIDTH = 2**16
_STYLES = {"running": "green", "gone": "dim", "ended": "dim"} | dict.fromkeys(
    ("late", "silent", "stuck", "orphaned"), "bold red"
)


def status(
    coordinator: options.Coordinator = None,
    job: Annotated[
        str, typer.Option("--job", metavar="JOB", help="Only this job and its subgroups.")
    ] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, on one line.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Ask again every second.")] = False,
) -> None:
    """Show who is in each job, and who is holding it up."""
    address = target.coordinator(coordinator)
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH

    def fetch() -> Status:
        return fetch_status(address, target.network(address), options.name(job))

    def append(shown: Status) -> None:
        if as_json:
            print(json.dumps(asdict(shown)), flush=True)
            return
        with console.capture() as capture:
            console.print(_view(shown))
        print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n", flush=True)

    first = fetch()
    if job and not first.jobs and not watch:
        raise RingfoldError(f"the coordinator at {address} has no job named {job!r}")
    if watch and console.is_terminal and not as_json:
        with Live(_view(first), console=console, auto_refresh=False) as live:
            _follow(
                fetch,
                lambda shown: live.update(_view(shown), refresh=True),
                lambda problem: live.update(Text(problem, "bold red"), refresh=True),
            )
    append(first)
    if watch:
        _follow(fetch, append, lambda problem: typer.echo(f"ringfold: {problem}", err=True))


def _follow(
    fetch: Callable[[], Status], show: Callable[[Status], None], complain: Callable[[str], None]
) -> NoReturn:
    """Outlasts a coordinator's restart."""
    while True:
        time.sleep(_WATCH_SECONDS)
        try:
            show(fetch())
        except RingfoldError as error:
            complain(printable(str(error)))


def _view(shown: Status) -> RenderableType:
    parts = [part for job in shown.jobs for part in (*_of_job(job), Text())]
    heads = [Text(f"coordinator {printable(shown.leader)} leads", "dim")] if shown.leader else []
    if shown.problem:
        heads.append(Text(f"nothing can be settled: {printable(shown.problem)}", "bold red"))
    return Group(*heads, *parts[:-1] or [Text("no jobs")])


def _of_job(job: JobStatus) -> Iterator[RenderableType]:
    """Users' words go in as `Text`, which Rich never reads as markup."""
    epoch = f" in epoch {job.epoch}" if job.epoch else ""
    name = (printable(job.job), "bold")
    yield Text.assemble("job ", name, " is ", _state(job.state), f"{epoch}: ", _text(job.summary))
    if job.run_label:
        yield Text(f"  {printable(job.run_label)}", "dim")
    if job.training:
        style = "bold red" if job.training.are_saves_failing else "dim"
        yield Text.assemble(("  training: ", style), job.training.summary)
    if job.straggler:
        yield Text.assemble(("  straggler: ", "yellow"), _text(job.straggler.summary))

    table = Table(box=None, pad_edge=False)
    for heading in ("rank", "worker", "state", "place", "address", "last call"):
        table.add_column(heading, overflow="fold")
    workers = job.most_telling(_MOST_WORKERS)
    for worker in workers:
        rank = "-" if worker.rank is None else str(worker.rank)
        details = map(_text, (worker.place, worker.address, worker.last_call))
        table.add_row(rank, _text(worker.name), _state(worker.state), *details)
    yield Padding.indent(table, 2)
    if len(workers) < len(job.workers):
        yield Text(f"  and {len(job.workers) - len(workers)} more workers, which --json lists")
    yield from _links(job)
    for change in job.changes[-_MOST_CHANGES:]:
        yield Text.assemble((f"  epoch {change.epoch}: ", "dim"), _text(change.reason))


def _links(job: JobStatus) -> Iterator[RenderableType]:
    if rows := job.link_rows():
        table = Table(*LINK_HEADINGS, box=None, pad_edge=False)
        for row in rows[:_MOST_LINKS]:
            table.add_row(*map(_text, row))
        yield Padding.indent(table, 2)
    if len(rows) > _MOST_LINKS:
        yield Text(f"  and {len(rows) - _MOST_LINKS} more links, which --json lists")


def _state(state: str) -> Text:
    return Text(printable(state), _STYLES.get(state, "yellow"))


def _text(text: str) -> Text:
    return Text(printable(text) or "-")
