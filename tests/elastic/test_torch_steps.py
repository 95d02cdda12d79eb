"""`steps` for torch, on real workers."""

import random
import time

import numpy as np
import pytest

import ringfold
from tests.support.cluster import TORCH, Team
from tests.support.jobs import admit, die, me, preempt, the_same

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks
nn, data = torch.nn, torch.utils.data
IMPORTS = TORCH

SAMPLES, BATCH, EPOCHS, STEPS = 43, 10, 3, 9  # Two batches to a step.
X = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = (X[:, 0] > X[:, 1]).long()


class Augmented(data.Dataset):
    def __init__(self, noise, reach=lambda: None):
        self.noise, self.reach = noise, reach

    def __len__(self):
        return SAMPLES

    def __getitem__(self, row):
        self.reach()
        return X[row] + self.noise * (torch.randn(4) + np.random.rand() + random.random()), Y[row]


class Streamed(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        rows = range(SAMPLES)[info.id :: info.num_workers] if info else range(SAMPLES)
        return map(Augmented(0.1).__getitem__, random.sample(rows, len(rows)))


def parts(dropout, shard=lambda model: model):
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 2)
    model = shard(nn.Sequential(*layers).double())
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, STEPS)


def update(model, optimizer, scheduler):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def weights_of(model):
    whole = (getattr(each, "full_tensor", each.detach)() for each in model.parameters())
    return [each.detach().cpu().numpy() for each in whole]


def train(reach=lambda elastic, point: None, stateful=None, loader=None, micro_batch=3, **options):
    from ringfold.torch.training import buckets

    buckets._BUCKET_BYTES = 100
    model, *_ = stateful = stateful or parts(0.3)
    model[0].bias.register_hook(lambda _: reach(elastic, "between buckets"))
    device = model[0].bias.device
    if loader is None:
        loader = data.DataLoader(Augmented(0.1, lambda: reach(elastic, "loading")), BATCH, True)
    with ringfold.torch.Elastic(*stateful, record := {"losses": []}, **options) as elastic:
        for _ in elastic.epochs(EPOCHS):
            for step in elastic.steps(loader, micro_batch=micro_batch, accumulate=2):
                reach(elastic, "before")
                for x, y in step:
                    x, y = x.to(device), y.to(device)
                    (loss := nn.functional.cross_entropy(model(x), y)).backward()
                    step.add(loss)
                    reach(elastic, "after backward")
                record["losses"].append(step.mean().item())
                reach(elastic, "averaged")
                update(*stateful)
                reach(elastic, "updated")
    return weights_of(model), record["losses"]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


@pytest.fixture(scope="module")
def undisturbed(lasting_cluster):
    return lasting_cluster.worker().run(lambda _: train())


@pytest.mark.parametrize(("workers", "micro_batch"), [(1, None), (2, 3), (3, None), (5, 7)])
def test_without_randomness_it_is_plain_torch_on_whole_steps(job, workers, micro_batch):
    def plain(_):
        stateful, losses = parts(0), []
        for x, y in [*data.DataLoader(Augmented(0), 2 * BATCH)] * EPOCHS:
            (loss := nn.functional.cross_entropy(stateful[0](x), y)).backward()
            losses.append(loss.item())
            update(*stateful)
        return weights_of(stateful[0]), losses

    def work():
        loader = data.DataLoader(Augmented(0), BATCH)
        return train(stateful=parts(0), loader=loader, micro_batch=micro_batch)

    assert_close(the_same(job.run(work, workers)), job.cluster.worker().run(plain))


POINTS = "before", "loading", "between buckets", "after backward", "averaged", "updated"


@pytest.mark.parametrize("point", POINTS)
def test_with_dropout_and_augmentation_kills_and_a_join_change_nothing(job, undisturbed, point):
    def reach(elastic, now):
        kills = {("w1", 1), ("w3", 1), ("w2", 3), ("w0", STEPS - 1)}
        if now == point and (me(), elastic.step) in kills:
            time.sleep(0.1)  # The buckets that it has sent can finish.
            die()
        if (elastic.step, now) == (4, "before"):
            admit(elastic, "late")

    team = job.start(lambda: train(reach), 5)
    survivors = Team([team[4], job.joiner(lambda: train(reach), "late")])
    assert_close(the_same(survivors.results()), undisturbed)
    assert [worker.process.join() or worker.process.exitcode for worker in team[:4]] == [-9] * 4


@pytest.mark.parametrize(
    ("dataset", "processes"), [(lambda: Augmented(0.1), 2), (Streamed, 0), (Streamed, 2)]
)
def test_a_loaders_processes_and_a_stream_outlive_a_kill_a_join_and_a_resume(
    job, dataset, processes
):
    def disturb(elastic, point):
        if (me(), elastic.step, point) == ("w0", 1, "after backward"):
            die()
        if (elastic.step, point) == (3, "before"):
            admit(elastic, "late")
        if (elastic.step, point) == (6, "before"):
            preempt()

    def work(reach=lambda *_: None, **options):
        forked = {"num_workers": processes, "multiprocessing_context": "fork"} if processes else {}
        return train(reach, loader=data.DataLoader(dataset(), BATCH, **forked), **options)

    (alone,) = job.run(work, 1)
    saved = {"checkpoints": job.folder / "saved"}
    team = Team([job.start(lambda: work(disturb, **saved), 2)[1]])
    team.append(job.joiner(lambda: work(disturb, **saved), "late"))
    assert [error.code for error in team.outcomes()] == [143] * 2
    assert_close(the_same(job.run(lambda: work(**saved), 3)), alone)


def test_fsdp_replicas_end_as_one_unsharded_worker_does(job, undisturbed):
    from tests.elastic.test_replicas import in_a_replica, replicas

    def reach(elastic, point):
        if (me(), elastic.step, point) == ("r0-1", 1, "after backward"):
            die()
        if (elastic.step, point) == (4, "before"):
            admit(elastic, "r2-0", "r2-1")

    def work():
        from torch.distributed.fsdp import fully_shard

        in_a_replica()
        return train(reach, parts(0.3, lambda model: fully_shard(model[3]) and fully_shard(model)))

    _, kept, late = replicas(job, work, 2, 1)
    assert_close(the_same(Team(kept + late).results()), undisturbed)


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(3, min_workers=1)


class Whole:
    """A step, as one process takes it."""

    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        yield self._rows

    def add(self, x):
        self._added = x

    def mean(self):
        return self._added.detach()


def compare(team, make, body, optimizer=lambda p: torch.optim.SGD(p, 0.1, 0.5)):
    """`body` takes `weigh`, the step, the model and its optimizer. The last batch leaves spares."""

    def run(group):
        from ringfold.torch.training import buckets

        buckets._BUCKET_BYTES = 64
        torch.manual_seed(0)
        model = make().double()
        stateful, loader = (model, optimizer(model.parameters())), data.DataLoader(range(31), 10)
        if group is None:
            for rows in [*loader] * 2:
                body(lambda n: None, Whole(rows), *stateful)
        else:
            with ringfold.torch.Elastic(*stateful, group=group) as elastic:
                for step in elastic.steps(loader, micro_batch=2, epochs=2):
                    body(elastic.weigh, step, *stateful)
        return weights_of(model)

    assert_close(the_same(team.run(run)), team[0].run(lambda _: run(None)))


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def test_a_mean_over_tokens_with_two_backward_passes_and_gradients_that_keep_their_memory(team):
    def body(weigh, step, model, optimizer):
        memory = model[0].bias.grad
        for rows in step:
            tokens = rows.repeat_interleave(rows % 4 * (rows > 2))  # One micro-batch has none.
            weigh(len(tokens))
            model(X[tokens]).square().mean().backward()
            model(X[tokens]).sin().mean().backward()
        assert memory is None or model[0].bias.grad is memory
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    compare(team, mlp, body)


def test_a_step_may_be_gone_over_twice_and_gradients_that_are_left_add_up(team):
    def body(weigh, step, model, optimizer):
        optimizer.zero_grad()
        for power in (2, 4):
            for rows in step:
                model(X[rows]).pow(power).mean().backward()
            optimizer.step()

    compare(team, mlp, body)


def test_a_line_search(team):
    def body(weigh, step, model, optimizer):
        def closure():
            optimizer.zero_grad()
            for rows in step:
                (loss := (model(X[rows]) - X[rows].sin()).square().mean()).backward()
                step.add(loss)
            return step.mean()

        optimizer.step(closure)

    compare(team, mlp, body, lambda p: torch.optim.LBFGS(p, 1, 2, line_search_fn="strong_wolfe"))


def test_sparse_rarely_used_and_checkpointed_parameters(team):
    def make():
        return nn.ModuleList([nn.Embedding(31, 4, sparse=True), nn.Linear(4, 1), mlp()])

    def body(weigh, step, model, optimizer):
        table, rare, layers = model
        for rows in step:
            x = torch.utils.checkpoint.checkpoint(layers, table(rows), use_reentrant=True)
            extra = rare(x[rows == 17]).sum() / len(rows) if 17 in rows else 0
            (x.square().mean() + extra).backward()
        assert table.weight.grad.is_sparse
        optimizer.step()
        optimizer.zero_grad()

    compare(team, make, body)


def test_buckets_go_during_the_last_backward_pass(team):
    def run(group):
        from ringfold.torch.training import buckets

        buckets._BUCKET_BYTES = 64
        model, sent = mlp(), []
        with ringfold.torch.Elastic(model, group=group) as elastic:
            model[0].bias.register_hook(lambda _: sent.append(len(elastic._gradients._sent)))
            for step in elastic.steps([torch.ones(4)] * 6, accumulate=6):
                for x in step:
                    model(x).sum().backward()
        return sent

    assert team.run(run) == [[0, 1]] * 3


def test_a_spare_can_step_a_scaler_and_takes_the_statistics_of_a_worker_that_computed(job):
    def work():
        model, scaler = nn.BatchNorm1d(4), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ringfold.torch.Elastic(model, optimizer, scaler) as elastic:
            for step in elastic.steps([X.float()] * 3):
                for x in step:
                    scaler.scale(model(x).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if me() == "w0":
                    elastic._driver.boundary.meter.cost = 9  # As if it had been found slow.
        return int(model.num_batches_tracked), model.weight.tolist()

    assert the_same(job.run(work, 2))[0] == 3


def test_what_would_spoil_the_sums_is_an_error(team):
    def attempt(group):
        def by_hand():
            model[0].bias.grad = torch.ones(8)

        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for mistake, message in (
            (optimizer.zero_grad, "was changed inside the loop"),
            (by_hand, "0.bias was changed inside the loop"),
            (lambda: nn.utils.clip_grad_norm_(model.parameters(), 1), "was changed inside"),
            (optimizer.step, "SGD has stepped with gradients that were not averaged"),
        ):
            with (
                pytest.raises(RuntimeError, match=message),
                ringfold.torch.Elastic(model, optimizer, group=group) as elastic,
            ):
                for step in elastic.steps([torch.ones(4)] * 3, accumulate=3):
                    for x in step:
                        model(x).sum().backward()
                        mistake()

    team.run(attempt)


class Meter:
    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def test_a_tally_that_would_cover_only_one_workers_samples_is_refused(team):
    def attempt(group):
        model, record, counts, meter = mlp(), {"seen": 0}, torch.zeros(2), Meter()
        for tally, name in (
            (lambda: record.update(seen=record["seen"] + 1), r"stateful\[1\]\['seen'\]"),
            (lambda: record.update(last=1), r"stateful\[1\]\['last'\]"),
            (lambda: counts.add_(1), r"stateful\[2\]"),
            (lambda: setattr(meter, "total", meter.total + 1), r"stateful\[3\]\['total'\]"),
        ):
            with (
                pytest.raises(RuntimeError, match=f"{name} was changed inside .* step.add"),
                ringfold.torch.Elastic(model, record, counts, meter, group=group) as elastic,
            ):
                for step in elastic.steps([torch.ones(4)] * 3, accumulate=3):
                    for _ in step:
                        tally()

    team.run(attempt)


def test_map_shares_out_a_loader_and_a_backward_pass_inside_it_stays_local(team):
    def run(group):
        def evaluate(rows):
            model(X[rows].float()).sum().backward()
            calls.append(rows)
            return rows * 2

        model, calls = mlp(), []
        with ringfold.torch.Elastic(model, group=group) as elastic:
            for _ in elastic.shares(1, 1):
                results = elastic.map(evaluate, data.DataLoader(range(23), 4))
                model.zero_grad()
        return len(calls), torch.cat(results).tolist()

    assert team.run(run) == [(2, list(range(0, 46, 2)))] * 3
