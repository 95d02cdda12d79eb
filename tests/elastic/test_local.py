"""Local steps for pytrees, on real workers."""

import contextlib
import dataclasses
import itertools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import ringfold
from ringfold import Indices, Local, MismatchError
from ringfold.api.communicator import GroupCommunicator
from ringfold.elastic.leaving import ScriptsLoop
from ringfold.elastic.local import fragments, waiting
from ringfold.elastic.local.backlog import Backlog
from ringfold.elastic.pace import counts_in_step
from ringfold.elastic.votes import Vote
from ringfold.state.folder import File
from ringfold.state.position import Cursor, Lot
from tests.support.cluster import Team, wait_until
from tests.support.internals import bytes_sent
from tests.support.jobs import (
    admit,
    assert_failed,
    assert_killed,
    die,
    folder,
    me,
    preempt,
    the_same,
)

SAMPLES, BATCH = 60, 10
X = np.random.RandomState(0).randn(SAMPLES, 5)
Y = np.tanh(X @ [1, -2, 3, 0, 1])
SOURCE = Indices(SAMPLES, BATCH, shuffle=False)
AS_AVERAGING = Local(1, lr=1, momentum=0, delay=0)


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(3, min_workers=1)


def gradient(w, rows):
    return {"w": (np.tanh(X[rows] @ w["w"] + w["b"]) - Y[rows]) @ X[rows] / len(rows), "b": w["b"]}


def initial():
    return {"w": np.full(5, 0.1), "b": 0.5}


def descend(w, g, lr=0.3):
    return {key: w[key] - lr * g[key] for key in w}


def train(group, local, epochs=2, micro_batch=3, each=lambda elastic: None, **options):
    with ringfold.Elastic(initial(), group=group, local=local, **options) as elastic:
        for step in elastic.steps(SOURCE, micro_batch=micro_batch, epochs=epochs):
            for rows in step:
                step.add(gradient(elastic.state, rows))
            elastic.state = descend(elastic.state, step.mean())
            if each(elastic):
                break
        return elastic.state


def assert_close(ours, theirs, atol=1e-9):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, atol), ours, theirs)


def diloco(shares, local, steps):
    """As the paper has it. `shares` are the workers' places in each batch."""
    merged, momentum = initial(), {"w": 0, "b": 0}
    for first in range(0, steps, local.steps):
        change = {"w": 0, "b": 0}
        for share in shares:
            own = merged
            for step in range(first, first + local.steps):
                own = descend(own, gradient(own, np.array(share) + step * BATCH % SAMPLES))
            change = {k: change[k] + (merged[k] - own[k]) * len(share) / BATCH for k in own}
        momentum = {key: local.momentum * momentum[key] + change[key] for key in change}
        merged = descend(merged, descend(change, momentum, -local.momentum), local.lr)
    return merged


@pytest.mark.parametrize(("micro_batch", "fragments"), [(3, None), (7, 3)], ids=["uneven", "spare"])
def test_merging_every_step_without_an_outer_optimizer_is_averaging(team, micro_batch, fragments):
    local = dataclasses.replace(AS_AVERAGING, fragments=fragments)
    merged, averaged = (
        the_same(team.run(lambda group, x: train(group, x, micro_batch=micro_batch), each))
        for each in (local, None)
    )
    assert_close(merged, averaged)
    assert abs(merged["w"] - 0.1).min() > 1e-3


@pytest.mark.parametrize("bytes_at_once", [1 << 20, 8])
def test_one_fragment_with_no_delay_is_diloco(team, bytes_at_once):
    def work(group):
        with mock.patch("ringfold.elastic.local.merges._BYTES_AT_ONCE", bytes_at_once):
            return train(group, local)

    local = Local(4, fragments=1, delay=0)
    right = diloco([range(6), range(6, 9), [9]], local, 12)
    assert_close(the_same(team.run(work)), right)


def test_the_workers_of_a_site_average_every_step_and_merge_as_one(team):
    def work(group):
        seen, local = [], Local(4, delay=0, site="ab"[group.rank == 1])
        return train(group, local, each=lambda elastic: seen.append(elastic.state["w"])), seen

    (first, seen), (second, apart), (third, alike) = team.run(work)
    right = diloco([[*range(6), 9], range(6, 9)], Local(4), 12)
    assert_close(the_same([first, second, third]), right)
    assert np.array_equal(seen, alike) and not np.allclose(seen[0], apart[0])


def test_a_merge_lands_after_its_delay_and_nobody_waits_for_it_before(team, tmp_path):
    def work(group):
        seen = []
        with ringfold.Elastic(np.zeros(2), group=group, local=local) as elastic:
            for step in elastic.steps(Indices(24, 3), micro_batch=1):
                seen.append(elastic.state.tolist())
                if group.rank == 0:
                    (tmp_path / str(elastic.step)).touch()
                elif elastic.step == 0:
                    wait_until((tmp_path / "3").exists)
                for _ in step:
                    step.add(np.full(2, 3.0 * group.rank))
                elastic.state += step.mean()
        return seen, elastic.state.tolist()

    local = Local(4, lr=1, momentum=0, fragments=2, delay=2)
    (seen, last), *_ = team.run(work)
    assert seen == [[0, 0]] * 4 + [[6, 0]] * 2 + [[6, 12]] * 2 and last == [24, 24]


def test_jax_with_adam_merges_only_the_parameters_and_maps_one_model(team):
    def work(group):
        optimizer, params = optax.adam(0.05), {"w": jnp.full(5, 0.1), "b": jnp.bfloat16(0)}

        def loss(w, rows):
            return ((jnp.tanh(X[rows] @ w["w"] + w["b"]) - Y[rows]) ** 2).mean()

        @jax.jit(donate_argnums=0)
        def update(state, gradients):
            updates, moments = optimizer.update(gradients, state["moments"])
            return {"params": optax.apply_updates(state["params"], updates), "moments": moments}

        state, losses = {"params": params, "moments": optimizer.init(params)}, []
        with pytest.raises(ValueError, match=r"optimizer's.*parameters='params'"):
            ringfold.Elastic(state, group=group, local=Local())
        options = {"local": Local(4, fragments=2), "parameters": "params", "compress": "int8"}
        with ringfold.Elastic(state, group=group, **options) as elastic:
            for step in elastic.steps(SOURCE, epochs=4):
                for rows in step:
                    step.add(jax.grad(loss)(elastic.state["params"], rows))
                elastic.state = update(elastic.state, step.mean())
                if elastic.step % 11 == 0:
                    whole = elastic.map(lambda _: loss(elastic.state["params"], ...), range(3))
                    losses.append(*set(map(float, whole)))
        moments = np.asarray(elastic.state["moments"][0].mu["w"]).tobytes()
        return jax.tree.map(np.asarray, elastic.state["params"]), losses, moments

    params, losses, moments = zip(*team.run(work), strict=True)
    assert the_same(params)["b"].dtype == jnp.bfloat16 and len(set(moments)) == 3
    assert the_same(losses)[-1] < losses[0][0] / 2


@pytest.mark.parametrize("compress", [None, "int4"])
def test_an_array_that_is_frozen_in_mid_loop_stops_moving(team, compress):
    def work(group):
        state, seen = {"frozen": np.zeros(300), "trained": np.zeros(300)}, []
        noise, local = np.random.RandomState(group.rank), Local(4, fragments=2)
        with ringfold.Elastic(state, group=group, local=local, compress=compress) as elastic:
            for step in elastic.steps(SOURCE, epochs=5):
                seen.append(state := elastic.state)
                list(step)
                gains = {"frozen": elastic.step < 8, "trained": 1}
                elastic.state = {key: state[key] + gains[key] * noise.rand(300) for key in state}
        return [seen[14]["frozen"], elastic.state["frozen"]]

    soon, last = the_same(team.run(work))
    assert np.array_equal(soon, last) and last.min() > 1


def test_a_change_that_rounds_to_zero_does_not_count_as_frozen(team):
    def work(group, compress):
        state, gains = {"large": np.zeros(100), "small": np.zeros(4)}, {"large": 1, "small": 0.002}
        local = Local(1, delay=0)
        with ringfold.Elastic(state, group=group, local=local, compress=compress) as elastic:
            for step in elastic.steps(SOURCE, epochs=10):
                list(step)
                elastic.state = {key: x + gains[key] for key, x in elastic.state.items()}
        return elastic.state["small"]

    np.testing.assert_allclose(team.run(work, "int8"), team.run(work, None), rtol=0.15)


# Compression.


@pytest.mark.parametrize(("compress", "share"), [("bf16", 0.5), ("int8", 0.254), ("int4", 0.129)])
def test_the_remainders_are_all_that_compression_leaves_out(team, compress, share):
    def work(group):
        communicator, size = GroupCommunicator(group), 200_003
        x = np.random.default_rng(group.rank).standard_normal(size, np.float32)
        communicator.gather_bytes("the members", b"")
        before = bytes_sent(group)
        merged = communicator.start_merge("merge", x, [1, group.rank], Vote(), compress)()
        sent = (bytes_sent(group) - before) / (x.nbytes * 4 / 3)
        return x, merged.remainder.copy(), sent, (merged.total.copy(), merged.weights)

    inputs, remainders, sent, sums = zip(*team.run(work), strict=True)
    total, weights = the_same(sums)
    np.testing.assert_allclose(total + sum(remainders), sum(inputs), 0, 1e-5)
    assert 1e-3 < abs(total - sum(inputs)).max() < 1.5 and weights == [3, 3]
    assert sent == pytest.approx([share] * 3, rel=0.03)


@pytest.mark.parametrize("compress", ["int8", "int4"])
def test_a_change_that_is_too_small_for_its_code_is_carried_until_it_counts(team, compress):
    def work(group):
        change, options = np.array([1, 0.002]), {"local": AS_AVERAGING, "compress": compress}
        with ringfold.Elastic(np.zeros(2), group=group, **options) as elastic:
            for step in elastic.steps(Indices(3 * 300, 3)):
                for _ in step:
                    step.add(change)
                elastic.state = elastic.state + step.mean()
        return elastic.state

    assert_close(the_same(team.run(work)), np.array([300, 0.6]), atol=0.15)


def test_int4_gives_way_to_int8_among_many_members(team):
    def work(group, compress):
        with mock.patch("ringfold.elastic.local.merges._MOST_MEMBERS_FOR_INT4", 2):
            return train(group, AS_AVERAGING, compress=compress)

    assert_close(team.run(work, "int4"), team.run(work, "int8"), atol=0)


# Faults. Each fragment has a row, with a place for each sample and each worker that may compute it.

NAMES = "w0", "w1", "w2", "w3", "late", "resumed"


def mark(each=lambda elastic: None, name=None, source=SOURCE, site=None, **options):
    marks, local = np.zeros((SAMPLES, SAMPLES, len(NAMES))), Local(3, lr=1, momentum=0, fragments=3)
    local = dataclasses.replace(local, site=site)
    with ringfold.Elastic(marks, local=local, **options) as elastic:
        for step in elastic.steps(source, accumulate=5 if callable(source) else 1):
            for rows in step:
                own = np.zeros_like(marks)
                own[:, rows, NAMES.index(name or me())] = 1
                step.add(own)
            elastic.state = elastic.state + step.mean()
            each(elastic)
        assert elastic.step == SAMPLES // BATCH
    return elastic.state > 1e-9


def assert_merged_once(marks):
    assert (marks.sum(axis=2) == 1).all()


def stream():
    yield from np.arange(SAMPLES).reshape(-1, 2)


@pytest.mark.parametrize("source", [SOURCE, stream], ids=["indices", "stream"])
def test_each_sample_reaches_each_fragment_once_through_kills_and_a_join(job, source):
    def each(elastic):
        if (me(), elastic.step) in {("w0", 2), ("w2", 5)}:
            elastic._driver.communicator.script_calls()  # Its last merge counts.
            die()
        if elastic.step == 1:
            admit(elastic, "late")

    def work():
        return mark(each, source=source)

    team = job.start(work, 3)
    marks = the_same(Team([team[1], job.joiner(work, "late")]).results())
    assert_killed(team[0], team[2])
    assert_merged_once(marks)
    by_first = marks[..., 0]
    assert (by_first.any(axis=0) & ~by_first.all(axis=0)).any(), "no sample was merged in part"


def test_a_site_that_loses_a_worker_owes_nothing_and_takes_a_joiner(job):
    def each(elastic):
        if (me(), elastic.step) == ("w0", 0):
            die()
        if elastic.step == 1:
            admit(elastic, "late")
        assert not elastic._driver.merges.backlog.owed

    def work():
        return mark(each, site="b" if me() == "w2" else "a")

    team = job.start(work, 3)
    marks = the_same(Team([*team[1:], job.joiner(work, "late")]).results())
    assert_merged_once(marks)
    assert marks[:, 0, 0].all() and marks[..., NAMES.index("late")].any()


def test_a_merge_that_is_sent_again_stays_ahead_of_the_later_ones(job):
    """A site's loss of w1 has one sent again, and w2 dies after the next has ended."""

    def work():
        local = Local(4, lr=1, momentum=0, fragments=4, site="aabc"[own := NAMES.index(me())])
        with ringfold.Elastic(np.zeros((48, 48, 4)), local=local) as elastic:
            for step in elastic.steps(Indices(48, 4), micro_batch=1):
                marks = elastic.state
                elastic._driver.communicator.script_calls()
                if (me(), elastic.step) in {("w1", 5), ("w2", 8)}:
                    die()
                for rows in step:
                    mine = np.zeros_like(marks)
                    mine[:, rows, own] = 1
                    step.add(mine)
                elastic.state = marks + step.mean()
        return elastic.state > 1e-9

    first, *victims, last = job.start(work, 4)
    assert_merged_once(the_same(Team([first, last]).results()))
    assert_killed(*victims)


@pytest.mark.parametrize("ending", ["preemption", "kill"])
def test_a_checkpoint_has_the_merged_model_and_knows_what_that_lacks(job, ending):
    def each(elastic):
        if elastic.step == 1 and ending == "preemption":
            preempt()
        if elastic.step == 4:
            elastic._driver.saver.close()
            elastic.group.barrier()
            die()

    saved = {"checkpoints": job.folder / "saved", "checkpoint_every": 0}
    team = job.start(lambda: mark(each, **saved), 2)
    if ending == "kill":
        assert_killed(*team)
        outcomes = job.start(lambda: averaging(np.zeros((60, 60, 6)), **saved), 1).outcomes()
        assert_failed(outcomes, ValueError, "between two merges.*local=")
    else:
        assert [each.code for each in team.outcomes()] == [143] * 2
    stored = safetensors.numpy.load_file(max(saved["checkpoints"].glob("step-*")))["state"] > 1e-9
    marks = the_same(job.run(lambda: mark(name="resumed", **saved), 2))
    assert_merged_once(marks)
    assert stored.any() and np.array_equal(stored[..., :2], marks[..., :2])


def averaging(state, **options):
    with ringfold.Elastic(state, **options) as elastic:
        next(iter(elastic.steps(SOURCE)))


def test_a_job_that_resumes_after_a_merge_ends_as_one_that_ran_on(team, tmp_path):
    local = Local(3, delay=0)
    team.run(lambda group: train(group, local, epochs=1, checkpoints=tmp_path))
    resumed = team.run(lambda group: train(group, local, checkpoints=tmp_path))
    assert_close(the_same(resumed), diloco([range(6), range(6, 9), [9]], local, 12))


def test_a_break_merges_all(team):
    local = Local(3, delay=0)
    stopped = team.run(lambda group: train(group, Local(6, delay=0), each=lambda e: e.step == 2))
    half = diloco([range(6), range(6, 9), [9]], local, 3)
    assert_close(the_same(stopped), half)


@pytest.mark.parametrize("way", ["break", "error"])
def test_one_that_leaves_its_loop_alone_is_as_if_lost(job, way):
    def work():
        def each(elastic):
            is_leaving = (me(), elastic.step) == ("w1", 4)
            return is_leaving and (way == "break" or 1 / 0)

        return train(None, Local(3, fragments=3), each=each)

    first, left, last = job.start(work, 3).outcomes()
    assert isinstance(left, dict if way == "break" else ZeroDivisionError)
    assert isinstance(first, dict) and the_same([first, last])


def test_no_site_waits_for_a_worker_that_has_broken_out(job):
    def work():
        def each(elastic):
            steps.append(elastic.step)
            return me() in ("w1", "w3") and elastic.step == 4

        steps = []
        return train(None, Local(6, site="ab"[me() > "w1"]), each=each), len(steps)

    states, steps = zip(*job.run(work, 4), strict=True)
    assert steps == (12, 5, 12, 5) and the_same(states[::2])


def test_a_site_averages_again_in_the_loop_after_a_break(team):
    def work(group):
        means, local = [], Local(site="ab"[group.rank == 1])
        with ringfold.Elastic(0.0, group=group, local=local) as elastic:
            for _ in elastic.epochs(2):
                for step in elastic.steps(Indices(9, 3)):
                    for _ in step:
                        step.add(1.0 + group.rank**2)
                    means.append(step.mean())
                    break
        return means

    assert team.run(work) == [[3, 3], [2, 2], [3, 3]]


def test_a_merged_copy_that_differs_is_found(team):
    def spoil(elastic):
        if (elastic.group.rank, elastic.step) == (1, 2):
            elastic._driver.merges.outer._merged["state['w']"][0] += 1e-9

    outcomes = team.attempt(lambda group: train(group, Local(2, delay=0), each=spoil))
    assert_failed(outcomes, MismatchError, "merged copies of the model differ")


# What a user sees.


def test_status_and_the_log_say_how_long_the_workers_wait(job):
    def each(elastic):
        time.sleep(0.002)
        return elastic.group.broadcast((folder() / "seen").exists())

    def work():
        def slowly(self, *arguments, start=GroupCommunicator.start_merge):
            wait = start(self, *arguments)
            return lambda: time.sleep(0.02) or wait()

        GroupCommunicator.start_merge = slowly
        train(None, Local(2, fragments=1), epochs=10**6, each=each)

    def training():
        found = (each.training for each in job.cluster.coordinator.jobs(job.name))
        return next((each for each in found if each and each.step > 60), None)

    team = job.start(work, 2)
    assert 0 < (seen := wait_until(training)).merge_waiting_share < 1
    assert "Waiting for merges" in seen.summary
    (job.folder / "seen").touch()
    team.results()
    assert [sum("would hide that" in line for line in each.log()) for each in team] == [1, 0]


def test_fractional_shares_come_out_right_over_a_few_steps():
    counts = np.array([counts_in_step((1.0, 3.5, 2.0), 8, step) for step in range(34)])
    assert (counts.sum(axis=1) == 8).all() and (np.ptp(counts, axis=0) == 1).all()
    np.testing.assert_allclose(counts.mean(axis=0), [4.48, 1.28, 2.24], atol=0.05)
    assert {counts_in_step((1.0, 1.0), 3, step) for step in range(9)} == {(2, 1)}
    assert {counts_in_step((1.0, 9.0), 4, step) for step in range(9)} == {(4, 0)}


def test_the_advice_gives_a_merge_the_time_that_it_takes():
    assert waiting.advice(Local(), 15, 0.05) is None
    assert "50%" in (text := waiting.advice(Local(), 15, 0.5)) and "steps=75 and delay=5" in text
    assert "steps=30 and delay=9" in waiting.advice(Local(fragments=1, delay=0), 1, 0.2)


@pytest.mark.parametrize("shape", [(), (0, 3), (2,), (3, 11, 4)])
@pytest.mark.parametrize("count", [1, 4])
def test_each_element_is_in_one_fragment_which_its_gradient_knows(shape, count):
    numbers = np.zeros(shape)
    for fragment in range(count):
        if index := fragments.index_of(shape, fragment, count):
            numbers[index] += fragment + 1
    assert (numbers == fragments.per_element(shape, np.arange(count) + 1)).all()


def test_a_break_is_told_from_an_exception_through_any_wrapper():
    def steps():
        loop = ScriptsLoop()
        try:
            yield
        except GeneratorExit:
            found.append(loop.has_broken_out())

    def bar(inner):
        with contextlib.nullcontext():
            for each in inner:  # noqa: UP028
                yield each

    found = []
    for wrap in (iter, enumerate, bar):
        for _ in wrap(steps()):
            break
        with contextlib.suppress(KeyError):
            for _ in wrap(steps()):
                {}[0]
        for _ in itertools.islice(wrap(steps()), 1):
            pass
        with contextlib.suppress(KeyError):
            for _ in wrap(steps()):
                for _ in map({}.pop, [0]):
                    pass
    assert found == [True, False, True, False] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps must be from 1"),
        ({"steps": 1}, "delay must be at most steps"),
        ({"fragments": 0}, "fragments must be from 1 to 256"),
        ({"lr": float("nan")}, "lr must be a number above 0"),
        ({"momentum": 1}, "momentum must be at least 0 and below 1"),
        ({"site": 3}, "site must be a name"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Local(**arguments)


def test_scripts_that_could_not_be_right_are_refused(team):
    def refused(group):
        def elastic(state, **options):
            return ringfold.Elastic(state, **{"group": group, "local": AS_AVERAGING} | options)

        def run(state, update, **options):
            with elastic(state, **options) as each:
                for step in each.steps(SOURCE):
                    list(step)
                    each.state = update(each)

        for message, script in {
            "with local= 'int4'": lambda: elastic(1.0, local=None, compress="int4"),
            "no arrays under that key": lambda: elastic(initial(), parameters="params"),
            "needs floats": lambda: elastic({"count": 0}),
            r"shares\(\).*cannot take local=": lambda: list(elastic(1.0).shares(4, 2)),
            "not finite": lambda: run({"best": np.inf}, lambda each: each.state),
            "from the start": lambda: run([1.0, 0], lambda each: [each.state[0], 0.5]),
        }.items():
            with pytest.raises((RuntimeError, ValueError), match=message):
                script()
        with pytest.raises(MismatchError, match=r"disagree on the loop's local: .*Local\(3"):
            run(1.0, lambda each: each.state, local=Local(2 + group.rank))

    team.run(refused)


@pytest.mark.parametrize("assigns_an_item", [False, True])
def test_a_script_that_trains_arrays_of_its_own_is_refused(cluster, assigns_an_item):
    def train_aside(group):
        with ringfold.Elastic([x := np.ones(1)], group=group, local=AS_AVERAGING) as elastic:
            for step in elastic.steps(SOURCE):
                list(step)
                if assigns_an_item:
                    elastic.state[0] = x = x + 1
                else:
                    elastic.state = [x := x + 1]

    (error,) = cluster.team(1).attempt(train_aside)
    assert "never merged" in str(error)


def test_statistics_and_averages_pass_by_the_outer_update_and_follow_rank_0(team):
    def work(group, key):
        state = {"params": np.zeros(1), "batch_stats": {"var": np.ones(1)}, "average": np.zeros(1)}
        with ringfold.Elastic(state, group=group, local=Local(4), parameters=key) as elastic:
            for step in elastic.steps(SOURCE, epochs=3):
                list(step)
                state = elastic.state
                assert state["batch_stats"]["var"] > 0
                elastic.state = {
                    "params": state["params"] + group.rank,
                    "batch_stats": {"var": state["batch_stats"]["var"] / (2 + group.rank)},
                    "average": (state["average"] + state["params"]) / 2,
                }
        return elastic.state["batch_stats"]["var"].item(), elastic.state["average"].item()

    for key in (None, "params"):
        assert the_same(team.run(work, key))[0] == 0.5**18


def test_a_loop_that_its_wrapper_ends_has_merged(team):
    def work(group):
        with ringfold.Elastic(0.0, group=group, local=Local(lr=1, momentum=0)) as elastic:
            for step in itertools.islice(elastic.steps(Indices(30, 3)), 3):
                list(step)
                elastic.state += group.rank
            return elastic.state

    assert team.run(work) == [3.0] * 3


def test_the_merge_after_a_break_outranks_a_checkpoint_of_the_same_step(job):
    def work():
        options = {"checkpoints": folder(), "checkpoint_every": 0}
        with ringfold.Elastic(np.zeros(1), local=Local(lr=1, momentum=0), **options) as elastic:
            for step in elastic.steps(SOURCE):
                elastic._driver.saver.close()
                if elastic.step and elastic._driver.saver._begun[0] == elastic.step:
                    break
                list(step)
                elastic.state = elastic.state + 1
        return elastic.step

    steps = the_same(job.run(work, 2))
    assert steps < 6
    newest = max(File.parse(path.name) for path in job.folder.glob("step-*"))
    assert safetensors.numpy.load_file(job.folder / newest.name)["state"] == steps


def test_a_site_keeps_its_weight_when_it_loses_a_worker(job):
    def work():
        local = Local(10, lr=1, momentum=0, delay=0, site="b" if me() == "w2" else "a")
        with ringfold.Elastic(0.0, local=local) as elastic:
            for step in elastic.steps(Indices(30, 3), micro_batch=1):
                list(step)
                elastic.state += local.site == "a"
                if (me(), elastic.step) == ("w0", 9):
                    die()
        return elastic.state

    victim, *survivors = job.start(work, 3)
    assert Team(survivors).results() == [pytest.approx(10 * 2 / 3)] * 2
    assert_killed(victim)


def test_the_extra_step_has_the_last_rate_of_an_optax_schedule(job):
    def work():
        optimizer, marks = optax.sgd(optax.linear_schedule(1, 0, 6)), jnp.zeros(SAMPLES)
        state = {"marks": marks, "moments": optimizer.init(marks)}
        with ringfold.Elastic(state, local=Local(), parameters="marks") as elastic:
            for step in elastic.steps(SOURCE):
                marks, moments = elastic.state["marks"], elastic.state["moments"]
                for rows in step:
                    step.add(-jnp.zeros(SAMPLES).at[rows].set(1))
                updates, moments = optimizer.update(step.mean(), moments)
                elastic.state = {"marks": marks + updates, "moments": moments}
                if (me(), elastic.step) == ("w1", 4):
                    die()
        return np.asarray(elastic.state["marks"]), int(elastic.state["moments"][1].count)

    survivor, victim = job.start(work, 2)
    marks, count = survivor.result()
    assert (marks > 0).all() and count == 6
    assert_killed(victim)


def test_a_step_settles_what_it_took_on_though_more_has_been_lost_since():
    first, second = (Lot(Cursor(), 1, ((0, at, at + 1, 0),), (True,)) for at in (0, 1))
    (backlog := Backlog(1)).note_step({1: [first], 2: [second]}, ())
    backlog.note_merge((), 1, {0, 2})
    paid = backlog.due(9)
    backlog.note_merge((), 1, {0})
    backlog.note_step({0: paid}, paid)
    assert (paid, backlog.owed) == ([first], [second])


def test_a_checkpoint_between_merges_resumes_only_with_fragments_that_fit_its_own():
    lot = Lot(Cursor(), 1, ((0, 0, 1, 0),), (True, False))
    (backlog := Backlog(4)).begin([lot])
    assert [each.fragments for each in backlog.owed] == [(True, True, False, False)]
    with pytest.raises(ValueError, match="Resume with fragments=2"):
        Backlog(3).begin([lot])


@pytest.mark.parametrize("compress", ["int8", "int4"])
def test_a_remainder_keeps_its_size_when_merges_differ_in_weight(team, compress):
    """A merge for `map` may follow a regular one at once, and then has no samples."""
    drift = np.random.RandomState(0).randn(4096).astype(np.float32)

    def work(group):
        options = {"local": Local(3, lr=1, momentum=0), "compress": compress}
        with ringfold.Elastic(0 * drift, group=group, **options) as elastic:
            for step in elastic.steps(Indices(30_000, 1000)):
                for _ in range(2 * (elastic.step % 3 == 0)):
                    elastic.map(len, [[]])
                state = elastic.state
                list(step)
                elastic.state = state + drift
        return elastic.state

    one_code = 3 * abs(drift).max() / {"int8": 127, "int4": 7}[compress]
    assert abs(the_same(team.run(work)) - 30 * drift).max() < 3 * one_code
