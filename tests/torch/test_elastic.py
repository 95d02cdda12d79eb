import jax
import numpy as np
import pytest

from ringfold import AttachError

torch = pytest.importorskip("torch")


def parts(seed, width=3):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    return model, optimizer, schedule, {"step": 0}


def shown(stateful):
    torch.set_printoptions(precision=10)
    return [repr(each if isinstance(each, dict) else each.state_dict()) for each in stateful]


def test_a_joiner_receives_state_that_it_has_yet_to_create_and_a_misfit_is_refused(cluster):
    def veteran(group):
        import ringfold.torch

        model, optimizer, schedule, progress = stateful = parts(0)
        model.register_buffer("lazy", torch.ones(2, dtype=torch.bfloat16))
        model(torch.randn(4, 2)).square().sum().backward()
        optimizer.step()
        schedule.step()
        progress.update(step=1, best=np.float32(0.5), history=[(1, None)])
        while group.size == 1:
            ringfold.torch.sync(group, *stateful)
        return shown(stateful)

    def joiner(group, width):
        import ringfold.torch

        ringfold.torch.sync(group, *(stateful := parts(1, width)))
        return shown(stateful)

    team = cluster.team(1, min_workers=1).start(veteran)
    late = cluster.attach(job=team.job, min_workers=1)
    late.result()
    error = late.start(joiner, 4).outcome()
    assert isinstance(error, AttachError) and "stateful[0].0.weight = float32[4, 2]" in str(error)
    late.start_attach(cluster.coordinator.address, job=team.job, min_workers=1).result()
    received = late.run(joiner, 3)
    assert received == team[0].result() and "exp_avg_sq" in received[1]


def test_gradients_are_averaged_and_frameworks_share_a_group(cluster):
    def average(group):
        import ringfold.torch

        model = torch.nn.ParameterList(torch.ones(1) for _ in range(3))
        (model[0] * group.rank + (model[1] if group.rank else 0)).backward()
        ringfold.torch.average_gradients(group, model)
        return [None if p.grad is None else p.grad.item() for p in model]

    team = cluster.team(2)
    assert team.run(average) == [[0.5, 0.5, None]] * 2
    team[0].start(lambda group: group.all_reduce([torch.ones(2)])[0].tolist())
    team[1].start(lambda group: group.all_reduce([jax.numpy.ones(2)])[0].tolist())
    assert team.results() == [[2, 2]] * 2
