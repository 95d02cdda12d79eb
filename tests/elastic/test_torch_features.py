"""What ordinary torch loops do. Each runs on three workers, and in one process for comparison."""

import contextlib

import pytest

import ringfold
from tests.support.cluster import TORCH
from tests.support.jobs import the_same

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks
nn, DataLoader = torch.nn, torch.utils.data.DataLoader
IMPORTS = TORCH

# The last batch has one sample, so two workers get stand-ins.
SAMPLES, BATCH = 22, 7


class Alone:
    """What the same script does without Ringfold."""

    step = 0
    no_sync = staticmethod(contextlib.nullcontext)

    def batches(self, loader, epochs):
        for self.step, batch in enumerate(each for _ in range(epochs) for each in loader):
            yield batch

    def weigh(self, n):
        pass


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(3, min_workers=1)


def compare(team, make, body, compress=None, **tolerances):
    """`body` takes the loop, the model, its optimizer, and a batch of numbers."""

    def train(group):
        from ringfold.torch.training import buckets

        buckets._BUCKET_BYTES = 64
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        loop = contextlib.nullcontext(Alone())
        if group is not None:
            stateful = [model.scaler] if hasattr(model, "scaler") else []
            loop = ringfold.torch.Elastic(
                model, optimizer, *stateful, group=group, compress=compress
            )
        with loop as elastic:
            for rows in elastic.batches(DataLoader(range(SAMPLES), BATCH), epochs=2):
                body(elastic, model, optimizer, rows)
        return {name: value.float().numpy() for name, value in model.state_dict().items()}

    ours = the_same(team.run(train))
    torch.testing.assert_close(ours, team[0].run(lambda _: train(None)), **tolerances)


def features(rows):
    return torch.stack([rows.sin(), rows.cos(), rows / 20], dim=1)


def mlp():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))


def plain(loss):
    def body(elastic, model, optimizer, rows):
        optimizer.zero_grad()
        loss(model, rows).backward()
        optimizer.step()

    return body


def squares(model, rows):
    return model(features(rows)).square().mean()


def test_accumulation(team):
    def body(elastic, model, optimizer, rows):
        is_last = model.batches % 3 == 2  # The last two batches are left over.
        model.batches += 1
        with contextlib.nullcontext() if is_last else elastic.no_sync():
            squares(model, rows).backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        assert isinstance(elastic, Alone) or elastic.step == (model.batches - 1) // 3

    def make():
        (model := mlp()).batches = 0
        return model

    compare(team, make, body)


def test_a_mean_over_tokens(team):
    def body(elastic, model, optimizer, rows):
        tokens = rows.repeat_interleave(rows % 4 * (rows > 2))  # One share has none.
        optimizer.zero_grad()
        elastic.weigh(len(tokens))
        squares(model, tokens).backward()
        optimizer.step()

    compare(team, mlp, body)


def test_tied_unused_and_rarely_used_parameters(team):
    def make():
        model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("a", "rare", "b", "never")})
        model["b"].weight = model["a"].weight
        return model

    def body(elastic, model, optimizer, rows):
        def loss(model, rows):
            x = model["b"](model["a"](features(rows)).tanh())
            rare = model["rare"](x[rows == 12]).sum() if 12 in rows else 0
            return x.square().mean() + rare / len(rows)

        plain(loss)(elastic, model, optimizer, rows)
        assert model["never"].weight.grad is None
        assert (model["rare"].weight.grad is None) == (elastic.step % 4 != 1)

    compare(team, make, body)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_activation_checkpointing_of_a_layer_that_is_used_twice(team, is_reentrant):
    def loss(model, rows):
        x = features(rows).requires_grad_()
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=is_reentrant)
        return x.square().mean()

    compare(team, mlp, plain(loss))


def test_two_backward_passes_a_penalty_and_thawing(team):
    def make():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    def body(elastic, model, optimizer, rows):
        model[0].requires_grad_(elastic.step >= 3)
        optimizer.zero_grad()
        output = model(x := features(rows).requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        output.square().mean().backward(retain_graph=True)
        slope.square().mean().backward()
        optimizer.step()

    compare(team, make, body)


def test_gradients_keep_their_layout_their_sparsity_and_their_memory(team):
    def make():
        model = nn.ModuleList([nn.Embedding(SAMPLES, 12, sparse=True), nn.Conv2d(3, 2, 2)])
        model.flat = torch.zeros(2)
        return model.to(memory_format=torch.channels_last)

    def body(elastic, model, optimizer, rows):
        table, convolution = model
        optimizer.zero_grad()
        convolution.bias.grad = model.flat.zero_()[:]
        convolution(table(rows).view(-1, 3, 2, 2)).square().mean().backward()
        assert convolution.weight.grad.stride() == convolution.weight.stride()
        assert torch.equal(model.flat, convolution.bias.grad)
        first = elastic.step % 4 * BATCH
        assert table.weight.grad.coalesce().indices().tolist() == [
            list(range(SAMPLES)[first:][:BATCH])
        ]
        optimizer.step()

    compare(team, make, body)


def test_autocast_with_a_scaler(team):
    def make():
        model = mlp()
        model.scaler = torch.amp.GradScaler("cpu", 4)
        return model

    def body(elastic, model, optimizer, rows):
        scaler = model.scaler
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(features(rows)).float().square().mean()
        scaler.scale(loss * (torch.inf if 12 in rows else 1)).backward()  # All must skip this step.
        scaler.step(optimizer)
        scaler.update()

    compare(team, make, body, atol=0.01, rtol=0)


def test_compressed_gradients(team):
    compare(team, mlp, plain(squares), compress="int8", atol=0.01, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model(team, backend):
    compare(team, lambda: torch.compile(mlp(), backend=backend), plain(squares))


def test_batch_norm_has_rank_0s_statistics_and_never_a_share_of_one(team):
    def train(group):
        torch.manual_seed(0)
        model, alone = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        with ringfold.torch.Elastic(model, group=group) as elastic:
            for rows in elastic.batches(DataLoader(range(12), 7)):
                model(features(rows)).sum().backward()
                alone(features(torch.arange(3) + 7 * elastic.step))
                assert torch.equal(model.running_mean, alone.running_mean)
                model(features(rows))  # This too is aligned, before the next step.
                alone(features(torch.arange(3) + 7 * elastic.step))
        return torch.equal(model.running_var, alone.running_var), int(model.num_batches_tracked)

    assert team.run(train) == [(True, 4)] * 3


def test_a_worker_loads_only_its_share(team):
    class Noting(list):
        def __getitem__(self, row):
            self.append(row)
            return row

        def __len__(self):
            return SAMPLES

    def load(group):
        torch.manual_seed(group.rank)
        loader = DataLoader(data := Noting(), 6, shuffle=True, drop_last=True, collate_fn=tuple)
        with ringfold.torch.Elastic(nn.Linear(1, 1), group=group) as elastic:
            shares = list(elastic.batches(loader, epochs=2))
        assert sum(shares, ()) == tuple(data.copy())
        return shares

    batches = [sum(shares, ()) for shares in zip(*team.run(load), strict=True)]
    first, second = sum(batches[:3], ()), sum(batches[3:], ())
    assert len(set(first)) == len(set(second)) == len(second) == 18 and first != second


def test_what_would_make_the_workers_diverge_is_an_error(team):
    def attempt(group):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ringfold.torch.Elastic(model, optimizer, group=group) as elastic:
            with pytest.raises(ringfold.MismatchError, match="learning rates differ in step 0"):
                for _ in elastic.shares(2, 1):
                    optimizer.param_groups[0]["lr"] = group.rank
            model[2] = nn.Linear(8, 1)
            with pytest.raises(ValueError, match="weight was made after the Elastic"):
                next(elastic.shares(2, 1))

    team.run(attempt)


def test_what_cannot_be_shared_out_gets_an_error_that_says_why(team):
    class Stream(torch.utils.data.IterableDataset):
        __iter__ = iter

    def attempt(group):
        data = range(4)
        refused = {
            "IterableDataset": DataLoader(Stream()),
            "batch_size=None": DataLoader(data, None),
            "DistributedSampler": DataLoader(
                data, sampler=torch.utils.data.DistributedSampler(data, 2, 0)
            ),
            "not list": [],
            "must give integers": DataLoader({"a": 1}, sampler=["a"]),
        }
        with ringfold.torch.Elastic(nn.Linear(1, 1), group=group) as elastic:
            for cause, loader in refused.items():
                with pytest.raises(TypeError, match=cause):
                    next(elastic.batches(loader))
        with pytest.raises(ValueError, match="weight is lazy"):
            ringfold.torch.Elastic(nn.LazyLinear(1), group=group)
        with pytest.raises(TypeError, match="int cannot be changed in place"):
            ringfold.torch.Elastic(nn.Linear(1, 1), 3, group=group)

    team.run(attempt)
