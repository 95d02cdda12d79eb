"""`ringfold.torch.Elastic` under kills, joins and preemption."""

import multiprocessing
import os
import shutil
import signal
import time

import pytest

import ringfold
from tests.support import ROOT
from tests.support.cluster import TORCH, Team, wait_until
from tests.support.commands import is_running
from tests.support.jobs import admit, assert_killed, die, folder, me, the_same

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.frameworks
IMPORTS = TORCH

from tests.elastic.classifier import check, parts, train  # noqa: E402


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 5])
def test_with_no_fault_it_is_one_process_on_the_same_batches(job, workers):
    results = job.run(lambda: train(stateful=parts(seed=int(me()[1]))), workers)
    assert check(*the_same(results)) == [10, 10, 10, 10, 3] * 4


def test_a_kill_at_each_point_of_a_step_costs_no_step_and_no_sample(job):
    kills = {("w0", 1, "loading"), ("w4", 3, "forward"), ("w1", 6, "between buckets")}
    kills |= {("w2", 10, "optimizer")}

    def reach(elastic, point):
        if (me(), elastic.step, point) in kills:
            time.sleep(0.3)  # The buckets that it has sent can finish.
            die()
        if (elastic.step, point) == (12, "forward"):
            admit(elastic, "late")

    team = job.start(lambda: train(reach), 5)
    late = job.joiner(lambda: train(reach, parts(seed=1)), "late")
    sizes = check(*the_same(Team([team[3], late]).results()))
    assert_killed(*team[:3], team[4])
    assert sizes[:12] == [10, 8, 12, 8, 4, 11, 6, 13, 11, 3, 10, 5]


def test_a_loaders_processes_follow_the_members_outlive_a_notice_and_then_end(job):
    def reach(elastic, point):
        if (me(), elastic.step, point) == ("w0", 2, "forward"):
            die()
        if (elastic.step, point) == (6, "forward"):
            admit(elastic, "late")
        if (me(), elastic.step, point) == ("w1", 11, "forward"):
            pids = [each.pid for each in multiprocessing.active_children()]
            (folder() / "pids").write_text(" ".join(map(str, pids)))
            for pid in (*pids, os.getpid()):
                os.system(f"kill {pid}")  # torch treats a signal from the parent differently.
            time.sleep(0.2)
            assert len(pids) == 2 and all(map(is_running, pids))

    team = job.start(lambda: train(reach, processes=2), 3)
    late = job.joiner(lambda: train(reach, processes=2), "late")
    check(*the_same(Team([team[2], late]).results()))
    assert team[1].outcome().code == 143
    wait_until(lambda: not any(map(is_running, (job.folder / "pids").read_text().split())), 5)


def test_a_joiner_learns_what_has_been_frozen_thawed_and_added_to_the_optimizer(job):
    def work():
        model = parts()[0]
        first, _, second, _, _ = model.layers
        second.requires_grad_(False)
        optimizer = torch.optim.AdamW(first.parameters())
        with ringfold.torch.Elastic(model, optimizer) as elastic:
            for rows in elastic.shares(24, 4):
                if elastic.step == 1:
                    first.requires_grad_(False)
                    optimizer.add_param_group(
                        {"params": second.requires_grad_().parameters(), "lr": 1}
                    )
                if elastic.step == 2:
                    admit(elastic, "late")
                model.zero_grad(set_to_none=False)
                model(torch.from_numpy(rows)).backward()
                optimizer.step()
        return [each.detach().numpy() for each in model.parameters()]

    the_same(Team([*job.start(work, 1), job.joiner(work, "late")]).results())


def test_a_preempted_job_resumes_and_its_checkpoint_is_a_state_dict(job):
    from safetensors.torch import load_file

    def reach(elastic, point):
        if (elastic.step, point) == (6, "forward"):
            os.kill(os.getpid(), signal.SIGTERM)

    saved = job.folder / "saved"
    assert [e.code for e in job.start(lambda: train(reach, checkpoints=saved), 2).outcomes()] == [
        143
    ] * 2
    (file,) = saved.glob("step-000000007-*.safetensors")
    assert not parts()[0].load_state_dict(load_file(file), strict=False).missing_keys
    check(*the_same(job.run(lambda: train(stateful=parts(seed=1), checkpoints=saved), 3)))


def test_a_checkpoint_of_version_1_resumes(job):
    shutil.copytree(
        ROOT / "tests" / "data" / "checkpoints_v1" / "torch", saved := job.folder / "saved"
    )
    # Another seed would learn other weights, unless the checkpoint replaced all of it.
    check(*the_same(job.run(lambda: train(stateful=parts(seed=1), checkpoints=saved), 1)))
