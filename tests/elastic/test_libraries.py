"""Flax NNX, Grain and Hugging Face's streaming data sets. `make test-adapters` runs these."""

import jax
import numpy as np
import pytest

import ringfold
from tests.support.cluster import TORCH
from tests.support.commands import needs
from tests.support.jobs import admit, die, me, preempt, the_same

pytestmark = [pytest.mark.frameworks, needs("flax"), needs("grain"), needs("datasets")]
IMPORTS = (*TORCH, "flax.nnx", "optax", "datasets", "grain")

SAMPLES = 120


def disturb(elastic):
    if (me(), elastic.step) == ("w0", 2):
        die()
    if elastic.step == 6:
        admit(elastic, "late")
    if elastic.step == 13:
        preempt()


def through_a_kill_a_join_and_a_resume(job, train):
    """`train` takes what to do in each step, and the options of `Elastic`."""
    saved = {"checkpoints": job.folder / "saved"}
    team = job.start(lambda: train(disturb, **saved), 2)
    late = job.joiner(lambda: train(disturb, **saved), "late")
    assert [team[1].outcome().code, late.outcome().code] == [143] * 2
    return the_same(job.run(lambda: train(lambda _: None, **saved), 3))


def count_uses(make_elastic, source, rows_of, reach, **options):
    with make_elastic(record := {"uses": np.zeros(SAMPLES)}) as elastic:
        for _ in elastic.epochs(2):
            for step in elastic.steps(source, **options):
                reach(elastic)
                for batch in step:
                    rows = np.asarray(rows_of(batch))
                    step.add(np.bincount(rows, minlength=SAMPLES) / len(rows))
                record = getattr(elastic, "state", record)
                record["uses"] = record["uses"] + step.mean() * 12
    return record["uses"].round(6).tolist()


@pytest.mark.parametrize("processes", [0, 2])
def test_a_shuffled_streaming_data_set_gives_each_sample_once(job, processes):
    def train(reach, **options):
        import datasets
        import torch

        def make_elastic(record):
            return ringfold.torch.Elastic(torch.nn.Linear(1, 1), record, **options)

        whole = datasets.Dataset.from_dict({"row": range(SAMPLES)})
        stream = whole.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=20)
        forked = {"num_workers": processes, "multiprocessing_context": "fork"} if processes else {}
        loader = torch.utils.data.DataLoader(stream, 12, **forked)
        return count_uses(make_elastic, loader, lambda batch: batch["row"], reach, micro_batch=4)

    assert through_a_kill_a_join_and_a_resume(job, train) == [2] * SAMPLES


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_grain_pipeline_gives_each_sample_once(job, is_stream):
    def train(reach, **options):
        import grain

        samples = grain.MapDataset.range(SAMPLES).shuffle(seed=1)
        source = (samples.to_iter_dataset() if is_stream else samples).batch(4)
        return count_uses(
            lambda r: ringfold.Elastic(r, **options), source, list, reach, accumulate=3
        )

    assert through_a_kill_a_join_and_a_resume(job, train) == [2] * SAMPLES


def test_an_nnx_model_is_filled_in_place_and_its_dropout_does_not_depend_on_the_workers(job):
    def train(reach, **options):
        import optax
        from flax import nnx

        jax.config.update("jax_enable_x64", True)
        x, rngs, wide = (
            np.random.default_rng(0).normal(size=(60, 2)),
            nnx.Rngs(0),
            {"param_dtype": float},
        )
        norm = nnx.BatchNorm(8, rngs=rngs, **wide)
        layers = nnx.Linear(2, 8, rngs=rngs, **wide), norm, nnx.Dropout(0.3, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Linear(8, 2, rngs=rngs, **wide))
        optimizer = nnx.Optimizer(model, optax.sgd(0.05, 0.9), wrt=nnx.Param)
        gradients = nnx.jit(nnx.grad(lambda model, x: ((model(x) - x) ** 2).mean()))
        with ringfold.Elastic((model, optimizer), **options) as elastic:
            for step in elastic.steps(ringfold.Indices(60, 6), micro_batch=3, epochs=2):
                reach(elastic)
                for rows in step:
                    step.add(gradients(model, x[rows]))
                optimizer.update(model, step.mean())
        assert elastic.state[0] is model and optimizer.step[...] == 20 and norm.mean[...].any()
        return list(map(np.asarray, jax.tree.leaves(nnx.state(model, nnx.Param)))), norm.mean[
            ...
        ].tolist()

    ((alone, _),) = job.run(lambda: train(lambda _: None), 1)
    for ours, theirs in zip(through_a_kill_a_join_and_a_resume(job, train)[0], alone, strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-9)


def test_nnx_metrics_in_the_inner_loop_and_streams_outside_the_state_are_refused(job):
    def train(counts_inside, passes_streams):
        from flax import nnx

        @nnx.jit
        def loss_of(model, rngs, x):
            return model(x, rngs=rngs).mean()

        unused, rngs, metrics = nnx.Rngs(0), nnx.Rngs(1), nnx.metrics.Average()
        model = nnx.Dropout(0.5), nnx.Linear(1, 1, rngs=unused)
        with ringfold.Elastic((model, metrics, rngs if passes_streams else None)) as elastic:
            for step in elastic.steps([np.ones(9)] * 6, accumulate=2):
                for x in step:
                    step.add(loss := loss_of(model[0], rngs, x))
                    if counts_inside:
                        metrics.update(values=loss)
                metrics.update(values=step.mean())
        return int(metrics.count[...])

    def work():
        with pytest.raises(RuntimeError, match=r"count.* was changed inside the loop"):
            train(counts_inside=True, passes_streams=True)
        with pytest.raises(ValueError, match=r"an nnx\.Rngs that is not in the state"):
            train(counts_inside=False, passes_streams=False)
        return train(counts_inside=False, passes_streams=True)

    assert job.cluster.worker().run(lambda _: work()) == 3
