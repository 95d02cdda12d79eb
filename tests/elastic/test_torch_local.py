"""Local steps for torch, on real workers."""

import numpy as np
import pytest

import ringfold
from ringfold import Local
from tests.elastic.test_replicas import in_a_replica, replicas
from tests.support.cluster import TORCH, Team
from tests.support.commands import needs
from tests.support.jobs import (
    assert_killed,
    await_checkpoint,
    die,
    folder,
    me,
    the_same,
    through_faults,
)

pytestmark = [pytest.mark.frameworks, needs("torch")]
IMPORTS = TORCH

SAMPLES, NAMES = 43, ["w0", "w1", "w2", "late"]


def train(disturb=lambda elastic: None, shard=lambda model: model, kind="SGD", **options):
    """It weighs its micro-batches, thaws a layer in mid-loop, and has a moving average."""
    import torch

    from tests.elastic.classifier import Model, whole

    torch.manual_seed(0)
    model = shard(Model())
    model.layers[0].requires_grad_(False)
    optimizer = getattr(torch.optim, kind)(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    average, thaws = torch.zeros(3), type(model) is Model
    with ringfold.torch.Elastic(model, optimizer, scheduler, average, **options) as elastic:
        for _ in elastic.epochs(3):
            for step in elastic.steps(ringfold.Indices(SAMPLES, 10), micro_batch=3):
                disturb(elastic)
                model.layers[0].requires_grad_(thaws and elastic.step > 1)
                for rows in step:
                    elastic.weigh(1 + rows.sum())
                    (loss := model(torch.from_numpy(rows))).backward()
                    step.add(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                average.lerp_(step.mean().float(), 0.1)
        assert elastic.step == scheduler.last_epoch == 15
    return list(map(whole, model.parameters())), average.numpy()


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, 0, 1e-9)


AS_AVERAGING = Local(1, lr=1, momentum=0, delay=0)


def test_merging_every_step_without_an_outer_optimizer_is_averaging(job):
    found = job.run(lambda: (train(local=AS_AVERAGING), train()), 3)
    (merged, _), (averaged, _) = the_same(found)
    assert_close(merged, averaged)


@pytest.mark.parametrize("site", [None, "one"])
def test_it_learns_through_a_kill_a_join_and_a_resume(job, site):
    def work(disturb, **options):
        local = Local(3, fragments=3, site=site if me() != "w2" else None)
        return train(disturb, kind="AdamW", local=local, compress="int4", **options)

    _, average = through_faults(job, work, stop=8)
    assert 0 < average[0] < 0.5


@pytest.mark.parametrize("ends_at_zero", [False, True])
def test_a_lost_workers_gradients_count_only_where_they_are_owed(job, ends_at_zero):
    def work():
        import torch

        marks = torch.nn.Parameter(torch.zeros(SAMPLES, SAMPLES, len(NAMES)))
        table = torch.nn.Embedding(SAMPLES * len(NAMES), 200, sparse=True)
        model = torch.nn.ParameterList([marks, table.requires_grad_(True)])
        torch.nn.init.zeros_(table.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 1, 5, cycle_momentum=False, final_div_factor=1
        )
        if ends_at_zero:
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 5 - step)
        loader = torch.utils.data.DataLoader(range(SAMPLES), 10, shuffle=True)
        local, own = Local(3, lr=1, momentum=0, fragments=3), NAMES.index(me())
        with ringfold.torch.Elastic(model, optimizer, scheduler, local=local) as elastic:
            for step in elastic.steps(loader, micro_batch=2):
                for rows in step:
                    (-marks[:, rows, own].sum() - table(rows * len(NAMES) + own).sum()).backward()
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                assert "step" not in scheduler.state_dict()
                if (me(), elastic.step) in {("w0", 2), ("w1", 4)}:
                    elastic._driver.communicator.script_calls()
                    die()
            assert elastic.step == scheduler.last_epoch == 5
        by_row = table.weight.T.reshape(200, SAMPLES, -1)
        return (torch.cat([marks, by_row]) > 1e-5).numpy()

    *victims, survivor = job.start(work, 3)
    marks = survivor.result()
    assert_killed(*victims)
    assert (marks.sum(axis=2) == 1).all()
    assert (marks[..., 0].any(axis=0) & ~marks[..., 0].all(axis=0)).any()


def test_a_frozen_average_inside_the_model_follows_rank_0_and_a_late_thaw_is_merged(job):
    def work():
        import torch

        torch.manual_seed(0)
        layers = {name: torch.nn.Linear(2, 2) for name in ("first", "last", "average")}
        model, x = torch.nn.ModuleDict(layers).requires_grad_(False), torch.randn(32, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        before = model.last.requires_grad_(True).weight.tolist(), model.first.weight.tolist()
        with ringfold.torch.Elastic(model, optimizer, local=Local(2, fragments=2)) as elastic:
            for step in elastic.steps(ringfold.Indices(32, 4)):
                for rows in step:
                    model.last(model.first(x[rows])).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                model.average.weight.lerp_(model.last.weight.detach(), 0.5)
                model.first.requires_grad_(elastic.step >= 3)
        assert model.last.weight.tolist() != before[0] and model.first.weight.tolist() != before[1]
        return [each.tolist() for each in model.parameters()]

    the_same(job.run(work, 2))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_periodic_checkpoint_leaves_each_workers_own_steps_alone(job, is_frozen):
    """What is saved with the parameters differs between the workers."""

    def work():
        import torch

        model = torch.nn.ParameterDict({"marks": torch.zeros(40), "base": torch.ones(3)})
        model.base.requires_grad_(not is_frozen)
        optimizer, record = torch.optim.SGD(model.parameters(), 1), {"marks": model.marks}
        options = {"local": Local(lr=1, momentum=0), "checkpoints": folder(), "checkpoint_every": 0}
        others = optimizer, torch.optim.swa_utils.AveragedModel(model), record
        with ringfold.torch.Elastic(model, *others, **options) as elastic:
            for step in elastic.steps(ringfold.Indices(40, 4), micro_batch=2):
                await_checkpoint(elastic)
                for rows in step:
                    (-4 * model.marks[rows].mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
                others[1].update_parameters(model)
                record["last"] = me(), elastic.step
        return model.marks.tolist()

    assert job.run(work, 2) == [pytest.approx([1] * 40)] * 2


def test_fsdp_averages_within_each_replica_and_their_shards_merge(job):
    def work():
        from torch.distributed.fsdp import fully_shard

        def disturb(elastic):
            if (me(), elastic.step) == ("r0-1", 7):
                die()

        in_a_replica()
        merged, averaged = (train(shard=fully_shard, local=x)[0] for x in (AS_AVERAGING, None))
        assert_close(merged, averaged)
        saved = folder() / "saved"
        return train(disturb, fully_shard, local=Local(3, fragments=3), checkpoints=saved)[0]

    lost, kept = replicas(job, work, 2)
    weights = the_same(Team(kept).results())
    assert_killed(lost[1])
    options = {"local": Local(3), "checkpoints": job.folder / "saved"}
    assert_close(job.run(lambda: train(**options)[0], 1)[0], weights)
