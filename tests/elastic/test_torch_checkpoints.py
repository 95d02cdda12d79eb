"""What torch adds to checkpoints: writes through `.data`, frozen layers, and loading in place."""

import pytest

from ringfold import WorkerLostError
from ringfold.elastic import last_step
from tests.support.cluster import TORCH, wait_until
from tests.support.jobs import assert_failed, await_checkpoint, folder, me, the_same

torch = pytest.importorskip("torch")

IMPORTS = TORCH
pytestmark = pytest.mark.frameworks

EARLY_CHANGES = {
    "in place": lambda model, optimizer, counts: model[0].weight.detach().mul_(0.9),
    "through data": lambda model, optimizer, counts: model[0].weight.data.mul_(0.9),
    "new data": lambda model, *_: setattr(model[0].weight, "data", model[0].weight.data * 0.9),
    "a counter": lambda model, optimizer, counts: counts.update(n=counts["n"] + 1),
    "the learning rate": lambda _, optimizer, __: (g := optimizer.param_groups[0]).update(
        lr=g["lr"] * 0.9
    ),
    "only buffers": lambda *_: None,
}


@pytest.mark.parametrize("change", EARLY_CHANGES)
def test_a_stop_saves_the_state_itself_only_if_the_step_has_left_it_whole(job, change):
    def work(place, pauses=False):
        import ringfold.torch

        last_step._COPIED_BYTES_A_SECOND = 1e-9  # As for a large model, no copy is at hand.
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).double()
        stateful = model, torch.optim.SGD(model.parameters(), 0.1, 0.9), {"n": 0}
        with ringfold.torch.Elastic(*stateful, checkpoints=folder() / place) as elastic:
            first = elastic.step
            for step in elastic.steps(torch.randn(6, 4, 2, dtype=torch.float64).unbind()):
                EARLY_CHANGES[change](*stateful)
                for x in step:
                    loss = model(x).sin().mean()
                    if pauses and elastic.step == 3:
                        (folder() / me()).touch()
                        wait_until((folder() / "stopped").exists)
                    loss.backward()
                stateful[1].step()
                stateful[1].zero_grad()
        return first, ({k: v.numpy() for k, v in model.state_dict().items()}, stateful[2])

    team = job.start(lambda: work("saved", pauses=True), 1)
    job.stop_once((job.folder / "w0").exists)
    assert_failed(team.outcomes(), WorkerLostError, "an operator stopped the run")
    ((first, resumed),), ((_, fresh),) = (job.run(lambda p=p: work(p), 1) for p in ("saved", "new"))
    assert first == (3 if change in ("the learning rate", "only buffers") else 0)
    the_same([resumed, fresh])


def test_a_first_checkpoint_that_was_cut_short_leaves_the_scripts_weights_alone(job):
    def work(steps):
        import ringfold.torch

        model = torch.nn.Linear(64, 64)
        torch.nn.init.constant_(model.weight, steps)
        with ringfold.torch.Elastic(model, checkpoints=folder() / "saved") as elastic:
            first = elastic.step
            list(elastic.shares(steps, 1))
        return first, model.weight.unique().tolist()

    job.run(lambda: work(1), 1)
    (file,) = job.folder.glob("saved/step-*")
    file.write_bytes(file.read_bytes().replace(b"\0\0\x80\x3f" * 64, bytes(256), 1))
    file.with_name(f".writing-{file.name}").touch()  # As after a loss of power.
    assert job.run(lambda: work(2), 1) == [(0, [2])]


def test_a_frozen_base_is_written_once_but_not_a_table_that_changes_late(job):
    def work(seed, epochs):
        import ringfold.torch

        torch.manual_seed(seed)
        base, table = (torch.nn.Linear(1024, 1100).requires_grad_(False) for _ in range(2))
        model = torch.nn.ModuleDict({"base": base, "table": table, "head": torch.nn.Linear(1, 1)})
        optimizer, address = torch.optim.AdamW(model.head.parameters()), base.weight.data_ptr()
        options = {"checkpoints": folder() / "saved", "checkpoint_every": 0}
        with ringfold.torch.Elastic(model, optimizer, **options) as elastic:
            for _ in elastic.shares(8, 2, epochs=epochs):
                await_checkpoint(elastic)
                model.head(torch.ones(1)).sum().backward()
                optimizer.step()
                if elastic.step == 5:
                    table.weight.data[7, 11] = 5
        assert base.weight.data_ptr() == address
        return {name: tensor.numpy() for name, tensor in model.state_dict().items()}

    job.run(lambda: work(0, 1), 2)
    trained = the_same(job.run(lambda: work(0, 2), 2))
    assert trained["table.weight"][7, 11] == 5
    the_same([trained, *job.run(lambda: work(1, 2), 2)])

    from safetensors.torch import load_file

    newest = load_file(max((job.folder / "saved").glob("step-*")))
    assert {"table.weight", "head.weight"} <= newest.keys() and "base.weight" not in newest
