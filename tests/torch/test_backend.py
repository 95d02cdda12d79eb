import os
import signal
import sys
import tempfile
import threading
import time
from datetime import timedelta

import pytest

from ringfold import AttachError, CallTimeoutError, MismatchError, WorkerLostError, _native
from ringfold.agreement.watch import Alarm
from ringfold.calls import in_place
from ringfold.control import private_list
from ringfold_protos.protocol.messages import Cause
from tests.faults.calls import assert_all
from tests.support.cluster import TORCH, Team, wait_until
from tests.support.commands import is_running, needs_hosts, run
from tests.support.internals import bytes_sent, engine_of
from tests.support.wan import SECRET, Wan, record

torch = pytest.importorskip("torch")
dist = torch.distributed
IMPORTS = TORCH


def initialise(_, store, rank):
    import ringfold.torch  # noqa: F401

    # The backend must ignore the second, since DDP divides by the size that it began with.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RINGFOLD_MIN_WORKERS": "1"}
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
    @torch.inference_mode(is_async)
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
        keep(dist.broadcast, mine()[1] if rank else torch.zeros(1), 1)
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


def test_what_only_nccl_accepts(pair):
    def calls(_):
        rank, found = dist.get_rank(), {}

        def keep(name, function, output, *arguments):
            function(output, *arguments)
            found[name] = [x.tolist() for x in output] if type(output) is list else output.tolist()

        keep("premul", dist.all_reduce, mine(), dist._make_nccl_premul_sum(0.5 + rank))
        integers = torch.tensor([100, -3, rank], dtype=torch.int8) - rank
        keep("mean", dist.all_reduce, integers, dist.ReduceOp.AVG)
        parts = [torch.empty(1), torch.empty(3, 1)]
        keep("uneven gather", dist.all_gather, parts, mine()[: 1 + 2 * rank])
        keep("stacked gather", dist.all_gather_single, torch.empty(2, 2).T, mine()[:2])
        own = torch.empty(1 + 2 * rank)
        keep("uneven scatter", dist.reduce_scatter, own, list(mine().split([1, 3])))
        keep("flat scatter", dist.reduce_scatter_single, torch.empty(2, 1), mine())
        parts = [torch.empty(1 + 2 * rank) for _ in range(2)]
        keep("lists", dist.all_to_all, parts, list(mine().split([1, 3])))
        return found

    assert pair.run(calls)[1] == {
        "premul": [15, 17, 19, 21],
        "mean": [99, -3, 0],
        "uneven gather": [[0], [[10], [11], [12]]],
        "stacked gather": [[0, 1], [10, 11]],
        "uneven scatter": [12, 14, 16],
        "flat scatter": [[14], [16]],
        "lists": [[1, 2, 3], [11, 12, 13]],
    }


def test_a_receiver_whose_sizes_are_not_the_senders_is_told(pair):
    def calls(_):
        rank = dist.get_rank()
        with pytest.raises(ValueError, match=r"sent \[2, 2\] elements here, not \[1, 3\]"):
            dist.all_to_all_single(torch.empty(4), mine(), [1, 3], [2, 2])
        with pytest.raises(MismatchError):
            dist.all_gather([torch.empty(1 + rank), torch.empty(3 - rank)], mine()[: 1 + rank])
        with pytest.raises(MismatchError if rank else ValueError):
            dist.gather(mine(), None if rank else [torch.empty(3), torch.empty(5)])
        with pytest.raises(MismatchError if rank else ValueError):
            dist.all_gather_single(torch.empty(6 + 2 * rank), mine())
        dist.barrier()

    pair.run(calls)


def test_a_process_groups_short_forms_and_the_functional_collectives(pair):
    def calls(_, backend):
        from torch.distributed import _functional_collectives as functional

        group, parts = dist.new_group(backend=backend), [mine(), mine()]
        group.allreduce(largest := mine(), dist.ReduceOp.MAX).wait()
        group.broadcast(copy := mine(), 1).wait()
        group.allgather(parts, mine()).wait()
        found = [largest, copy, *parts, functional.broadcast(mine(), 1, group)]
        found.append(
            functional.all_reduce(functional.all_reduce(mine(), "sum", group), "max", group)
        )
        found.append(functional.all_gather_single(mine(), 0, group))
        found.append(functional.reduce_scatter_single(mine(), "sum", 0, group))
        found.append(functional.all_to_all_single(mine(), None, None, group))
        dist.all_reduce(pending := functional.all_reduce(mine(), "sum", group), group=group)
        return [(x + 0).tolist() for x in (*found, pending)]

    assert pair.run(calls, "ringfold") == pair.run(calls, "gloo")


def test_a_callback_may_wait_for_later_calls_and_holds_none_up(pair, tmp_path):
    def calls(_):
        def nested(_):
            assert released.wait(30)
            return dist.all_reduce(mine(), async_op=True).get_future().wait()

        released = threading.Event()
        if dist.get_rank():
            wait_until((tmp_path / "attached").exists)
            dist.all_reduce(mine())
        else:
            future = dist.all_reduce(mine(), async_op=True).get_future().then(nested)
            (tmp_path / "attached").touch()
        dist.barrier()
        released.set()
        return (nested(None) if dist.get_rank() else future.wait())[0].tolist()

    assert pair.run(calls) == [[10, 12, 14, 16]] * 2


def test_storages_stay_resizable_and_calls_show_in_the_profiler(pair):
    def calls(_):
        tensors, other = [mine() for _ in range(5)], 1 - dist.get_rank()
        with torch.profiler.profile() as profile:
            dist.all_reduce(tensors[0])
            dist.all_gather(tensors[1:3], tensors[3], async_op=True).wait()
            sending = dist.isend(tensors[3], other)
            assert dist.recv(tensors[4]) == other and sending.wait()
        for tensor in tensors:
            tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="its storage has been freed"):
            dist.all_reduce(tensors[0])
        return {event.name for event in profile.events() if event.name.startswith("ringfold:")}

    names = {f"ringfold:{word}" for word in ("all_reduce", "all_gather", "send", "recvAnySource")}
    assert pair.run(calls) == [names] * 2


def test_each_group_has_its_own_timeout_and_a_monitored_barrier_names_the_late(pair, tmp_path):
    def calls(_):
        hasty = dist.new_group(timeout=timedelta(seconds=2))
        dist.monitored_barrier()
        if dist.get_rank():
            wait_until((tmp_path / "given up").exists)
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
            dist.monitored_barrier(timeout=timedelta(seconds=0.1))
        with pytest.raises(CallTimeoutError, match="within 2 s"):
            dist.barrier(hasty)
        (tmp_path / "given up").touch()
        dist.monitored_barrier()

    pair.run(calls)


@pytest.mark.parametrize("seconds", [2, 30], ids=["with the same timeout", "with another"])
def test_a_monitored_barrier_passes_after_one_that_a_rank_has_skipped(pair, tmp_path, seconds):
    def calls(_):
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
                dist.monitored_barrier(timeout=timedelta(seconds=2))
            (tmp_path / "given up").touch()
        wait_until((tmp_path / "given up").exists)
        for _ in range(2):
            dist.monitored_barrier(timeout=timedelta(seconds=seconds))

    pair.run(calls)


def test_an_all_reduce_inside_torch_func_is_gloos(pair):
    def gradients(_, backend):
        def loss(x):
            dist.all_reduce(total := x.detach() * 2, group=group)
            return (x * total).sum()

        group = dist.new_group(backend=backend)
        twice = torch.func.grad(lambda x: torch.func.grad(loss)(x).sum() * x.sum())
        return torch.func.grad(loss)(mine()).tolist(), twice(mine()).tolist()

    def under_vmap(_):
        torch.vmap(lambda x: dist.all_reduce(x) or x)(mine())

    found = pair.run(gradients, "ringfold")
    assert found == pair.run(gradients, "gloo") and found[0][0] == [20, 24, 28, 32]
    assert_all(pair.attempt(under_vmap), TypeError, "inside vmap")


def test_compiled_ddp_and_an_asynchronous_checkpoint(pair, tmp_path):
    def train(_):
        from torch.distributed import checkpoint

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
        compiled = torch.compile(model, backend="eager")
        for _ in range(3):
            compiled(mine()).backward()
        checkpoint.async_save({"w": model.module.weight.grad}, checkpoint_id=tmp_path).result()
        checkpoint.load(loaded := {"w": torch.zeros(1, 4)}, checkpoint_id=tmp_path)
        return loaded["w"].tolist()

    assert pair.run(train) == [[[15, 18, 21, 24]]] * 2


def test_another_backend_keeps_its_devices_or_the_pair_is_refused(pair):
    def make(_):
        from ringfold.torch.backend.compat import HAS_PYTHON_BACKENDS

        if not HAS_PYTHON_BACKENDS:
            with pytest.raises(ValueError, match="cannot put ringfold and gloo in one"):
                dist.new_group(backend="cpu:ringfold,cuda:gloo")
            return
        group = dist.new_group(backend="cpu:ringfold,cuda:gloo")
        names = [group._get_backend(torch.device(each)).name() for each in ("cpu", "cuda")]
        dist.all_reduce(total := mine(), group=group)
        assert (names, total[0]) == (["ringfold", "gloo"], 10)

    pair.run(make)


def test_a_restart_is_not_misled_by_the_keys_that_its_store_has_kept(cluster):
    def total(_, port, rank):
        import ringfold.torch  # noqa: F401

        time.sleep(0.5 * (rank == 0))  # So that rank 1 finds the old keys first.
        dist.init_process_group(
            "ringfold", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2
        )
        dist.all_reduce(x := mine())
        return x[0].item()

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for restarts in ("00", "01"):
        workers = [cluster.worker({"TORCHELASTIC_RESTART_COUNT": count}) for count in restarts]
        assert (
            Team(w.start(total, store.port, r) for r, w in enumerate(workers)).results() == [10] * 2
        )
        for worker in workers:
            worker.kill()


def test_torch_finds_the_backend_by_its_entry_point_and_imports_no_jax():
    code = """
import sys, torch
from importlib.metadata import entry_points
assert "ringfold" not in sys.modules
entry_points(group="torch.distributed.backends")["ringfold"].load()()
assert "ringfold" in torch.distributed.Backend.backend_list and "jax" not in sys.modules
"""
    finished = run(sys.executable, "-c", code)
    assert finished.returncode == 0, finished.stderr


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
        for kind in (MismatchError, RuntimeError):
            with pytest.raises(kind):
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
@pytest.mark.parametrize("variable", ["TOKEN=a-long-random-token", "ENCRYPT=0", "TOKEN="])
def test_rank_zeros_coordinator_serves_other_hosts_that_have_its_token(cluster, tmp_path, variable):
    def exchange(_, master, rank):
        import ringfold.torch  # noqa: F401

        dist.init_process_group("ringfold", f"tcp://{master}:7000", rank=rank, world_size=2)
        x = torch.frombuffer(bytearray(SECRET * 999), dtype=torch.uint8) * (1 - rank)
        dist.broadcast(x, 0)
        tokens = [entry.token.encode() for entry in private_list.entries()]
        dist.barrier()
        dist.destroy_process_group()
        return x.numpy().tobytes() == SECRET * 999, tokens

    name, value = f"RINGFOLD_{variable}".split("=")
    with Wan(2) as wan:
        packets = record(wan)
        homes = ({"XDG_STATE_HOME": str(tmp_path / host), name: value} for host in wan.names)
        workers = map(cluster.worker, homes, wan.names)
        outcomes = Team(
            w.start(exchange, wan.addresses[0], r) for r, w in enumerate(workers)
        ).outcomes()
    if not value:
        assert_all(outcomes, AttachError, "rank 0 has another token than rank 1", "RINGFOLD_TOKEN")
        return
    (is_right, (derived,)), other = outcomes
    assert is_right and other == (True, [])
    seen = b"".join(packets)
    assert derived not in seen and b"a-long-random-token" not in seen and b"coordinator" in seen
    assert (SECRET in seen) == (variable == "ENCRYPT=0")


@pytest.mark.slow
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


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_reduction_in_place_survives_links_that_break_halfway(cluster, tmp_path, transport):
    def initialise_one_of_three(_, rank):
        import ringfold.torch  # noqa: F401

        os.environ["RINGFOLD_TRANSPORT"] = transport
        dist.init_process_group("ringfold", f"file://{tmp_path}/store", rank=rank, world_size=3)

    def sum_while_links_break(_):
        rank, count, mended = dist.get_rank(), 3 << 20, []
        group, mend = dist.group.WORLD.group, in_place.mend

        def noting(wiring, call):
            mended.append(has_mended := (yield from mend(wiring, call)))
            return has_mended

        in_place.mend = noting
        ramp = torch.arange(count, dtype=torch.int32)
        dist.all_reduce(ramp.clone())
        assert _native.result_pool.idle_bytes < 2**20, "the call was not in place"
        for turn in range(40):
            # Rank 2's is strided, so its own call is not in place.
            x = (ramp + rank).repeat_interleave(1 + (rank == 2))[:: 1 + (rank == 2)]
            mark = bytes_sent(group) + (1 + turn % 6) * x.nbytes // 6
            work = dist.all_reduce(x, async_op=True)
            if rank == turn % 3:
                while bytes_sent(group) < mark and not work.is_completed():
                    time.sleep(0)
                engine_of(group).post(
                    Alarm(
                        engine_of(group).snapshot.plan.epoch,
                        engine_of(group).queue.entered,
                        Cause.LINK,
                    )
                )
            work.wait()
            assert (x == 3 * ramp + 3).all()
            if sum(mended) >= 4:
                break
        return sum(mended)

    team = Team(cluster.worker().start(initialise_one_of_three, rank) for rank in range(3))
    team.results()
    assert min(team.run(sum_while_links_break)) >= 4
