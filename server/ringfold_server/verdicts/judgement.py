"""What the survivors' reports say about the calls: which committed, and who disagreed."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ringfold_protos.protocol.messages import (
    STALE_SIGNATURE,
    Cause,
    Failure,
    FailureKind,
    Kept,
    Report,
)
from ringfold_protos.protocol.plan import Member
from ringfold_protos.text import listed, printable
from ringfold_server.verdicts.freeze import Freeze

Reports = Mapping[Member, Report]

_MOST_VARIANTS_SHOWN = 6


def with_kept(report: Report, kept: Kept | None) -> Report:
    """A member that lacks a kept call counts as holding it, since the verdict hands it on."""
    return replace(report, held=kept.call) if kept and report.held < kept.call else report


def to_hand_on(kept: Kept | None, freeze: Freeze | None) -> Kept | None:
    reports = freeze.reports.values() if freeze else ()
    return kept if kept and any(report.held < kept.call for report in reports) else None


def judge_calls(reports: Reports) -> tuple[int, Failure | None]:
    """The last call that commits, and the disagreement that fails the next one, if any."""
    committed = min(report.held for report in reports.values())
    # Neighbours check each other's signatures, so with a member lost even a held call can differ.
    for call in (committed, committed + 1):
        by_index: dict[int, dict[bytes, list[Member]]] = defaultdict(lambda: defaultdict(list))
        for member, report in reports.items():
            if report.signature and report.entered == call:
                by_index[member.index][report.signature].append(member)
        for index, callers in by_index.items():
            if len(callers) > 1:
                counterparts = {m: report for m, report in reports.items() if m.index == index}
                return call - 1, _disagreement(callers, counterparts)
        # Shards differ, so siblings disagree only if one of them was sent a frame that did not fit.
        callers = {key: members for each in by_index.values() for key, members in each.items()}
        causes = {report.cause for report in reports.values() if report.entered == call}
        if len(callers) > 1 and Cause.MISMATCH in causes:
            return call - 1, _disagreement(callers, reports)
    return committed, None


def contrast(descriptions: Sequence[tuple[str, Sequence[str]]]) -> str:
    """Shows each party's call, with the first leaf on which the parties differ."""
    detailed = [lines[1:] for _, lines in descriptions if len(lines) > 1]
    rows = itertools.zip_longest(*detailed)
    differing = next((i + 1 for i, row in enumerate(rows) if len(set(row)) > 1), None)

    def show(party: str, lines: Sequence[str]) -> str:
        call = lines[0] if lines else "an unknown call"
        if differing is not None and len(lines) > 1:
            call += f" with {lines[differing] if differing < len(lines) else 'no further leaf'}"
        return f"\n  {party}: {printable(call)}"

    return "".join(show(party, lines) for party, lines in descriptions[:_MOST_VARIANTS_SHOWN])


def _disagreement(callers: Mapping[bytes, list[Member]], reports: Reports) -> Failure:
    if STALE_SIGNATURE in callers:
        return Failure(
            FailureKind.MEMBERSHIP,
            f"{listed(m.name for m in callers[STALE_SIGNATURE])} made this call before hearing "
            "that the members had changed. Read group.rank and group.size, and make it again",
        )
    descriptions = [
        (listed(m.name for m in members), max((reports[m].description for m in members), key=len))
        for members in callers.values()
    ]
    if absent := reports.keys() - {member for members in callers.values() for member in members}:
        descriptions.append((listed(m.name for m in reports if m in absent), ("no call yet",)))
    return Failure(
        FailureKind.MISMATCH,
        f"the workers disagree on this call:{contrast(descriptions)}\n"
        "Make the same call on every worker. The group is still usable.",
    )
