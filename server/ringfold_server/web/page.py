"""The live page. It is rendered here, and its script only fetches it again."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from ringfold_protos.protocol.history import History, RunHistory, local_time
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.status import (
    LINK_HEADINGS,
    JobStatus,
    Status,
    WorkerStatus,
    run_label,
)
from ringfold_protos.topology import Topology
from ringfold_server.web.drawing import Mark, draw
from ringfold_server.web.markup import tag

# The page is rendered each second for each viewer, by the process that settles faults.
_MOST_JOBS = 32
_MOST_WORKERS = 64
_MOST_LINKS = 32
_MOST_SHAPES = 2**13
MOST_ENDED_RUNS = 20
MOST_CHANGES = 16

_STYLE, _SCRIPT = (
    resources.files(__package__).joinpath(name).read_text() for name in ("page.css", "page.js")
)


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src {_source(_STYLE)}; script-src {_source(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


def render(
    status: Status,
    plans: Mapping[str, Plan],
    history: History,
    problems: Sequence[str],
    *,
    leads: bool,
) -> str:
    """`plans` has a run's id for its key. `problems` are the coordinator's own."""
    style, script = Element("style"), Element("script")
    style.text, script.text = _STYLE, _SCRIPT
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "Ringfold"),
        tag("link", rel="icon", href="data:,"),
        style,
    )
    header = tag("header", tag("h1", "Ringfold"), tag("p", id="connection", role="status"))
    alerts = [tag("p", problem, class_="problem", role="alert") for problem in problems]
    alerts += _leadership(status, leads=leads)
    runs = {run.run_id: run for run in history.runs}
    sections = _sections(status, plans, runs) if leads or status.jobs else ()
    main = tag("main", *alerts, *sections, *_ended_runs(history))
    body = tag("body", header, main, script)
    return "<!doctype html>" + tostring(
        tag("html", head, body, lang="en"), "unicode", method="html"
    )


def _leadership(status: Status, *, leads: bool) -> Iterator[Element]:
    if status.problem:
        yield tag("p", f"Nothing can be settled: {status.problem}", class_="problem", role="alert")
    elif status.leader and leads:
        yield _note(f"This coordinator, {status.leader}, leads.")
    elif not leads:
        leader = status.leader or "the next leader"
        yield _note(f"This coordinator stands by for {leader}, whose own page has the jobs.")


def _sections(
    status: Status, plans: Mapping[str, Plan], runs: Mapping[str, RunHistory]
) -> Iterator[Element]:
    jobs = sorted(status.jobs, key=lambda job: job.state == "running" and not job.straggler)
    if not jobs:
        yield _note("No jobs.")
    shapes = 0
    for job in jobs[:_MOST_JOBS]:
        drawing = []
        if plan := plans.get(job.run_id):
            topology = Topology.parse(plan.topology)
            wanted = int(topology.mesh_shape.prod()) * (1 + len(plan.rings))
            if shapes + wanted <= _MOST_SHAPES:
                shapes += wanted
                drawing = [_figure(job, plan, topology)]
            else:
                drawing = [_note("No room to draw this mesh: see ringfold topology plot.")]
        yield tag(
            "section",
            tag(
                "h2",
                job.job,
                _badge(job.state),
                _note(f"epoch {job.epoch}" if job.epoch else ""),
                _note(job.run_label),
            ),
            tag("p", job.summary, class_="summary"),
            *_training(job),
            *_straggler(job),
            tag(
                "div",
                *drawing,
                tag("div", *_workers(job), *_links(job), *_recent_changes(runs.get(job.run_id))),
                class_="panes",
            ),
        )
    if len(jobs) > _MOST_JOBS:
        yield _note(f"{len(jobs) - _MOST_JOBS} more jobs: see ringfold status, or query job=NAME.")


def _training(job: JobStatus) -> Iterator[Element]:
    if job.training:
        yield tag("p", f"At {job.training.summary}", class_="summary")


def _straggler(job: JobStatus) -> Iterator[Element]:
    if job.straggler:
        yield tag("p", _badge("straggler"), f" {job.straggler.summary}", class_="summary")


def _figure(job: JobStatus, plan: Plan, topology: Topology) -> Element:
    marks = {
        member.task * topology.devices_per_task + ordinal: Mark(
            str(worker.rank), f"{worker.name}: {worker.state}", worker.state
        )
        for member, worker in zip(plan.members, job.workers, strict=False)
        for ordinal in member.devices
    }
    rings = [sorted(marks, key=ring.rank.__getitem__) for ring in plan.rings]
    mesh = " x ".join(map(str, topology.mesh_shape))
    count = "1 ring" if len(rings) == 1 else f"{len(rings)} rings"
    caption = tag("figcaption", f"Mesh {mesh}, {count}. Numbers are ranks, and tiles are tasks.")
    return tag("figure", draw(topology, rings, marks), caption)


def _workers(job: JobStatus) -> Iterator[Element]:
    headings = (tag("th", each) for each in ("rank", "worker", "state", "place", "last call"))
    shown = job.most_telling(_MOST_WORKERS)
    yield tag("table", tag("thead", tag("tr", *headings)), tag("tbody", *map(_row, shown)))
    if len(shown) < len(job.workers):
        yield _note(f"{len(job.workers) - len(shown)} more workers: see ringfold status --json.")


def _row(worker: WorkerStatus) -> Element:
    return tag(
        "tr",
        tag("td", "" if worker.rank is None else str(worker.rank)),
        tag("td", worker.name, title=worker.address),
        tag("td", _badge(worker.state)),
        tag("td", worker.place),
        tag("td", worker.last_call),
    )


def _links(job: JobStatus) -> Iterator[Element]:
    if rows := job.link_rows():
        headings = tag("tr", *(tag("th", each) for each in LINK_HEADINGS))
        body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows[:_MOST_LINKS])
        yield tag("h3", "Links")
        yield tag("table", tag("thead", headings), tag("tbody", *body), class_="links")
    if len(rows) > _MOST_LINKS:
        yield _note(f"{len(rows) - _MOST_LINKS} more links: see ringfold status --json.")


def _recent_changes(run: RunHistory | None) -> Iterator[Element]:
    if run and run.changes:
        yield tag("h3", "Membership changes")
        yield _changes(run)


def _ended_runs(history: History) -> Iterator[Element]:
    ended = [run for run in history.runs if run.ended_at is not None]
    rows = [
        tag(
            "tr",
            tag("td", run.job, _note(f" {run_label(run.run_id, run.encryption)}")),
            tag("td", _badge(run.outcome)),
            tag("td", local_time(run.ended_at), class_="time"),
            tag("td", run.reason),
            tag("td", _changes(run)),
        )
        for run in sorted(ended, key=lambda run: -(run.ended_at or 0))
    ]
    if rows:
        names = ("job", "outcome", "ended", "reason", "membership changes")
        headings = tag("thead", tag("tr", *(tag("th", each) for each in names)))
        title = tag("h2", "History", _note("the latest runs; ringfold history lists all"))
        yield tag("section", title, tag("table", headings, tag("tbody", *rows)), id="history")


def _changes(run: RunHistory) -> Element:
    items = [
        tag("li", _note(f"{local_time(each.time)}, epoch {each.epoch}"), each.reason)
        for each in reversed(run.changes)
    ]
    if run.earlier_changes:
        items.append(tag("li", _note(f"and {run.earlier_changes} before these")))
    return tag("ul", *items)


def _badge(state: str) -> Element:
    return tag("span", state, class_=f"badge {state}")


def _note(text: str) -> Element:
    return tag("span", text, class_="note")
