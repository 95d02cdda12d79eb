"""A torch job's state is whole and exact, or else the job is refused by name."""

import contextlib

import pytest

import ringfold
from ringfold import MismatchError
from tests.support.cluster import TORCH, Team
from tests.support.jobs import admit, die, folder, me, preempt, the_same

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks
nn, DataLoader = torch.nn, torch.utils.data.DataLoader
IMPORTS = TORCH


class WideMoments(torch.optim.Optimizer):
    """As Adafactor does, it keeps float32 moments for parameters of any dtype."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("moment", torch.zeros(parameter.shape))
            parameter -= moment.lerp_(parameter.grad.float(), 0.013).to(parameter.dtype)


class Awkward(nn.Linear):
    """It has a random buffer outside its state dict, and saves a key that it cannot load."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("projection", torch.randn(4, 4), persistent=False)
        self.register_buffer("positions", torch.arange(4).expand(2, 4), persistent=False)
        self.register_buffer("cache", torch.zeros(len(me())), persistent=False)
        self.scale = torch.rand(1)

    def forward(self, x):
        return super().forward(x.to(self.weight.dtype) @ self.projection) * self.scale

    def _save_to_state_dict(self, saved, prefix, keep_vars):
        super()._save_to_state_dict(saved, prefix, keep_vars)
        saved[prefix + "weight.scale"] = self.scale


def test_a_joiner_and_a_resumed_job_have_every_bit_and_every_dtype(job):
    def work(reach=lambda elastic: None, **options):
        torch.manual_seed(len(me()))
        model = Awkward()
        optimizer = WideMoments(model.parameters())
        with ringfold.torch.Elastic(model, optimizer, **options) as elastic:
            for step in elastic.steps([torch.ones(4)] * 8):
                reach(elastic)
                if elastic.step == 1:
                    model.zero_grad()
                    model.bfloat16()
                for x in step:
                    model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert len(model.cache) == len(me())
        return repr(
            [model.state_dict(), model.projection, optimizer.state[model.bias]["moment"].tolist()]
        )

    (alone,) = job.run(work, 1)
    team = job.start(lambda: work(lambda e: e.step == 3 and admit(e, "late")), 1)
    assert Team([*team, job.joiner(work, "late")]).results() == [alone] * 2 and "bfloat16" in alone
    saved = {"checkpoints": job.folder / "saved"}
    job.start(lambda: work(lambda e: e.step == 3 and preempt(), **saved), 1).outcomes()
    job.start(None, 0)
    job._settings["workers"] = 1
    assert job.worker(lambda: work(**saved), "another").result() == alone


def test_gradients_that_accumulate_over_steps_are_part_of_the_state(job):
    def work():
        model = nn.ParameterList([torch.zeros(1)])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        with ringfold.torch.Elastic(model, optimizer) as elastic:
            for x in elastic.batches(DataLoader(torch.ones(60), 6)):
                if (me(), elastic.step) == ("w1", 2):
                    die()
                if elastic.step == 6:
                    admit(elastic, "late")
                (model[0] * x).mean().backward()
                if elastic.step % 5 == 4:
                    optimizer.step()
                    optimizer.zero_grad()
        return model[0].item()

    team = job.start(work, 2)
    assert Team([team[0], job.joiner(work, "late")]).results() == [pytest.approx(-10)] * 2


def test_what_is_owed_at_the_end_is_trained_on_in_a_loop_that_accumulates(job):
    def work():
        model = nn.ParameterList([torch.zeros(24)])
        optimizer = torch.optim.SGD(model.parameters(), 1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, 2, cycle_momentum=False)
        with ringfold.torch.Elastic(model, optimizer, schedule) as elastic:
            for number, rows in enumerate(elastic.shares(24, 6)):
                if (me(), number) == ("w1", 3):
                    die()
                with contextlib.nullcontext() if number % 2 else elastic.no_sync():
                    model[0][rows].mean().backward()
                if number % 2:
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
        return bool((model[0] < 0).all()), number, elastic.step, schedule.last_epoch

    assert job.start(work, 2)[0].result() == (True, 5, 2, 2)


def test_no_share_and_no_resume_draws_the_same_numbers_and_an_update_draws_the_same_on_all(job):
    def work(preempts):
        model, own, common = nn.Linear(1, 1), [], []
        torch.manual_seed(0)
        with (
            contextlib.suppress(SystemExit),
            ringfold.torch.Elastic(model, checkpoints=folder() / "saved") as elastic,
        ):
            for x in elastic.batches(DataLoader(torch.ones(16, 1), 2)):
                if preempts and elastic.step == 3:
                    preempt()
                for _ in range(2):  # As a GAN does, which the first step has yet to show.
                    own += [torch.rand(()).item()] * (elastic.step > 0)
                    model(x).mean().backward()
                common.append(torch.rand(()).item())
        return own, common

    runs = [job.run(lambda preempts=preempts: work(preempts), 2) for preempts in (True, False)]
    own = [draw for run in runs for draws, _ in run for draw in draws]
    common = [draw for run in runs for draw in the_same([draws for _, draws in run])]
    assert len({*own, *common}) == 7 * 4 + 8


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(2, min_workers=1)


def sgd_loop(elastic, model, optimizer):
    for x in elastic.batches(DataLoader(torch.arange(8.0)[:, None], 4)):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def test_what_cannot_be_right_is_refused_by_name(team):
    def attempt(group):
        @contextlib.contextmanager
        def refused(error, message, *stateful):
            with (
                pytest.raises(error, match=message),
                ringfold.torch.Elastic(*stateful, group=group) as elastic,
            ):
                yield elastic

        model = nn.Linear(1, 1)
        with pytest.raises(TypeError, match="1 is a SyncBatchNorm"):
            ringfold.torch.Elastic(nn.Sequential(model, nn.SyncBatchNorm(1)), group=group)
        with refused(ValueError, "optimizer Adam was not passed", model) as elastic:
            sgd_loop(elastic, model, torch.optim.Adam(model.parameters()))
        scheduled, plain = (torch.optim.SGD(model.parameters(), 0.01) for _ in range(2))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(scheduled)
        with refused(ValueError, "ReduceLROnPlateau was not passed", model, scheduled) as elastic:
            sgd_loop(elastic, model, plateau.optimizer)
        scaler = torch.amp.GradScaler("cpu")
        with refused(ValueError, "GradScaler was not passed", model, plain) as elastic:
            for step in elastic.steps([1, 2], accumulate=2):
                for _ in step:
                    scaler.scale(model.bias.sum()).backward()
                scaler.step(plain)
        scaler.update()
        plain.zero_grad()
        with refused(RuntimeError, "under no_sync", model, plain) as elastic, elastic.no_sync():
            sgd_loop(elastic, model, plain)
        with refused(MismatchError, "assigned by hand", model, plain) as elastic:
            for rows in elastic.shares(4, 2):
                model.bias.grad = torch.tensor([float(rows[0])])
                plain.step()
        with refused(TypeError, "overflow in float16", model.half()) as elastic:
            for step in elastic.steps([1, 2], accumulate=2):
                for _ in step:
                    elastic.weigh(4096)
        with ringfold.torch.Elastic(model.float(), group=group) as elastic:
            sgd_loop(elastic, model, plain)  # It has no state to miss.

    team.run(attempt)


def test_a_cast_and_a_line_search_in_the_short_form_match_one_process(team):
    def train(group):
        def closure():
            optimizer.zero_grad()
            model.float().double()  # This gives each parameter a new node in the graph.
            (loss := (model(x) - x.sin()).square().mean()).backward()
            return loss

        torch.manual_seed(0)
        model, loader = nn.Linear(1, 1).double(), DataLoader(torch.arange(7.0).double()[:, None], 7)
        optimizer = torch.optim.LBFGS(model.parameters(), 1, 3, line_search_fn="strong_wolfe")
        with contextlib.ExitStack() as held:
            if group is not None:
                elastic = held.enter_context(ringfold.torch.Elastic(model, optimizer, group=group))
            for x in loader if group is None else elastic.batches(loader):  # noqa: B007
                optimizer.step(closure)
        return model.weight.item(), model.bias.item()

    assert the_same(team.run(train)) == pytest.approx(team[0].run(lambda _: train(None)), 1e-5)


def test_an_order_takes_four_bytes_a_sample_and_none_unshuffled():
    from ringfold.elastic.sources.loaders import IndexLoader

    shuffled, in_order = (
        IndexLoader(DataLoader(range(1001), 1, shuffle), None).order(0, 0) for shuffle in (1, 0)
    )
    assert shuffled.indices.nbytes == 4004 and isinstance(shuffled.starts, range)
    assert in_order.indices == range(1001) and in_order.batch(1000).tolist() == [1000]
