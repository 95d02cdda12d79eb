"""Fits late joiners into an elastic run. A replica joins whole, or not at all."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from ringfold_protos.limits import MAX_WORKERS
from ringfold_protos.protocol.messages import Hello, JobSettings, Join, Report
from ringfold_protos.protocol.plan import Member
from ringfold_protos.text import printable
from ringfold_server.planning.placement import Placement, Refusal
from ringfold_server.verdicts.judgement import contrast

Applicant = tuple[Hello, Join]


def in_whole_replicas(applicants: Sequence[Applicant]) -> list[Applicant]:
    """Those whose siblings have all applied too, replica by replica and by index within each."""
    replicas: dict[str | int, list[Applicant]] = defaultdict(list)
    for hello, join in applicants:
        replicas[hello.replica or hello.id].append((hello, join))
    return [
        applicant
        for siblings in replicas.values()
        if len(siblings) >= siblings[0][0].settings.replica_size
        for applicant in sorted(siblings, key=lambda each: each[0].index)
    ]


def place(
    applicants: Sequence[Applicant],
    settings: JobSettings,
    members: Sequence[Member],
    syncs: Sequence[Report],
) -> tuple[list[Member], dict[int, str]]:
    """Returns those that fit beside `members`, and for each of the rest why it does not.

    `syncs` has a report of the members' `sync` for each index.
    """
    placed: list[Member] = []
    refusals: dict[int, str] = {}
    if not applicants:
        return placed, refusals
    placement = Placement(settings, members)
    taken = {member.replica for member in members if member.replica}
    for _, replica in itertools.groupby(applicants, lambda each: each[0].replica or each[0].id):
        siblings = list(replica)
        try:
            if (name := siblings[0][0].replica) in taken:
                raise Refusal(f"the run already has a replica named {printable(name)}")
            if len(members) + len(placed) + len(siblings) > MAX_WORKERS:
                raise Refusal(f"the run is at the limit of {MAX_WORKERS} workers")
            for hello, join in siblings:
                _check_fit(hello, join, syncs[hello.index])
            placed += [placement.place(hello, joined_at=syncs[0].entered) for hello, _ in siblings]
        except Refusal as refusal:
            refusals |= {hello.id: str(refusal) for hello, _ in siblings}
    return placed, refusals


def _check_fit(hello: Hello, join: Join, sync: Report) -> None:
    if join.signature != sync.signature:
        who = f"this replica's worker {hello.index}" if hello.replica else "this worker"
        parties = [("the group", sync.description), (who, join.description)]
        raise Refusal(f"{who}'s state does not fit the run's:{contrast(parties)}")
