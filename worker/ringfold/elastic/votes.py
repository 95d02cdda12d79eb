"""What each worker tells the others with a step's gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from ringfold.elastic.pace import Pace
from ringfold.state.folder import Place


class Vote(NamedTuple):
    """What one worker knows that the others do not."""

    has_notice: bool = False
    is_drained: bool = False
    """Whether that notice is only an operator's, and so can wait."""
    joiner_waits: bool = False
    may_admit: bool = True
    """False if a joiner would have to repeat a call of the script's own to get here."""
    is_behind: bool = False
    """Whether it has yet to read a stream as far as the others have."""

    folder: int = 0
    """The label of its folder of checkpoints, or 0 if it has none."""
    written_step: int = 0
    written_stage: int = 0
    written_balance: int = 0
    """The newest place whose checkpoint of its shard is known to be in that folder."""
    save_is_due: bool = False
    may_hold: bool = False
    """Whether it has time to copy the state."""
    holds_unsaved: bool = False
    is_writing: bool = False
    is_writing_this: bool = False
    """Whether it is writing the place at which the run stands."""
    failures: int = 0
    """Its attempts that have failed since `written`."""
    is_suspect: bool = False
    """Whether its own last attempt failed, however long ago."""
    is_out_of_patience: bool = False
    """Whether they have gone on failing for longer than a last save waits."""
    is_overdue: bool = False
    """The same for a periodic save."""
    is_superseded: bool = False

    is_checked: bool = True
    """Whether the states have been compared since they last changed."""
    must_check: bool = False
    may_check: bool = False
    may_compare_plain: bool = False
    plain_digest: int = 0
    """Of the plain values, or 0 if they are not compared this time."""
    data_digest: int = 0
    settings_digest: int = 0

    merged_digest: int = 0
    """This and the next five are for local steps."""
    site_size: int = 1
    is_out_of_time: bool = False
    """Whether it has merged for as long as a notice allows."""
    waiting_share: float = 0.0
    step_seconds: float = 0.0
    wishes: int = 0

    weight: float = 0.0
    """That of this worker's gradients."""
    added_weight: float = 0.0
    cost: float = 1.0
    """This and the rest are the fields of its `Pace`."""
    best_seconds: float = 0.0
    usual_seconds: float = 0.0
    worst_seconds: float = 0.0

    @property
    def pace(self) -> Pace:
        return Pace(self.cost, self.best_seconds, self.usual_seconds, self.worst_seconds)

    @property
    def written(self) -> Place:
        return self.written_step, self.written_stage, self.written_balance


Replicas = Sequence[Sequence[Vote]]
"""The votes by rank and index."""
