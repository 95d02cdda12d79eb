import os
import signal
import sys
import tempfile

import pytest

from ringfold import MismatchError, WorkerLostError
from tests.support.cluster import Team, wait_until
from tests.support.commands import is_running, needs_hosts, run
from tests.support.hosts import Hosts

torch = pytest.importorskip("torch")
dist = torch.distributed


def initialise(_, store, rank):
    import ringfold.torch  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("ringfold", f"file://{store}", rank=rank, world_size=2)


def new_pair(cluster, folder):
    """No coordinator is named, so rank 0 starts one."""
    pair = Team(cluster.worker().start(initialise, f"{folder}/store", rank) for rank in range(2))
    pair.results()
    return pair


@pytest.fixture(scope="module")
def pair(lasting_cluster):
    with tempfile.TemporaryDirectory() as folder:
        yield new_pair(lasting_cluster, folder)


def mine():
    return torch.arange(4.0) + 10 * dist.get_rank()


def test_ddp_ends_with_gloos_very_bits(pair):
    def train(_, backend):
        torch.manual_seed(dist.get_rank())
        nn = torch.nn
        layers = nn.Embedding(9, 500, sparse=True), nn.BatchNorm1d(500), nn.Linear(500, 900)
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(*layers), process_group=dist.new_group(backend=backend), bucket_cap_mb=1
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randperm(9)[:4]).square().mean().backward()
            optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()

    assert len({*pair.run(train, "ringfold"), *pair.run(train, "gloo")}) == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_every_collective_gives_what_gloo_gives(pair, is_async):
    def calls(_, backend):
        rank, options = dist.get_rank(), {"group": dist.new_group(backend=backend)}
        found = []

        def keep(function, output, *arguments):
            if work := function(output, *arguments, **options, async_op=is_async):
                assert work.wait()
            found.append(torch.cat(output).tolist() if type(output) is list else output.tolist())

        keep(dist.all_reduce, mine())
        keep(dist.all_reduce, mine().reshape(2, 2).T, dist.ReduceOp.MAX)
        keep(dist.all_reduce, mine() > 11)
        keep(dist.broadcast, mine().bfloat16(), 1)
        keep(dist.all_gather, [mine(), mine()], mine())
        keep(dist.all_gather_single, torch.empty(8), mine())
        keep(dist.reduce_scatter_single, torch.empty(2), mine())
        keep(dist.scatter, torch.empty(2), None if rank else list(mine().chunk(2)), 0)
        rows = [[1, 2], [3, 2]][rank], [[1, 3], [2, 2]][rank]
        keep(dist.all_to_all_single, torch.empty(sum(rows[0])), mine(), *rows)
        total, parts = mine(), None if rank else [mine(), mine()]
        dist.reduce(total, 0, **options)
        dist.gather(mine(), parts, 0, **options)
        return found, rank or (total.tolist(), torch.cat(parts).tolist())

    assert pair.run(calls, "ringfold") == pair.run(calls, "gloo")


def test_objects_messages_and_subgroups(pair):
    def calls(_):
        rank, objects, received = dist.get_rank(), [None, None], torch.empty(2, 2)
        dist.all_gather_object(objects, {"rank": "x" * rank})
        sending = dist.isend(mine(), 1 - rank)
        dist.recv(received, 1 - rank)
        sending.wait()
        alone, total = dist.new_group([rank]), mine()  # Both groups get the same name.
        dist.all_reduce(total, group=alone)
        return objects, received[0, 0].item(), total[0].item()

    objects = [{"rank": ""}, {"rank": "x"}]
    assert pair.run(calls) == [(objects, 10, 0), (objects, 0, 10)]


def test_errors_keep_their_type_and_the_group_stays_usable(pair):
    def disagree(_):
        work = dist.all_reduce(torch.ones(2 + dist.get_rank()), async_op=True)
        with pytest.raises(MismatchError):
            work.wait()
        with pytest.raises(RuntimeError, match="MismatchError"):
            work.get_future().wait()
        dist.all_reduce(total := mine(), dist.ReduceOp.AVG)
        return total[0].item()

    assert pair.run(disagree) == [5, 5]


def test_rank_zeros_coordinator_outlives_it_and_then_exits(cluster, tmp_path):
    def step(_):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        if dist.get_rank() == 0:
            signal.raise_signal(signal.SIGKILL)
        with pytest.raises(RuntimeError, match="WorkerLostError"):
            model(mine()).backward()
        dist.barrier()

    pair = new_pair(cluster, tmp_path)
    pid = pair[0].process.pid
    with open(f"/proc/{pid}/task/{pid}/children") as children:
        (coordinator,) = children.read().split()
    assert isinstance(pair.start(step)[1].outcome(), WorkerLostError)
    wait_until(lambda: not is_running(coordinator), 20)


@needs_hosts
def test_rank_zeros_coordinator_serves_other_hosts(cluster):
    def total(_, master, rank):
        import ringfold.torch  # noqa: F401

        dist.init_process_group("ringfold", f"tcp://{master}:7000", rank=rank, world_size=2)
        dist.all_reduce(x := mine())
        dist.destroy_process_group()
        return x[0].item()

    with Hosts(2) as hosts:
        workers = [cluster.worker(namespace=name) for name in hosts.names]
        started = Team(w.start(total, hosts.addresses[0], rank) for rank, w in enumerate(workers))
        assert started.results() == [10, 10]


def test_a_forking_data_loader_makes_no_noise(cluster):
    code = """
import ringfold, torch
with ringfold.attach(workers=1) as group:
    loader = torch.utils.data.DataLoader(range(8), 2, num_workers=2, multiprocessing_context="fork")
    print(sum(group.all_reduce(batch).sum().item() for _ in range(2) for batch in loader))
"""
    env = {"RINGFOLD_COORDINATOR": cluster.coordinator.address, "RINGFOLD_JOB": cluster.new_job()}
    finished = run(sys.executable, "-c", code, env=env)
    assert (finished.stdout, finished.stderr) == ("56\n", "")
