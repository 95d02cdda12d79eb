"""Who writes a checkpoint, and when a job gives that up. All read it off the same votes.

The workers that hold one shard and share one folder form a *crew*, of which one writes at a time. A
checkpoint is saved once each of its shards is in the folder of some crew.
"""

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from ringfold.elastic.votes import Replicas, Vote
from ringfold.state.folder import Place

_LEAST_ATTEMPTS = 3
_MOST_WORKERS_TRIED = 8


@dataclass(frozen=True)
class Crew:
    votes: dict[int, Vote]
    """By rank."""

    @property
    def written(self) -> Place:
        return max(vote.written for vote in self.votes.values())

    @property
    def failures(self) -> int:
        """A worker that has yet to hear of another's success still counts older ones."""
        return sum(vote.failures for vote in self._up_to_date())

    @property
    def turns(self) -> list[int]:
        """The ranks in the order in which they write. After a failure it is another's turn."""

        def unfitness(rank: int) -> tuple[int, bool, bool]:
            vote = self.votes[rank]
            return vote.failures * (vote.written == written), vote.is_writing, vote.is_suspect

        written = self.written
        return sorted(self.votes, key=unfitness)

    def has_given_up(self, *, is_last_save: bool) -> bool:
        failed = [vote for vote in self._up_to_date() if vote.failures]
        return (
            any(vote.is_out_of_patience if is_last_save else vote.is_overdue for vote in failed)
            and self.failures >= _LEAST_ATTEMPTS
            and len(failed) >= min(len(self.votes), _MOST_WORKERS_TRIED)
            and not any(vote.is_writing for vote in self.votes.values())
        )

    def owes(self, place: Place, *, is_saved: bool) -> bool:
        """Once the checkpoint `is_saved` in other folders, a crew does not insist on its own."""
        has_stopped = (is_saved and self.failures > 0) or self.has_given_up(is_last_save=True)
        return self.written < place and not has_stopped

    def _up_to_date(self) -> list[Vote]:
        written = self.written
        return [vote for vote in self.votes.values() if vote.written == written]


def crew_of(replicas: Replicas, rank: int, index: int) -> Crew:
    shard = [replica[index] for replica in replicas]
    return Crew({r: vote for r, vote in enumerate(shard) if vote.folder == shard[rank].folder})


def newest_saved(replicas: Replicas) -> Place | None:
    """None while the shards' newest are of different places."""
    newest = {max(vote.written for vote in shard) for shard in zip(*replicas, strict=True)}
    return newest.pop() if len(newest) == 1 else None


def any_owes(replicas: Replicas, place: Place) -> bool:
    is_saved = newest_saved(replicas) == place
    return any(crew.owes(place, is_saved=is_saved) for crews in _crews(replicas) for crew in crews)


def have_given_up(replicas: Replicas) -> bool:
    """Whether the periodic saves of some shard keep failing in every folder."""
    return any(
        crews and all(crew.has_given_up(is_last_save=False) for crew in crews)
        for crews in _crews(replicas)
    )


def _crews(replicas: Replicas) -> Iterator[list[Crew]]:
    """Those of each shard."""
    for shard in zip(*replicas, strict=True):
        by_folder: dict[int, dict[int, Vote]] = collections.defaultdict(dict)
        for rank, vote in enumerate(shard):
            by_folder[vote.folder][rank] = vote
        yield [Crew(votes) for folder, votes in by_folder.items() if folder]
