"""Fits late joiners into an elastic run."""

from collections.abc import Sequence

from ringfold_protos.limits import MAX_WORKERS
from ringfold_protos.protocol.messages import Hello, JobSettings, Join, Report
from ringfold_protos.protocol.plan import Member
from ringfold_server.planning.placement import Placement, Refusal
from ringfold_server.runs.judgement import contrast

Applicant = tuple[Hello, Join]


def place(
    applicants: Sequence[Applicant], settings: JobSettings, members: Sequence[Member], sync: Report
) -> tuple[list[Member], dict[int, str]]:
    """Returns those that fit beside `members`, and for each of the rest why it does not."""
    placed: list[Member] = []
    refusals: dict[int, str] = {}
    if not applicants:
        return placed, refusals
    placement = Placement(settings, members)
    for hello, join in applicants:
        try:
            if join.signature != sync.signature:
                parties = [("the group", sync.description), ("this worker", join.description)]
                raise Refusal(f"this worker's state does not fit the run's:{contrast(parties)}")
            if len(members) + len(placed) >= MAX_WORKERS:
                raise Refusal(f"the run is at the limit of {MAX_WORKERS} workers")
            placed.append(placement.place(hello, joined_at=sync.entered))
        except Refusal as refusal:
            refusals[hello.id] = str(refusal)
    return placed, refusals
