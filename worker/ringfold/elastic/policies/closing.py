"""The call that ends an averaging. It carries the last bucket, the buffers and the votes."""

from dataclasses import dataclass
from typing import Any

from ringfold.api.communicator import Team
from ringfold.elastic.loop import Loop
from ringfold.elastic.votes import Vote


@dataclass(frozen=True)
class Closed:
    """The means of the workers' local sums, among members that have not changed."""

    last_bucket: Any
    flags: Any
    added: Any


def close_round(
    loop: Loop, team: Team, vote: Vote | None, added: Any = None, root: int = 0
) -> Closed | None:
    """Returns None if a worker has been lost, and the round is void. Buffers come from `root`."""
    gradients, buffers, members = loop.trainee.gradients, loop.trainee.buffers, team.members
    while True:
        gradients.send_buckets()
        last_bucket, flags = gradients.last_bucket()
        exchanged = team.exchange(
            f"the gradients of step {loop.machine.position.step}",
            mean={"gradients": last_bucket, "added": added},
            union=flags,
            copied=buffers.to_send(),
            root=root,
            record=vote,
            meanwhile=loop.source.meanwhile,
        )
        if vote is not None:
            loop.boundary.hear(exchanged.records)
        if team.members == members and gradients.are_final(exchanged.union):
            buffers.take(exchanged.copied)
            means = exchanged.mean(1.0)
            return Closed(means["gradients"], exchanged.union, means["added"])
        del exchanged  # Its memory serves the next attempt.
        gradients.recall()
        if team.members != members:
            return None
