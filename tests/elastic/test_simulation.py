"""The training loop under the simulation, and a planted fault in each of its rules."""

import collections
import contextlib
import re
from dataclasses import replace
from unittest import mock

import pytest

from ringfold.elastic import boundary, entry, loop, machine, pace, short_form, writers
from ringfold.elastic.attempts import Attempts
from ringfold.elastic.local import merges
from ringfold.elastic.local.backlog import Backlog
from ringfold.elastic.local.outer import Outer
from ringfold.elastic.machine import TRANSITIONS, Action, Event, Phase, Point
from ringfold.elastic.policies import averaging
from ringfold.elastic.sources import streams
from ringfold.state import comparison
from ringfold.state.snapshots import Snapshot
from tests.support.training import World
from tests.support.training.script import Toy


@pytest.fixture(autouse=True)
def short_horizons(monkeypatch):
    """A simulated job is over in ten steps, too soon for shares to change or a reader to lag."""
    monkeypatch.setattr(pace, "_MEASURED_STEPS", 3)
    monkeypatch.setattr(streams, "_LEAST_STEPS_READ", 0)
    monkeypatch.setattr(merges, "_SECONDS_BETWEEN_VOTES", 0)
    monkeypatch.setattr(merges, "_BYTES_AT_ONCE", 2)
    monkeypatch.setattr(averaging, "HeapCeiling", mock.Mock)  # The workers share one process.


@pytest.mark.parametrize(
    ("is_local", "lives"),
    [
        (False, 300),
        (True, 150),
        pytest.param(False, 100_000, marks=pytest.mark.slow),
        pytest.param(True, 20_000, marks=pytest.mark.slow),
    ],
)
@pytest.mark.timeout(7200)
def test_a_disturbed_job_ends_as_an_undisturbed_one_does(is_local, lives, monkeypatch):
    """Under local steps, it has merged each sample into each fragment as often."""

    def recording(*arguments):
        actions[action := machine.between_steps(*arguments)] += 1
        return action

    actions = collections.Counter()
    monkeypatch.setattr(boundary, "between_steps", recording)
    for seed in range(lives):
        try:
            World(seed, is_local=is_local).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
    assert actions.keys() == set(Action) - ({Action.ALIGN} if is_local else set())


@pytest.mark.parametrize("seed", [3315, 10097, 14191, 14671])
def test_lives_that_once_went_wrong(seed):
    """A stop meets the start of a loop, and a checkpoint's reader is lost with its successor."""
    World(seed).run()


def test_every_phase_but_the_last_can_be_reached_and_left():
    assert {phase for phase, _ in TRANSITIONS} == set(Phase) - {Phase.MAPPING, Phase.CLOSED}
    assert set(TRANSITIONS.values()) == set(Phase) - {Phase.CLOSED}
    assert {event for _, event in TRANSITIONS} == set(Event)


def deciding(**changes):
    """`between_steps`, for votes or arguments that have been tampered with."""

    def between_steps(replicas, point, place, min_workers):
        given = {"point": point, "place": place, "min_workers": min_workers}
        forged = {name: value for name, value in changes.items() if name not in given}
        votes = [[vote._replace(**forged) for vote in replica] for replica in replicas]
        others = {name: changes[name](value) for name, value in given.items() if name in changes}
        return machine.between_steps(votes, **given | others)

    return boundary, "between_steps", between_steps


def replacing(action, by, when=lambda replicas, point: True):
    def between_steps(replicas, point, *rest):
        decided = machine.between_steps(replicas, point, *rest)
        return by if decided is action and when(replicas, point) else decided

    return boundary, "between_steps", between_steps


def at_the_end(replicas, point):
    return point is Point.END


def anyone_leaves(replicas, point):
    return point is not Point.END and any(vote.has_notice for each in replicas for vote in each)


def check_without_milestones(votes, step, *, is_milestone, real=machine._check_is_due):
    return real(votes, step, is_milestone=False)


def check_as_in_step_3(votes, step, *, is_milestone, real=machine._check_is_due):
    return real(votes, 3, is_milestone=is_milestone)


def giving_up_at_once(self, *, is_last_save):
    return self.failures > 0


def taking_for_written(self, place, error):
    self.note_written(place)


def leaving_any_map(replicas, step, min_workers):
    return Action.PART


def view_in_place_of_copy(registry, spare):
    return Snapshot.view(registry)


def deal_only_once(self, turns, real=averaging.AveragedStep._deal):
    return real(self, turns if turns is self._turns else turns[1:])


def deal_to_all(self, turns, real=averaging.AveragedStep._deal):
    real(self, turns)
    return averaging.deal(turns, self._costs_of(self.team.members))


def seed_by_rank(self, work, step, real=averaging.AveragedStep._pieces):
    return [each._replace(seed=each.seed >> self.team.rank) for each in real(self, work, step)]


def one_seed_for_all(self, batch, *, is_owed, real=short_form.SharedStep._piece):
    share, piece = real(self, batch, is_owed=is_owed)
    return share, piece._replace(seed=self._loop.seed())


def drop_what_is_owed(self, count):
    self.cursor = replace(self.cursor, owed=())
    return []


def last_call_decides(self, largest, real=short_form.SharedStep._owing):
    return real(self, None)


def owing_to_all(self, sites, real=Backlog._lots_of):
    return (replace(lot, fragments=(True,) * len(lot.fragments)) for lot in real(self, sites))


def owing_since_last_merge(self, sites, real=Backlog._lots_of):
    return (lot for lot in real(self, sites) if all(lot.fragments))


def taking_on_all(self, steps_left):
    return self.owed[::-1]


def dropping_own_steps(self, cut, indices, real=Outer._own_after):
    return real(self, replace(cut, own=None), indices)


def ending_at_once(self):
    self.boundary.merge_all()


LOST, WRONG, MISSED = "steps were lost|item ran again", "a wrong state", "not used once"
PLANTED = {
    "no check at powers of two": ((machine, "_check_is_due", check_as_in_step_3), "noticed late"),
    "no check within the budget": (deciding(may_check=False), "noticed late"),
    "no check after a join": (deciding(must_check=False), "noticed late"),
    "no check before a checkpoint": (
        (machine, "_check_is_due", check_without_milestones),
        "into a checkpoint|noticed late",
    ),
    "any difference is adopted": ((comparison, "_difference", lambda *_: ""), "drift"),
    "plain values stay apart": (deciding(plain_digest=0), "plain value"),
    "joiners are ignored": (deciding(joiner_waits=False), "joiner was ignored"),
    "joiners come after leavers": (
        replacing(Action.ADMIT, Action.PART, anyone_leaves),
        "left behind",
    ),
    "joiners repeat the script's calls": (deciding(may_admit=True), "workers disagree"),
    "no save before the last one leaves": (
        replacing(Action.SAVE, Action.PART, anyone_leaves),
        LOST,
    ),
    "no save at the end": (
        replacing(Action.SAVE, Action.GO, at_the_end),
        WRONG,
    ),
    "no periodic saves": (deciding(save_is_due=False), LOST),
    "a failed write counts": ((Attempts, "note_failure", taking_for_written), f"{LOST}|for whole"),
    "the last holder just leaves": (replacing(Action.FAIL, Action.PART, anyone_leaves), LOST),
    "a drain ends the job": (deciding(is_drained=False), "a drain lost the state"),
    "only one worker tries": ((writers.Crew, "has_given_up", giving_up_at_once), "not be saved"),
    "a map is left unsaved": ((boundary, "during_map", leaving_any_map), LOST),
    "the state is not copied": ((Snapshot, "copy", view_in_place_of_copy), "under its writer"),
    "any step is rewound": (
        (Toy, "at_mark", lambda *_, may_be_updated: contextlib.nullcontext(not may_be_updated)),
        "half a step",
    ),
    "notices are ignored": (deciding(has_notice=False), "notice was ignored"),
    "too few go on": (replacing(Action.WAIT, Action.GO), "too few"),
    "a lost micro-batch stays lost": ((averaging.AveragedStep, "_deal", deal_only_once), MISSED),
    "work for those behind": ((averaging.AveragedStep, "_deal", deal_to_all), "was behind"),
    "seeds depend on the rank": ((averaging.AveragedStep, "_pieces", seed_by_rank), WRONG),
    "shares have one seed": ((short_form.SharedStep, "_piece", one_seed_for_all), "one seed"),
    "nothing is owed at the end": (
        (short_form.SharedStep, "_owed_batches", drop_what_is_owed),
        MISSED,
    ),
    "the last call decides": ((short_form.SharedStep, "_owing", last_call_decides), MISSED),
    "code before the loop counts twice": ((entry.Entry, "_is_intact", lambda _: True), "state"),
}


@pytest.mark.parametrize("seed", [165, 336, 485, 1671, 3195, 3755, 4735, 5237])
def test_shards_that_were_saved_on_either_side_of_a_merge_are_not_mixed(seed):
    World(seed, is_local=True).run()


def test_a_loss_that_shows_between_merges_may_leave_too_few_to_train():
    World(8130, is_local=True).run()


LOCAL_PLANTED = {
    "what is owed counts in every fragment": ((Backlog, "_lots_of", owing_to_all), MISSED),
    "one fragment's merge settles a step": ((Backlog, "_lots_of", owing_since_last_merge), MISSED),
    "what is owed comes in any order": ((Backlog, "due", taking_on_all), MISSED),
    "a checkpoint owes nothing": ((Backlog, "unmerged", lambda self: ()), MISSED),
    "a checkpoint has its writer's own model": ((Outer, "stand_in", lambda *_: None), MISSED),
    "a merge drops the steps of its delay": ((Outer, "_own_after", dropping_own_steps), MISSED),
    "nothing is owed after the last step": ((loop.Loop, "_extra_work", ending_at_once), MISSED),
}
# Where a plant shows only in rare lives, its search is narrowed to these.
DRIFT = {"drifts": True}
LOCAL_KILLS = {"is_local": True, "faults": ["kill", "kill", "stop"], "faults_left": 4}
FOCUS = {
    "no check within the budget": DRIFT | {"seconds_of_a_check": 0, "faults_left": 0},
    "no check before a checkpoint": DRIFT | {"faults_left": 0},
    "no check after a join": DRIFT,
    "no check at powers of two": DRIFT,
    "joiners come after leavers": {"most_founders": 1, "min_workers": 1, "faults_left": 30},
    "nothing is owed at the end": {"form": "shares", "faults_left": 8, "faults": ["kill"]},
    "the last call decides": {"form": "shares", "faults_left": 8},
    "any step is rewound": {
        "faults": ["stop"],
        "faults_left": 8,
        "seconds_of_a_check": 1e6,
        "checkpoint_every": 1e12,
    },
    "joiners repeat the script's calls": {"faults": ["join"], "faults_left": 8},
    "no periodic saves": {
        "faults": ["kill"],
        "faults_left": 8,
        "checkpoint_every": 0,
        "is_disk_slow": False,
    },
    "a map is left unsaved": {"faults": ["give_notice"], "faults_left": 8},
    "plain values stay apart": {"faults_left": 0},
    "work for those behind": {"form": "stream", "most_founders": 1, "min_workers": 1},
}


@pytest.mark.parametrize("name", PLANTED | LOCAL_PLANTED)
def test_a_planted_fault_is_caught(name, monkeypatch):
    plant, finding = (PLANTED | LOCAL_PLANTED)[name]
    focus = LOCAL_KILLS if name in LOCAL_PLANTED else FOCUS.get(name, {})
    monkeypatch.setattr(*plant)
    for seed in range(3000):
        try:
            World(seed, **focus).run()
        except Exception as error:
            if re.search(finding, str(error)):
                return
    pytest.fail("it was not caught")
