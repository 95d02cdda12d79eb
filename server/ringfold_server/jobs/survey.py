"""Reads the state machines into a status."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from ringfold_protos.protocol.links import ring_pairs
from ringfold_protos.protocol.messages import Hello, Progress
from ringfold_protos.protocol.plan import Member
from ringfold_protos.protocol.status import JobStatus, Status, Straggler, WorkerStatus
from ringfold_protos.protocol.timing import WAITING_SECONDS
from ringfold_protos.text import listed, printable
from ringfold_server.jobs.lobby import Lobby
from ringfold_server.jobs.seating import Jobs
from ringfold_server.jobs.seats import Seat, Worker
from ringfold_server.planning.candidates import MOST_HOSTS_MEASURED_FULLY
from ringfold_server.planning.planner import ring_hosts
from ringfold_server.runs.run import Run
from ringfold_server.runs.stalls import late_members
from ringfold_server.verdicts.pace import find_straggler
from ringfold_server.verdicts.presence import furthest
from ringfold_server.verdicts.records import Phase


def survey(jobs: Jobs, job: str, may_see: Callable[[str], bool]) -> Status:
    """Every job, or only `job` and its subgroups. `may_see` is asked about root jobs."""

    def wanted(name: str, root_job: str) -> bool:
        return (not job or name == job or name.startswith(f"{job}/")) and may_see(root_job)

    orphans: dict[str, list[Worker]] = defaultdict(list)
    for orphan in jobs.seats[Seat.ORPHAN]:
        if wanted(orphan.hello.job, orphan.hello.root_job):
            orphans[orphan.hello.job].append(orphan)
    runs = [run for run in jobs.runs.values() if wanted(run.plan.job, run.record.root_job)]
    deserted = {run for run in runs if run.seems_over(jobs.now)}
    lobbies = jobs.lobbies.of.items()
    found = [
        *(_of_run(run, jobs.now) for run in runs if run not in deserted),
        *(_of_lobby(name, lobby) for (name, _), lobby in lobbies if wanted(name, lobby.root_job)),
        *map(_of_orphans, orphans.values()),
    ]
    ending = (r for r in runs if (r.has_ended or r in deserted) and not r.record.is_subgroup)
    ended = [*jobs.names.former.ended, *(run.as_ended() for run in ending)]
    return Status(
        tuple(sorted(found, key=lambda status: status.job)),
        ended=tuple(run for run in ended if wanted(run.job, run.job)),
    )


def _of_run(run: Run, now: float) -> JobStatus:
    heard = {worker: contact.progress for worker, contact in run.presence.connected.items()}
    call = min(run.presence.stalled_calls(), key=lambda progress: progress.entered, default=None)
    late = late_members(run.plan, run.presence, call.entered) if call else []
    late_ids = {member.id for member in late}
    draining = {departure.id for departure in run.record.drained}

    def state_of(member: Member) -> str:
        if member.id not in run.presence:
            return "gone"
        probes, progress = run.presence[member.id].probes, heard.get(member.id)
        if progress is None and probes.busy_at <= probes.failed_at:
            return "silent"
        if member.id in late_ids:
            return "late"
        if member.id in draining:
            return "draining"
        if progress is None:
            return "running"  # It holds the GIL, and so cannot call back.
        return "waiting" if progress.stalled_seconds >= WAITING_SECONDS else "running"

    workers = [
        WorkerStatus(
            m.name, state_of(m), rank, m.host, m.address, m.task, m.devices, heard.get(m.id)
        )
        for rank, m in enumerate(run.plan.members)
    ]
    if run.plan.sites:
        workers = [replace(w, site=site) for w, site in zip(workers, run.plan.sites, strict=True)]
    workers += [_of_hello(hello, "joining") for hello in run.joiners.values()]
    record = run.record
    workers += [WorkerStatus(d.name, "gone") for d in record.evicted if d.id not in run.plan.ranks]
    status = JobStatus(
        run.plan.job,
        *_state_and_summary(run, call, late),
        tuple(workers),
        run.plan.run_id,
        run.plan.epoch,
        record.changes,
        record.evictions,
        record.settings.min_workers,
        straggler=_straggler_of(run, now),
        training=furthest(heard.values()),
        encryption=run.record.encryption,
        evicted=run.as_ended().evicted,
    )
    return _with_links(status, run) if record.links and not record.is_subgroup else status


def _straggler_of(run: Run, now: float) -> Straggler | None:
    paces = {worker: contact.pace for worker, contact in run.presence.connected.items()}
    if run.has_ended or run.presence.absent or (lag := find_straggler(paces, now)) is None:
        return None
    member, pace = run.plan.member(lag.worker), paces[lag.worker]
    per = "step" if pace.counts_steps else "call"
    return Straggler(member.name, member.address, lag.share * pace.step_seconds, per, lag.share)


def _with_links(status: JobStatus, run: Run) -> JobStatus:
    """A large run shows only those of its ring, which keeps a status within one message."""
    hosts, links = ring_hosts(run.plan), run.record.links
    if len(hosts) > MOST_HOSTS_MEASURED_FULLY:
        on_ring = set(ring_pairs(hosts))
        links = tuple(link for link in links if (link.source, link.target) in on_ring)
    return replace(status, links=links, ring_hosts=tuple(hosts))


def _state_and_summary(run: Run, call: Progress | None, late: list[Member]) -> tuple[str, str]:
    if run.phase is Phase.ENDED:
        failure = run.record.verdict.failure
        return "ended", failure.message if failure else run.record.verdict.reason
    if run.phase is Phase.FROZEN:
        return "recovering", run.reason
    if not run.presence.connected:
        return "silent", "none of its workers is connected"
    if call is None:
        return "running", f"{len(run.presence.connected)} of {len(run.plan.members)} workers heard"
    awaited = listed(member.name for member in late) or "its links, as every worker has made it"
    return "stuck", (
        f"call {call.entered} ({printable(call.label)}) has waited "
        f"{call.stalled_seconds:.0f} s for {awaited}"
    )


def _of_lobby(job: str, lobby: Lobby) -> JobStatus:
    summary = f"{len(lobby.waiting)} of {lobby.settings.founders} workers have attached"
    if lobby.measuring and not lobby.measuring.is_idle:
        summary += f", and have measured {len(lobby.measuring.links)} links so far"
    workers = tuple(_of_hello(hello, "waiting") for hello in lobby.waiting.values())
    return JobStatus(job, "starting", summary, workers)


def _of_orphans(orphans: list[Worker]) -> JobStatus:
    summary = "the coordinator has no record of this run, which will end at its first fault"
    workers = tuple(_of_hello(orphan.hello, "running") for orphan in orphans)
    first, training = orphans[0].hello, furthest(each.progress for each in orphans if each.progress)
    status = JobStatus(first.job, "orphaned", summary, workers, first.run_id, first.epoch)
    return replace(status, training=training)


def _of_hello(hello: Hello, state: str) -> WorkerStatus:
    return WorkerStatus(
        hello.name, state, None, hello.host, hello.address, hello.task, hello.devices
    )
