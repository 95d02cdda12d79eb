"""A small FSDP2 job. Release 0.2 ran it on 2 workers to write `checkpoints_v1/shards`."""

import torch
from torch import nn

import ringfold.torch

STEPS = 8
X = torch.linspace(-1, 1, 48 * 5, dtype=torch.float64).reshape(48, 5).sin()


def parts(shard=lambda model: model, seed=0):
    """No layer divides evenly, and the last leaves some workers an empty shard."""
    torch.manual_seed(seed)
    layers = nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1)
    model = shard(nn.Sequential(*layers).double())
    return model, torch.optim.AdamW(model.parameters(), 0.05, foreach=False)


def update(model, optimizer, rows):
    optimizer.zero_grad()
    (model(X[rows]) - X[rows, :1]).square().mean().backward()
    optimizer.step()


def train(stateful, checkpoints, before=lambda elastic: None):
    """Returns the step that it resumed at, and the weights."""
    with ringfold.torch.Elastic(*stateful, checkpoints=checkpoints) as elastic:
        first = elastic.step
        for rows in elastic.shares(len(X), 12, epochs=2, shuffle=False):
            before(elastic)
            update(*stateful, rows)
    weights = (getattr(each, "full_tensor", each.clone)() for each in stateful[0].parameters())
    return first, [each.detach() for each in weights]


def undisturbed():
    stateful = parts()
    for step in range(STEPS):
        update(*stateful, torch.arange(12) + step % 4 * 12)
    return list(stateful[0].parameters())
