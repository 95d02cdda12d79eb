"""The states of a worker, and every move between them.

A worker enters a run by its first verdict. From then on it is in one epoch at a time, which is
either open or frozen.

In an open epoch a call goes IDLE, READY, RUNNING, HOLDING and IDLE again. It holds once its
signature has matched and its output is complete, and it completes once the closing barrier has
shown that every member holds it. So if any worker has returned a call, all of them hold it.

A small call has no closing barrier. Its result is the same everywhere and depends on every member,
so whoever has it may return it, and keeps a copy until its next call is done.

Any fault freezes the epoch. The worker then sends and returns nothing more in it, and reports the
highest call that it holds, with any copy. Only a verdict thaws it, by opening the next epoch. That
verdict either settles the worker's call, with a result or an error, or leaves it to run again from
its input. The result may be another worker's copy.
"""

import enum


class State(enum.Enum):
    ATTACHING = "waits for its run to start"
    JOINING = "is a late joiner, and has yet to reach its sync"
    APPLYING = "waits in its sync to be admitted"
    IDLE = "has no open call"
    READY = "may begin an attempt at its call"
    RUNNING = "is moving the call's data"
    HOLDING = "is in the call's closing barrier"
    FROZEN = "has reported, and has no open call"
    AWAITING_VERDICT = "has reported, and has an open call"
    ENDED = "is no longer in a run"


class Event(enum.Enum):
    WELCOME_JOINER = enum.auto()
    APPLY = enum.auto()
    ENTER = enum.auto()
    BEGIN = enum.auto()
    HOLD = enum.auto()
    COMPLETE = enum.auto()
    FREEZE = enum.auto()
    VERDICT = enum.auto()
    """One that opens an epoch, and settles no open call."""
    SETTLING_VERDICT = enum.auto()
    END = enum.auto()
    """The run has ended, a deadline has passed, or the worker is dismissed or leaves."""


_MOVES = {
    State.ATTACHING: {Event.VERDICT: State.IDLE, Event.WELCOME_JOINER: State.JOINING},
    State.JOINING: {Event.APPLY: State.APPLYING},
    State.APPLYING: {Event.VERDICT: State.IDLE},
    State.IDLE: {Event.ENTER: State.READY, Event.FREEZE: State.FROZEN},
    State.READY: {Event.BEGIN: State.RUNNING, Event.FREEZE: State.AWAITING_VERDICT},
    State.RUNNING: {Event.HOLD: State.HOLDING, Event.FREEZE: State.AWAITING_VERDICT},
    State.HOLDING: {Event.COMPLETE: State.IDLE, Event.FREEZE: State.AWAITING_VERDICT},
    State.FROZEN: {Event.ENTER: State.AWAITING_VERDICT, Event.VERDICT: State.IDLE},
    State.AWAITING_VERDICT: {Event.VERDICT: State.READY, Event.SETTLING_VERDICT: State.IDLE},
}

TRANSITIONS: dict[tuple[State, Event], State] = {
    **{(state, event): to for state, moves in _MOVES.items() for event, to in moves.items()},
    **{(state, Event.END): State.ENDED for state in _MOVES},
}
