"""How `split` gets one outcome on all survivors, though each subgroup starts as a run of its own.

Each step can fail on one worker alone, so a vote follows it. A vote is a call of the parent, and a
worker whose step failed signs it differently. If a vote does not commit, every worker closes its
subgroup and raises. Enrolling waits for no other worker, so once the first vote has committed,
nobody waits for one that will not come.
"""

import enum


class Step(enum.Enum):
    ENROL = "take a place in the subgroup's lobby"
    START = "wait for the subgroup's first plan, and prove its links"
    VOTE = "agree on whether the last step succeeded everywhere"


STEPS = (Step.ENROL, Step.VOTE, Step.START, Step.VOTE)
