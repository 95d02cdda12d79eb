"""Training on a GPU, which the workers share. These are skipped on a machine that has none."""

import os

import numpy as np
import pytest

import ringfold
from ringfold.elastic import last_step
from tests.support.cluster import TORCH, wait_until
from tests.support.jobs import folder, me, the_same, through_faults

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
IMPORTS = TORCH


def disturbed_and_alone(job, train):
    return through_faults(job, train), job.run(lambda: train(lambda _: None), 1)[0]


def test_torch_with_dropout_ends_as_one_undisturbed_worker_does(job):
    from tests.elastic import test_torch_steps as steps

    def train(reach, **options):
        stateful = steps.parts(0.3, lambda model: model.cuda())
        return steps.train(lambda e, now: now == "before" and reach(e), stateful, **options)

    steps.assert_close(*disturbed_and_alone(job, train))


def test_a_cpu_and_a_gpu_train_one_model(job):
    from tests.elastic import test_torch_steps as steps

    def work():
        device = "cuda" if me() == "w1" else "cpu"
        return steps.train(stateful=steps.parts(0, lambda model: model.to(device)))

    steps.assert_close(the_same(job.run(work, 2)), job.run(work, 1)[0])


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_buckets_wait_for_the_gpu_under_autocast_and_a_fused_optimizer(job, has_own_stream):
    def train(reach, **options):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(2048, 2048) for _ in range(6)]
        model = torch.nn.Sequential(*layers, torch.nn.Dropout(0.1)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 1.0, 0.9, fused=True)
        scaler, x = torch.amp.GradScaler("cuda"), torch.randn(8, 8192, 2048, device="cuda")
        torch.cuda.synchronize()
        with (
            torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None),
            ringfold.torch.Elastic(model, optimizer, scaler, **options) as elastic,
        ):
            for step in elastic.steps(lambda number: x[number % 8], accumulate=4, max_steps=9):
                reach(elastic)
                for batch in step:
                    with torch.autocast("cuda", torch.float16):
                        loss = (model(batch) - batch - 1).square().mean()
                    scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            return [each.bias.detach().cpu().numpy() for each in layers]

    np.testing.assert_allclose(*disturbed_and_alone(job, train), rtol=0, atol=1e-4)


def keep_the_gpu_busy():
    torch.cuda._sleep(2_000_000_000)  # About a second's cycles.


@pytest.mark.parametrize("has_out", [False, True])
def test_an_asynchronous_call_follows_the_callers_stream_and_does_not_wait_for_it(job, has_out):
    def work():
        with ringfold.attach() as group, torch.cuda.stream(stream := torch.cuda.Stream()):
            x, out = torch.zeros(2, 1 << 20, device="cuda")
            for _ in range(2):  # Pinning memory for the first may wait for the device.
                keep_the_gpu_busy()
                handle = group.all_reduce_async(x.add_(1), out=out if has_out else None)
                was_busy = not stream.query()
                x.add_(10)
                total = handle.result().clone()
            return was_busy, total.device.type, total.unique().tolist()

    assert job.run(work, 2) == [(True, "cuda", [24])] * 2


def test_ddp_and_futures_on_a_side_stream_get_what_they_do_from_gloo(job):
    def work(backend):
        import ringfold.torch  # noqa: F401

        dist, rank = torch.distributed, int(me()[1:])
        dist.init_process_group(backend, f"file://{folder() / backend}", rank=rank, world_size=2)
        torch.manual_seed(rank)
        with torch.cuda.stream(torch.cuda.Stream()):
            layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))).cuda()
            model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
            for _ in range(3):
                keep_the_gpu_busy()
                model(torch.randn(8, 512, device="cuda")).square().mean().backward()
            future = dist.all_reduce(layers[0].bias.grad + rank, async_op=True).get_future()
            doubled = future.then(lambda done: done.value()[0] * 2).wait()
            return [each.cpu().numpy() for each in (doubled, layers[0].weight.grad)]

    the_same(job.run(lambda: work("ringfold"), 2) + job.run(lambda: work("gloo"), 2))


def test_jax_ends_as_one_undisturbed_worker_does_and_its_state_stays_on_the_gpu(job):
    def train(reach, **options):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        jax.config.update("jax_enable_x64", True)
        x = np.random.default_rng(0).normal(size=(60, 4))

        @jax.jit
        @jax.grad
        def gradient(w, x, seed):
            return ((x + jax.random.normal(jax.random.key(seed), x.shape)) @ w - 1).var()

        with ringfold.Elastic(jax.numpy.ones(4), **options) as elastic:
            for step in elastic.steps(ringfold.Indices(60, 6), micro_batch=2):
                reach(elastic)
                for rows in step:
                    step.add(gradient(elastic.state, x[rows], step.seed))
                elastic.state -= 0.1 * step.mean()
        assert elastic.state.device.platform == "gpu"
        return np.asarray(elastic.state)

    np.testing.assert_allclose(*disturbed_and_alone(job, train), rtol=0, atol=1e-9)


def test_a_jitted_step_of_the_short_form_averages_on_the_gpu(job):
    def work():
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        with ringfold.Elastic(jax.numpy.zeros(())) as elastic:
            update = jax.jit(lambda total, rows: total + elastic.mean(rows.mean()))
            for rows in elastic.shares(15, 5):
                elastic.state = update(elastic.state, rows)
        return elastic.state.device.platform, float(elastic.state)

    assert job.run(work, 2) == [("gpu", pytest.approx(21))] * 2


def test_a_frozen_base_on_the_gpu_is_written_once_and_a_stop_saves_the_last_step(job):
    def work(seed, pauses=False):
        last_step._COPIED_BYTES_A_SECOND = 1e-9  # As for a large model, no copy is at hand.
        torch.manual_seed(seed)
        base = torch.nn.Linear(2048, 2048).requires_grad_(False)
        model = torch.nn.Sequential(base, torch.nn.Linear(2048, 8)).cuda().bfloat16()
        optimizer, options = torch.optim.AdamW(model[1].parameters(), fused=True), {}
        if pauses or seed:
            options["checkpoints"] = job_folder / "saved"
        with ringfold.torch.Elastic(model, optimizer, **options) as elastic:
            first = elastic.step
            for step in elastic.steps([torch.ones(2, 2048).cuda().bfloat16()] * 6):
                if pauses and elastic.step == 3:
                    (job_folder / "paused").touch()
                    wait_until((job_folder / "stopped").exists)
                for x in step:
                    model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return first, [each.detach().float().cpu().numpy() for each in model.parameters()]

    job_folder = job.folder
    team = job.start(lambda: work(0, pauses=True), 1)
    job.stop_once((job.folder / "paused").exists)
    assert isinstance(team[0].outcome(), ringfold.WorkerLostError)
    ((first, resumed),), ((_, alone),) = (job.run(lambda s=s: work(s), 1) for s in (1, 0))
    assert first == 3 and len(list(job.folder.glob("saved/frozen-*"))) == 1
    the_same([resumed, alone])
