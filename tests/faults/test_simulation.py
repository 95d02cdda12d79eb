import itertools
import re
from dataclasses import replace

import pytest

from ringfold.agreement import deadlines, machine, splitting
from ringfold.agreement.states import TRANSITIONS, Event
from ringfold_protos.protocol.messages import FailureKind, Leave
from ringfold_protos.protocol.timing import Timing
from ringfold_server.leadership.journal import Journal
from ringfold_server.runs import run
from ringfold_server.storage.etcd import log, store
from ringfold_server.verdicts import decision, eviction, judgement, presence
from tests.support.simulation import World, WorldWithStandby


def simulate(seeds, world=World, **options):
    kinds = set()
    for seed in seeds:
        try:
            kinds |= world(seed, **options).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
    return kinds


@pytest.mark.parametrize("schedules", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(3600)
def test_survivors_agree_no_innocent_is_evicted_and_every_call_ends(schedules, monkeypatch):
    class Recording(dict):
        def __getitem__(self, move):
            made.add(move)
            return super().__getitem__(move)

    made = set()
    monkeypatch.setattr(machine, "TRANSITIONS", Recording(TRANSITIONS))
    assert simulate(range(schedules)) == {
        None,
        FailureKind.MISMATCH,
        FailureKind.MEMBERSHIP,
        FailureKind.WORKER_LOST,
        FailureKind.TIMEOUT,
    }
    assert made >= {move for move in TRANSITIONS if move[1] is not Event.END}


@pytest.mark.parametrize("schedules", [300, pytest.param(30_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(3600)
def test_the_same_holds_while_an_operator_evicts_and_stops(schedules):
    assert FailureKind.STOPPED in simulate(range(schedules), has_operator=True)


@pytest.mark.parametrize("seed", [6350, 20762, 25042, 43283, 48288, 52941, 75505, 81824])
def test_schedules_that_only_the_long_run_reaches(seed):
    simulate([seed])


def test_a_stop_may_meet_a_run_that_has_been_forgotten():
    simulate([5223], has_operator=True)


def is_found(finding, first_seed=0, world=World, **flaws):
    for seed in range(first_seed, first_seed + 1500):
        try:
            world(seed, **flaws).run()
        except Exception as error:  # A flaw may also crash it.
            if re.search(finding, str(error)):
                return True
    return False


def test_returning_before_the_closing_barrier_is_caught():
    assert is_found("the workers differ", skips_barrier=True)


@pytest.fixture
def short_log(monkeypatch):
    """Entries then have several parts, and snapshots are frequent."""
    monkeypatch.setattr(log, "_PART_BYTES", 200)
    monkeypatch.setattr(store, "_MOST_BATCHES", 3)


@pytest.mark.parametrize("schedules", [400, pytest.param(30_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(3600)
def test_the_same_holds_with_a_standby_and_no_epoch_is_issued_twice(schedules, short_log):
    def world(seed):
        worlds.append(WorldWithStandby(seed))
        del worlds[400:-1]
        return worlds[-1]

    worlds = []
    simulate(range(schedules), world)
    assert sum(each.fenced_writes for each in worlds) >= 10


@pytest.mark.parametrize(
    ("kept", "finding"),
    [(1, "issued twice|goes back|is lost"), (0, "is lost|is damaged")],
    ids=["lease", "head"],
)
def test_a_write_without_either_condition_is_caught(kept, finding, short_log, monkeypatch):
    real = log.Log._conditions
    monkeypatch.setattr(log.Log, "_conditions", lambda self: [real(self)[kept]])
    assert is_found(finding, world=WorldWithStandby)


def test_a_verdict_that_overtakes_its_write_is_caught(monkeypatch):
    def add(self, writes, words, real=Journal.add):
        real(self, writes, ())
        self._free += words

    monkeypatch.setattr(Journal, "add", add)
    assert is_found("not stored", world=WorldWithStandby)


def test_a_stop_that_ignores_the_reports_is_caught(monkeypatch):
    def stop(run, *rest):
        step = real(run, *rest)
        is_verdict = isinstance(step, decision.Conclude)
        return replace(step, committed=run.record.verdict.committed) if is_verdict else step

    real = decision._stop
    monkeypatch.setattr(decision, "_stop", stop)
    assert is_found("the workers differ", has_operator=True)


def culprit_by(key):
    def culprit(lasting, suspect, plan, joiners):
        def traits(worker):
            cuts = sum(worker in link for link in suspect)
            return key(worker in joiners, cuts, plan.ranks[worker])

        return max(itertools.chain(*lasting), key=traits)

    return culprit


def keep_own_timeout(self, verdict):
    self.timing = Timing(verdict.dead_after_seconds)


def ignore_busy_answers(self, answer, asked_at, add=presence.Probes.add):
    add(self, answer.NONE if answer is answer.BUSY else answer, asked_at)


def evict_the_holders(self, survivors, losses, committed):
    return self._conclude(committed, losses)


def blame_the_sender(self, committed, real=decision._Recovery._with_every_member):
    senders = [w for w, report in self._reports.items() if report.cause.name == "UNSENDABLE"]
    if not senders:
        return real(self, committed)
    return self._conclude(committed, dict.fromkeys(senders, eviction.late(0)))


def keep_only_the_first(self, kept, keep=run.Run._keep):
    return not self.record.kept and keep(self, kept)


INNOCENT, STATE_LOST, HANG = "an innocent worker", "the state is lost", "never ends"
DIFFER, NO_RESULT = "the workers differ", "without its result"
PLANTED = {
    "small: all must hold it": ((judgement, "with_kept", lambda report, _: report), DIFFER),
    "small: nobody hands it on": ((judgement, "to_hand_on", lambda *_: None), NO_RESULT),
    "small: an older one serves": ((run.Run, "_keep", keep_only_the_first), DIFFER),
    "small: a leaver takes it along": (
        (machine.Agreement, "goodbye", lambda self, reason: Leave(self.finished, reason)),
        DIFFER,
    ),
    "1: half the silence": (
        (eviction, "_is_silent", lambda c, seconds, real=eviction._is_silent: real(c, seconds / 2)),
        INNOCENT,
    ),
    "1: nobody need wait": (
        (decision._Recovery, "_is_anyone_waiting", lambda *_: True),
        "nobody was waiting",
    ),
    "1: no excuse": ((eviction, "was_kept_waiting", lambda *_: False), INNOCENT),
    "1: no time to call back": ((Timing, "backoff", 0), INNOCENT),
    "1: silence costs nothing": ((decision._Recovery, "_loss_of", lambda *_: None), STATE_LOST),
    "2: a closed stream is death": (
        (eviction, "_never_called_back", lambda contact, now: contact.closed_at is not None),
        INNOCENT,
    ),
    "2: any refusal is death": (
        (eviction, "_port_has_closed", lambda c, _, real=eviction._port_has_closed: real(c, True)),
        INNOCENT,
    ),
    "2: answers need the GIL": ((presence.Probes, "add", ignore_busy_answers), INNOCENT),
    "3: joiners outlast holders": (
        (decision._Recovery, "_without_holders", evict_the_holders),
        STATE_LOST,
    ),
    "3: the sender pays": ((decision._Recovery, "_with_every_member", blame_the_sender), INNOCENT),
    "4: a break is a cut": ((eviction, "lasting_cuts", lambda failed, *_: failed), INNOCENT),
    "4: joiners are equals": (
        (eviction, "_culprit", culprit_by(lambda is_joiner, cuts, rank: (cuts, rank))),
        INNOCENT,
    ),
    "4: cuts are not counted": (
        (eviction, "_culprit", culprit_by(lambda is_joiner, cuts, rank: (is_joiner, rank))),
        INNOCENT,
    ),
    "4: the lower rank pays": (
        (eviction, "_culprit", culprit_by(lambda is_joiner, cuts, rank: (is_joiner, cuts, -rank))),
        INNOCENT,
    ),
    "5: a joiner keeps its timeout": (
        (machine.Agreement, "_adopt_times", keep_own_timeout),
        f"{INNOCENT}|{STATE_LOST}",
    ),
    "no deadline": ((deadlines.Deadlines, "overdue", lambda *_: None), HANG),
    "split: no vote": (
        (splitting, "STEPS", (splitting.Step.ENROL, splitting.Step.START)),
        "differ on a split",
    ),
}
# These show rarely, so their search starts where it has ended before.
FIRST_SEEDS = {"4: joiners are equals": 658, "5: a joiner keeps its timeout": 1030}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_in_a_rule_is_caught(name, monkeypatch):
    patch, finding = PLANTED[name]
    monkeypatch.setattr(*patch)
    assert is_found(finding, FIRST_SEEDS.get(name, 0))
