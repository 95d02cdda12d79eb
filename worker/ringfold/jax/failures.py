"""The failures of calls in compiled programs. Any thread may use this.

XLA carries only an error's text out of a program, and on a TPU not even that.
"""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from ringfold.agreement.membership import Outcome
from ringfold.member.dispatcher import Dispatcher


@dataclass(frozen=True)
class Failure:
    text: str
    """What XLA fails the program with."""
    raise_again: Callable[[], object]


recent: collections.deque[Failure] = collections.deque(maxlen=64)
unreported: collections.deque[Failure] = collections.deque(maxlen=1)
"""One on the path through host memory, until its program is known to have failed with it."""


def of_error(error: BaseException) -> Failure:
    return _remember(error, functools.partial(_raise, error.with_traceback(None)))


def of_outcome(outcome: Outcome, label: str, dispatcher: Dispatcher) -> Failure | None:
    """The group's rank and size change only if the user comes to see the error itself."""
    if outcome.failure is None:
        return None
    return _remember(outcome.error(label), functools.partial(dispatcher.deliver, label, outcome))


def _remember(error: BaseException, raise_again: Callable[[], object]) -> Failure:
    text = f"{type(error).__name__}: {error}".encode(errors="backslashreplace").decode()
    recent.appendleft(failure := Failure(text, raise_again))
    return failure


def _raise(error: BaseException) -> NoReturn:
    raise error
