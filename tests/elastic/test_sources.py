"""Sequences, functions and streams as sources of `steps`."""

import dataclasses

import numpy as np
import pytest

import ringfold
from ringfold import MismatchError
from ringfold.elastic.sources.fingerprints import fingerprint
from tests.support.cluster import Team
from tests.support.jobs import admit, die, folder, me, preempt, the_same

BATCHES = 40


class Shuffled:
    """It draws its order and its noise from NumPy's global generator."""

    reads = 0

    def __iter__(self):
        for number in np.random.permutation(BATCHES):
            self.reads += 1
            yield {"number": number, "noise": np.random.rand()}


class Saved:
    """As torchdata's, it goes on from where `load_state_dict` has put it."""

    reads = place = 0
    skips = 0

    def __iter__(self):
        while self.place < BATCHES:
            self.place, self.reads = self.place + 1, self.reads + 1
            yield {"number": self.place - 1, "noise": 0.0}
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"] and state["place"] + self.skips


class Inexact(Saved):
    skips = 1


class Fetched:
    def __init__(self):
        self.numbers = []

    def __len__(self):
        return BATCHES

    def __getitem__(self, number):
        self.numbers.append(number)
        return {"number": number % BATCHES, "noise": np.random.rand()}


def train(source, reach=lambda elastic: None, **options):
    state = {"uses": np.zeros(BATCHES), "noise": np.zeros(1)}
    with ringfold.Elastic(state, **options) as elastic:
        for step in elastic.steps(source, accumulate=4, epochs=2, max_steps=20):
            reach(elastic)
            for batch in step:
                step.add({"uses": np.eye(BATCHES)[batch["number"]] * 4, "noise": batch["noise"]})
            elastic.state = {key: value + step.mean()[key] for key, value in elastic.state.items()}
    return elastic.state


SOURCES = {
    "a sequence": Fetched,
    "a function": lambda: Fetched().__getitem__,
    "a stream": Shuffled,
    "a generator function": lambda: Shuffled().__iter__,
    "a stream with a state": Saved,
    "a stream whose state is not exact": Inexact,
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_batch_counts_once_through_a_kill_a_join_and_a_resume(job, name):
    def reach(elastic):
        if (me(), elastic.step) == ("w1", 2):
            die()
        if elastic.step == 6:
            admit(elastic, "late")
        if (me(), elastic.step) == ("w0", 8):  # The joiner may still be behind.
            die()
        if elastic.step == 13:
            preempt()

    def work(reach=reach):
        return train(make(), reach, checkpoints=folder() / "saved")

    make = SOURCES[name]
    (alone,) = job.run(lambda: train(make()), 1)
    job.start(work, 2)
    assert job.joiner(work, "late").outcome().code == 143
    resumed = the_same(job.run(lambda: work(lambda _: None), 3))
    assert resumed["uses"].round(9).tolist() == [2] * BATCHES
    np.testing.assert_allclose(resumed["noise"], alone["noise"], 0, 1e-9)


def test_a_worker_fetches_only_its_own_batches_and_ahead_of_time(job):
    def work():
        source, seen = Fetched(), []
        train(source, lambda elastic: seen.append(list(source.numbers)))
        return seen[1], source.numbers

    (early, first), (_, second) = job.run(work, 2)
    assert early[:3] == [0, 1, 4] and sorted(first + second) == sorted([*range(BATCHES)] * 2)


def test_a_joiner_goes_by_a_streams_state_or_else_reads_on_as_a_spare(job):
    def work(kind):
        stream, reads = kind(), {}

        def reach(elastic):
            reads[elastic.step] = stream.reads
            if elastic.step == 6:
                admit(elastic, kind.__name__)

        train(stream, reach)
        return reads[7]

    def reads_of_joiner(kind):
        team = job.start(lambda: work(kind), 1)
        return Team([*team, job.joiner(lambda: work(kind), kind.__name__)]).results()[1]

    assert reads_of_joiner(Saved) == 4
    assert reads_of_joiner(Shuffled) == 8  # It has 28 to pass over.


def test_a_stream_that_cannot_be_repeated_gets_an_error_that_says_so(job):
    class Changing:
        def __init__(self, first_odd, entropy):
            self.first_odd, self.entropy = first_odd, entropy

        def __iter__(self):
            for number in range(BATCHES):
                yield {"number": number, "noise": self.entropy() * (number >= self.first_odd)}

    class Once:
        batches = iter([{"number": 0, "noise": 0}] * BATCHES)

        def __iter__(self):
            return self.batches

    def unseeded():
        return np.random.default_rng().random()

    def refusal(source, workers=1, **options):
        (error, *_) = job.start(lambda: train(source(), **options), workers).outcomes()
        assert "cannot be repeated" in str(error), error
        return error

    assert isinstance(refusal(lambda: iter(Shuffled())), TypeError)
    assert "read again" in str(refusal(lambda: Changing(0, unseeded)))
    assert "no batch in epoch" in str(refusal(Once))
    assert isinstance(refusal(lambda: Changing(9, unseeded), 2), MismatchError)

    saved = {"checkpoints": job.folder / "saved"}
    job.start(lambda: train(Changing(1, unseeded), lambda _: preempt(), **saved), 1).outcomes()
    assert "not the one that the run read" in str(refusal(lambda: Changing(1, unseeded), **saved))

    def veteran():
        return train(Changing(1, lambda: 1), lambda e: e.step == 3 and admit(e, "late"))

    team = job.start(veteran, 1)
    error = job.joiner(lambda: train(Changing(1, lambda: 2)), "late").outcome()
    assert "cannot be repeated" in str(error) and team.results()[0]["uses"].sum() == 2 * BATCHES


def test_what_is_no_source_is_refused(job):
    def work():
        with ringfold.Elastic(0) as elastic:
            for data in (3, "text", {"x": np.ones(3)}):
                with pytest.raises(TypeError, match="a source is a DataLoader"):
                    elastic.steps(data)
            with pytest.raises(ValueError, match="has no batches"):
                elastic.steps([])
            with pytest.raises(ValueError, match="given out whole, so micro_batch"):
                elastic.steps([np.ones(4)], micro_batch=2)
            with pytest.raises(TypeError, match="not known"):
                len(elastic.steps(Shuffled()))

    job.run(work, 1)


def test_a_fingerprint_sees_every_kind_of_content_and_no_address():
    def batches():
        point = dataclasses.make_dataclass("Point", ["x"])
        texts = np.array(["a", "b"]), np.array(["a", "c"], object)
        arrays = np.arange(4), np.arange(4)[::-1], np.float32(1)
        return [*arrays, *texts, [1, 2], [1, 3], {"a": [None, b"x"]}, point(1), point(2), object()]

    first, second = (list(map(fingerprint, batches())) for _ in range(2))
    assert first == second and len(set(first)) == len(first)
