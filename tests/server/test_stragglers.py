"""Who is named a straggler, from the heartbeats of simulated jobs."""

import itertools
import random

import pytest

from ringfold_protos.protocol.messages import Progress
from ringfold_server.verdicts.pace import Pace, find_straggler


def heard(computing, seconds, *, in_steps=True):
    """The paces of a job in which each step takes its workers the times that `computing` gives."""
    steps, clock = [], 0.0
    while clock < seconds + 1:
        own = computing(clock)
        steps.append((clock, own, clock := clock + max(own)))
    paces = {worker: Pace() for worker in range(len(own))}
    for (worker, pace), beat in itertools.product(paces.items(), range(seconds)):
        now = beat + worker / len(paces)  # Workers' heartbeats are out of phase.
        waited = sum(max(min(end, now) - start - own[worker], 0) for start, own, end in steps)
        done = sum(end <= now for *_, end in steps)
        pace.note(Progress(calls=3 * done, waited_seconds=waited, steps=done * in_steps), now)
    return paces


@pytest.mark.parametrize(("step", "seconds"), [(0.05, 30), (0.7, 30), (45, 600)])
def test_the_lag_is_right_however_long_a_step_is(step, seconds):
    paces = heard(lambda _: [0.6 * step, 0.62 * step, step, 0.58 * step], seconds)
    lag = find_straggler(paces, seconds)
    assert lag.worker == 2 and paces[2].counts_steps
    assert lag.share * paces[2].step_seconds == pytest.approx(0.4 * step, rel=0.1)


def test_outside_elastic_it_is_for_a_call():
    paces = heard(lambda _: [0.3, 0.6], 30, in_steps=False)
    lag = find_straggler(paces, 30)
    assert lag.worker == 1 and not paces[1].counts_steps
    assert lag.share * paces[1].step_seconds == pytest.approx(0.1, rel=0.1)


def test_workers_that_take_turns_at_being_last_are_no_stragglers():
    dice = random.Random(0)
    assert not find_straggler(heard(lambda _: [dice.uniform(0.1, 0.2) for _ in range(4)], 30), 30)


def test_a_straggler_is_forgotten_once_it_recovers_or_the_job_falls_idle():
    assert not find_straggler(heard(lambda clock: [0.1, 0.5 if clock < 20 else 0.1], 45), 45)
    paces = heard(lambda _: [0.1, 0.5], 20)
    assert find_straggler(paces, 20) and not find_straggler(paces, 60)
