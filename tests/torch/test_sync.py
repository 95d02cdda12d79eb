import jax
import numpy as np
import pytest

from ringfold import AttachError, MismatchError
from tests.support.cluster import TORCH

torch = pytest.importorskip("torch")
IMPORTS = TORCH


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


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(2)


def test_gradients_are_averaged_and_frameworks_share_a_group(team):
    def average(group):
        import ringfold.torch

        model = torch.nn.ParameterList(torch.ones(1) for _ in range(3))
        (model[0] * group.rank + (model[1] if group.rank else 0)).backward()
        model.append(torch.ones(2))
        model[3].grad = torch.tensor(2.0 * group.rank).expand(2)
        ringfold.torch.average_gradients(group, model)
        return [None if p.grad is None else p.grad.sum().item() for p in model]

    assert team.run(average) == [[0.5, 0.5, None, 2]] * 2
    team[0].start(lambda group: group.all_reduce([torch.ones(2)])[0].tolist())
    team[1].start(lambda group: group.all_reduce([jax.numpy.ones(2)])[0].tolist())
    assert team.results() == [[2, 2]] * 2


def test_gradients_and_moments_keep_their_parameters_memory_format(team):
    def train(group):
        import ringfold.torch

        def stepped(model, optimizer, average):
            model(torch.linspace(-1, 1, 150).reshape(2, 3, 5, 5)).square().sum().backward()
            average(model)
            optimizer.step()
            return model, optimizer

        def new(memory_format):
            torch.manual_seed(0)
            model = torch.nn.Conv2d(3, 4, 3).to(memory_format=memory_format)
            return model, torch.optim.AdamW(model.parameters(), fused=True)

        own = new(torch.channels_last if group.rank else torch.contiguous_format)
        alone = stepped(*stepped(*new(torch.contiguous_format), id), id)
        stepped(*own, id)
        if group.rank:
            own[1].state.clear()
        ringfold.torch.sync(group := group.split(0), *own)
        stepped(*own, lambda model: ringfold.torch.average_gradients(group, model))
        torch.testing.assert_close(own[0].weight, alone[0].weight)
        return own[0].weight.grad.stride() == own[0].weight.stride()

    assert team.run(train) == [True, True]


def test_sparse_gradients_and_state_stay_sparse(team):
    def train(group):
        import ringfold.torch

        table = torch.nn.Embedding(4, 1, sparse=True)
        optimizer = torch.optim.SGD(table.parameters(), momentum=0.5)
        if group.rank == 0:
            (table(torch.tensor([1, 3]))[:, 0] @ torch.tensor([1.0, 0.0])).backward()
            optimizer.step()
        ringfold.torch.sync(group.split(0), table, optimizer)
        ringfold.torch.average_gradients(group, table)
        gradient, momentum = table.weight.grad, optimizer.state[table.weight]["momentum_buffer"]
        return gradient.indices().tolist(), gradient.values().tolist(), momentum.is_sparse

    assert team.run(train) == [([[1, 3]], [[0.5], [0]], True)] * 2


def test_the_tensors_in_a_dict_are_filled_in_place(team):
    def fill(group):
        import ringfold.torch

        torch.manual_seed(group.rank)
        model, scale = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.rand(()))
        extras = {"nested": [{"scale": scale}], "history": torch.ones(2 - group.rank)}
        ringfold.torch.sync(group.split(0), model.state_dict(), extras)
        with pytest.raises(MismatchError, match=r"\['weight'\] = float32\[2, 3\]"):
            ringfold.torch.sync(group, torch.nn.Linear(2 + group.rank, 2).state_dict())
        return model.weight.tolist(), scale.item(), extras["history"].tolist()

    first, second = team.run(fill)
    assert first == second


def test_entries_that_share_memory_get_their_own_values_or_an_error():
    from ringfold.torch.training.filling import fill

    totals = dict.fromkeys(["loss", "count"], torch.zeros(())) | {"lists": [[]] * 2}
    fill(totals, {"loss": torch.tensor(3.0), "count": torch.tensor(9.0), "lists": [[1], [2]]}, "s")
    assert totals == {"loss": 3, "count": 9, "lists": [[1], [2]]}

    model, first, second, wider = (torch.nn.Linear(n, 1).state_dict() for n in (1, 1, 1, 2))
    before = model["weight"].clone()
    with pytest.raises(ValueError, match="shares its memory"):
        fill({"now": model, "best": model.copy()}, {"now": first, "best": second}, "s")
    with pytest.raises(ValueError, match=r"s\['model'\]\['weight'\] has another shape"):
        fill({"model": model}, {"model": wider}, "s")
    assert model["weight"] == before
    weight = model["weight"]
    fill({"now": model, "tied": weight.detach()}, {"now": first, "tied": first["weight"]}, "s")
    assert weight == first["weight"]


def test_replicas_of_sharded_models_meet_shard_by_shard(cluster, tmp_path):
    def train(group):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Partial

        import ringfold.torch

        replica, index = divmod(group.rank, 2)
        store = f"file://{tmp_path}/{replica}"
        torch.distributed.init_process_group("ringfold", store, rank=index, world_size=2)
        torch.manual_seed(replica)
        model, across = fully_shard(torch.nn.Linear(2, 3)), group.split(index)
        optimizer = torch.optim.Adam(model.parameters())
        if replica == 0:
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        with pytest.raises(MismatchError, match=r"Shard\(dim=0\) at 1 of 2"):
            ringfold.torch.sync(group, model)
        ringfold.torch.sync(across, model, optimizer)
        model(torch.full((2,), float(replica))).sum().backward()
        ringfold.torch.average_gradients(across, model)
        optimizer.step()
        mesh = model.weight.device_mesh
        norm = torch.nn.ParameterList([DTensor.from_local(torch.ones(1), mesh)])
        if replica == 0:
            norm[0].grad = DTensor.from_local(torch.full((1,), 2.0 + 2 * index), mesh, [Partial()])
        ringfold.torch.average_gradients(across, norm)
        assert norm[0].grad.full_tensor() == 3
        return model.weight.grad.full_tensor().tolist(), model.weight.full_tensor().tolist()

    first, *others = cluster.team(4).run(train)
    assert first[0] == [[0.5, 0.5]] * 3 and others == [first] * 3
