"""A torch job whose state records which samples each step used."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ringfold.torch
from ringfold.torch.training import buckets
from tests.support.jobs import assert_all_used, samples_in

SAMPLES, BATCH, EPOCHS = 43, 10, 4
STEPS = EPOCHS * 5
X = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
Y = (X[:, 0] > X[:, 1]).long()


class Samples(Dataset):
    def __init__(self, reach=lambda point: None):
        self.reach = reach

    def __len__(self):
        return SAMPLES

    def __getitem__(self, row):
        self.reach("loading")
        return row


class Model(nn.Module):
    """The probe's gradient is the mean of the samples' one-hot rows."""

    def __init__(self):
        super().__init__()
        layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)
        self.layers = nn.Sequential(*layers).double()
        self.probe = nn.Parameter(torch.zeros(SAMPLES, dtype=torch.float64))

    def forward(self, rows):
        return nn.functional.cross_entropy(self.layers(X[rows]), Y[rows]) + self.probe[rows].mean()


def parts(seed=0, shard=lambda model: model):
    torch.manual_seed(seed)
    model = shard(Model())
    optimizer = torch.optim.AdamW(model.layers.parameters(), 0.05)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)


def update(model, optimizer, scheduler, moves_on=True):
    nn.utils.clip_grad_norm_(model.layers.parameters(), 0.5)
    optimizer.step()
    if moves_on:
        scheduler.step()
    model.zero_grad()


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().numpy()


def train(reach=lambda elastic, point: None, stateful=None, processes=0, **options):
    buckets._BUCKET_BYTES = 100
    model, *_ = stateful = stateful or parts()
    record = {"used": []}
    model.layers[0].bias.register_hook(lambda _: reach(elastic, "between buckets"))
    dataset = Samples(lambda point: processes or reach(elastic, point))
    forked = {"num_workers": processes, "multiprocessing_context": "fork"} if processes else {}
    loader = DataLoader(dataset, BATCH, shuffle=True, **forked)
    with ringfold.torch.Elastic(*stateful, record, **options) as elastic:
        for rows in elastic.batches(loader, epochs=EPOCHS):
            reach(elastic, "forward")
            model(rows).backward()
            record["used"].append(samples_in(whole(model.probe.grad)).tolist())
            reach(elastic, "optimizer")
            update(*stateful)
        assert elastic.step == stateful[2].last_epoch == STEPS
    return list(map(whole, model.parameters())), record["used"]


def check(weights, batches):
    """Returns the steps' sizes, having checked that one process learns the same from them."""
    model, *_ = stateful = parts()
    for number, rows in enumerate(batches):
        model(torch.tensor(rows)).backward()
        update(*stateful, moves_on=number < STEPS - 1)  # Any further batch is of the last step.
    torch.testing.assert_close(list(map(torch.tensor, weights)), list(model.parameters()))
    assert_all_used(batches, SAMPLES, EPOCHS, BATCH)
    return list(map(len, batches))
