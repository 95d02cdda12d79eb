"""How a run ended, for its history and for the launcher that asks."""

from collections.abc import Collection, Mapping

from ringfold_protos.protocol import history
from ringfold_protos.protocol.messages import PREEMPTION
from ringfold_protos.protocol.status import EndedRun
from ringfold_protos.text import listed
from ringfold_server.verdicts.records import Departure, RunRecord


def ended_run(record: RunRecord, leavers: Collection[Departure]) -> EndedRun:
    lost = (record.plan.ranks.get(departure.id) for departure in record.evicted)
    everyone = (*record.evicted, *leavers)
    return EndedRun(
        record.plan.job,
        record.plan.run_id,
        tuple(rank for rank in lost if rank is not None),
        () if record.has_ended else tuple(leaver.name for leaver in _finishers(leavers)),
        tuple(each.name for each in everyone if not each.has_said_goodbye),
        record.settings.min_workers,
    )


def outcome_of(
    record: RunRecord,
    leavers: Collection[Departure],
    has_exited: Mapping[int, bool],
    *,
    was_heard: bool,
) -> tuple[str, str]:
    """The outcome and its reason. `has_exited` covers the members that went without a word."""
    if record.has_ended:
        failure = record.verdict.failure
        reason = failure.message if failure else record.verdict.reason
        return history.STOPPED if record.stopped_by else history.FAILED, reason
    if record.stopped_by:
        return history.STOPPED, f"{record.stopped_by} stopped the run"

    finishers = _finishers(leavers)
    finished = {leaver.id for leaver in finishers}
    fates = [f"{each.name} {each.reason}" for each in leavers if each.id not in finished]
    fates += [
        f"{member.name} {'died' if has_exited[member.id] else 'fell silent'}"
        for member in record.plan.members
        if member.id in has_exited
    ]
    drained = {each.id for each in record.drained}
    undrained = [each for each in leavers if each.id not in drained]
    if finishers and (record.settings.elastic or not fates):
        outcome = history.FINISHED
    elif not has_exited and all(each.reason.endswith(PREEMPTION) for each in undrained):
        outcome = history.PREEMPTED if undrained else history.STOPPED
    elif has_exited and not was_heard:
        return history.UNKNOWN, "none of its workers has called since the coordinator restarted"
    else:
        outcome = history.FAILED if all(has_exited.values()) else history.LOST
    if finishers:
        names = listed(sorted(leaver.name for leaver in finishers))
        fates.insert(0, f"{names} left after call {finishers[0].last_call}")
    if not fates:  # Its members are connected, but are further on than its record.
        return history.LOST, "the coordinator's record of the run was out of date"
    return outcome, listed(fates, separator="; ")


def _finishers(leavers: Collection[Departure]) -> list[Departure]:
    last_call = max((leaver.last_call for leaver in leavers), default=-1)
    return [leaver for leaver in leavers if leaver.is_orderly and leaver.last_call == last_call]
