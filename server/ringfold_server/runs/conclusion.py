"""Turns the decision to conclude an epoch into the run's next record, and into its history."""

import collections
from collections.abc import Mapping
from dataclasses import replace

from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.status import Change
from ringfold_protos.text import listed
from ringfold_server.planning.planner import Observations, next_plan
from ringfold_server.verdicts import judgement
from ringfold_server.verdicts.decision import Conclude
from ringfold_server.verdicts.freeze import Freeze
from ringfold_server.verdicts.records import Departure, RunRecord

_EVICTIONS_KEPT = 64
_CHANGES_KEPT = 16


def departures(plan: Plan, decided: Conclude, leavers: Mapping[int, Departure]) -> list[Departure]:
    return [
        leavers.get(worker) or Departure(worker, plan.member(worker).name, loss.reason)
        for worker, loss in decided.losses.items()
    ]


def next_record(
    record: RunRecord,
    decided: Conclude,
    leavers: Mapping[int, Departure],
    freeze: Freeze | None,
    seen: Observations,
) -> RunRecord:
    old, members, reason = record.plan, decided.members, decided.reason
    evicted = departures(old, decided, leavers)
    change = [Change(old.epoch + bool(members), reason)] if reason else []
    verdict = replace(
        record.verdict,
        closes=old.epoch,
        committed=decided.committed,
        failure=decided.failure,
        reason=reason,
        lost=tuple(decided.losses),
        kept=judgement.to_hand_on(record.kept, freeze),
    )
    return replace(
        record,
        plan=next_plan(old, record.settings, members, seen) if members else old,
        links=tuple(seen.links),
        verdict=verdict,
        kept=None,
        evicted=(*record.evicted, *evicted)[-max(_EVICTIONS_KEPT, len(evicted)) :],
        changes=(*record.changes, *change)[-_CHANGES_KEPT:],
        evictions=record.evictions + len(decided.losses.keys() - leavers.keys()),
    )


def account(old: Plan, decided: Conclude) -> str:
    """Says who came or went even where a name cannot, as when each host has its own `worker-0`."""
    everyone = [*old.members, *(member for member in decided.members if member.id not in old.ranks)]
    counts = collections.Counter(member.name for member in everyone)
    changed = (m for m in everyone if m.id in decided.losses or m.id not in old.ranks)
    places = listed(f"{m.name} at {m.address}" for m in changed if counts[m.name] > 1)
    return f"{decided.reason} ({places})" if places else decided.reason
