"""What a torch script does round its loop, in an item of `epochs`."""

import numpy as np
import pytest

import ringfold
from tests.support.cluster import TORCH, Team
from tests.support.jobs import admit, preempt

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks
IMPORTS = TORCH


def loader(samples, batch_size):
    data = torch.linspace(-1, 1, 2 * samples, dtype=torch.float64).view(-1, 2)
    return torch.utils.data.DataLoader(data, batch_size)


def fine_tune(reach=lambda elastic: None, *, attacks=False, **options):
    """Trains the head, and from the second epoch on the body too."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)).double()
    body, head = model
    body.requires_grad_(False)
    optimizer = torch.optim.SGD(head.parameters(), lr=0.01, momentum=0.9)
    with ringfold.torch.Elastic(model, optimizer, **options) as elastic:
        for epoch in elastic.epochs(3):
            if epoch == 1:
                body.requires_grad_(True)
                optimizer.add_param_group({"params": body.parameters()})
            for step in elastic.steps(loader(32, 8), micro_batch=4):
                reach(elastic)
                for x in step:
                    model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            if attacks:
                elastic.map(lambda x: model(x).sum().backward() or 0, loader(32, 8))
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def test_a_group_is_added_once_and_a_backward_pass_in_map_leaves_no_trace(job):
    (alone,) = job.run(fine_tune, 1)
    founders = job.start(lambda: fine_tune(lambda e: e.step == 5 and admit(e, "late")), 1)
    results = Team([*founders, job.joiner(fine_tune, "late")]).results()
    saved = job.folder / "saved"
    job.start(
        lambda: fine_tune(lambda e: e.step == 5 and preempt(), checkpoints=saved), 1
    ).outcomes()
    results += job.run(lambda: fine_tune(attacks=True, checkpoints=saved), 2)
    np.testing.assert_allclose(results, [alone] * 4, rtol=1e-12)


def test_batch_norm_gets_no_piece_of_one_sample_and_a_pytree_may_use_a_loader(job):
    def sizes():
        group = ringfold.attach()

        def seen_by(elastic):
            with elastic:
                own = [len(x) for step in elastic.steps(loader(9, 9), micro_batch=8) for x in step]
            return sorted(size for each in group.all_gather_object(own) for size in each)

        normed = ringfold.torch.Elastic(torch.nn.BatchNorm1d(2), group=group)
        return seen_by(normed), seen_by(ringfold.Elastic(np.zeros(1), group=group))

    assert all(each == ([2, 7], [1, 8]) for each in job.run(sizes, 2))
