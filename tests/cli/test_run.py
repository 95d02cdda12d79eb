import os
import re
import signal
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import slow
from tests.support.cluster import RINGFOLD, wait_until
from tests.support.commands import is_running, ringfold


@pytest.fixture
def script(tmp_path):
    def write(body):
        path = tmp_path / "job.py"
        imports = "import os, signal, subprocess, sys, time\nimport ringfold\n"
        path.write_text(imports + textwrap.dedent(body))
        return path

    return write


def test_lines_are_marked_by_rank_and_arguments_pass_through(script):
    path = script("""
        group = ringfold.attach()
        print(group.rank, group.all_reduce(1), *sys.argv[1:])
        print("unfinished", end="", file=sys.stderr)
    """)
    finished = ringfold("run", "-n", 2, path, "-n", "--help", "$HOME")
    assert finished.returncode == 0
    assert sorted(finished.stdout.splitlines()) == [f"[{r}] {r} 2 -n --help $HOME" for r in (0, 1)]
    assert sorted(finished.stderr.splitlines()) == ["[0] unfinished", "[1] unfinished"]


def test_a_command_runs_against_a_named_coordinator(cluster):
    address = cluster.coordinator.address
    finished = ringfold(
        "run", "-n", 1, "--coordinator", address, "printenv", "RINGFOLD_COORDINATOR"
    )
    assert finished.stdout == f"[0] {address}\n"


@pytest.mark.parametrize("options", [["--hosts", 2], ["--min-workers", 4]])
def test_launchers_wait_for_their_coordinator_and_start_one_job_together(cluster, script, options):
    def launch():
        command = [*RINGFOLD, "run", "-n", "2", *map(str, options), path]
        env = os.environ | {"RINGFOLD_COORDINATOR": coordinator.address}
        env["JOB_COMPLETION_INDEX"] = "0"  # An outer launcher's rank is none of these workers'.
        return subprocess.Popen(command, env=env, stdout=-1, stderr=-1, text=True)

    path = script("""
        with ringfold.attach() as group:
            print(group.rank, len(set(group.members)), group.all_reduce(1))
    """)
    (coordinator := cluster.own_coordinator()).kill()
    with launch() as first, launch() as second:
        try:
            assert all("waiting up to 600 s" in each.stderr.readline() for each in (first, second))
            coordinator.start()
            outputs = [each.communicate(timeout=100)[0] for each in (first, second)]
        finally:
            first.kill(), second.kill()
    lines = sorted(line[4:] for line in "".join(outputs).splitlines())
    assert lines == [f"{rank} 4 4" for rank in range(4)]
    assert first.returncode == second.returncode == 0


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("4,5,6,7,8", ["4,5", "6,7"]), ("GPU-a", ["GPU-a"] * 2), (None, ["0", "1"]), ("", ["", ""])],
)
def test_each_worker_sees_its_own_gpus(cluster, tmp_path, monkeypatch, visible, expected):
    (driver := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 2; echo 5")
    driver.chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env |= {"RINGFOLD_COORDINATOR": cluster.coordinator.address}
    env |= {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    finished = ringfold(
        "run", "-n", 2, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES$LOCAL_RANK", env=env
    )
    assert sorted(finished.stdout.splitlines()) == [f"[{r}] {x}" for r, x in enumerate(expected)]


@pytest.mark.parametrize(
    ("failure", "status"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), signal.SIGKILL)", 137)]
)
def test_the_failing_workers_status_is_returned_and_not_its_victims(script, failure, status):
    path = script(f"""
        import atexit
        with ringfold.attach() as group:
            if group.rank == 1:
                atexit.register(time.sleep, 0.5)
                {failure}
            group.barrier()
    """)
    finished = ringfold("run", "-n", 3, path)
    assert finished.returncode == status
    assert "WorkerLostError: call 1 (barrier): worker-1" in finished.stderr


def test_a_failure_ends_even_stubborn_workers_and_their_children(script):
    path = script("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid)
        if ringfold.attach().rank == 0:
            sys.exit(3)
        time.sleep(100)
    """)
    finished = ringfold("run", "-n", 2, path)
    pids = re.findall(r" (\d+)", finished.stdout)
    assert finished.returncode == 3 and len(pids) == 4
    wait_until(lambda: not any(map(is_running, pids)), 5)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_reaches_the_workers_and_leaves_no_process(script, tmp_path, number):
    path = script("""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: sys.exit(f"got {number}"))
        print("ready")
        for _ in range(1000):  # Python misses a signal that comes just before one long sleep.
            time.sleep(0.1)
    """)
    launcher = subprocess.Popen(
        [*RINGFOLD, "run", "-n", "2", path],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert all("ready" in launcher.stdout.readline() for _ in range(2))
    with open(f"/proc/{launcher.pid}/task/{launcher.pid}/children") as file:
        children = file.read().split()
    launcher.send_signal(number)
    errors = launcher.communicate(timeout=30)[1]
    assert len(children) == 3
    wait_until(lambda: not any(map(is_running, children)), 5)
    if number != signal.SIGKILL:
        assert launcher.returncode == 128 + number
        assert errors.count(f"got {number}") == 2
        assert not list(tmp_path.glob("ringfold-*"))


ELASTIC = """
    with ringfold.attach() as group:
        if os.environ["RINGFOLD_NAME"] == "worker-1":
            group.sync(0)
            os._exit(9)
        step = 0
        while (step := group.sync(step)) < 3 or group.size < {size}:
            step += group.all_reduce(1) // group.size
        print(*group.members)
"""


def test_an_elastic_job_carries_on_past_a_dead_worker(script):
    finished = ringfold("run", "-n", 3, "--min-workers", 2, script(ELASTIC.format(size=2)))
    assert finished.returncode == 0
    assert finished.stdout.count("worker-0 worker-2\n") == 2


@pytest.mark.slow
def test_a_failure_that_is_noticed_after_the_runs_end_spares_the_survivors(script, tmp_path):
    """They are still saving their model when the failed worker at last exits."""
    path = script(f"""
        from pathlib import Path
        with ringfold.attach() as group:
            if (rank := group.rank) != 2:
                group.all_reduce(1)
        folder = Path({str(tmp_path)!r})
        (folder / f"closed{{rank}}").touch()
        while len(list(folder.glob("closed*"))) < 3:
            time.sleep(0.01)
        if rank == 2:
            sys.exit(1)
        time.sleep(4)  # Longer than a failed job's workers are given.
        print("saved")
    """)
    finished = ringfold("run", "-n", 3, "--min-workers", 2, path)
    assert (finished.returncode, finished.stdout.count("saved")) == (0, 2)


@pytest.mark.slow
def test_a_dead_worker_is_replaced(script):
    path = script(ELASTIC.format(size=3))
    finished = ringfold("run", "-n", 3, "--min-workers", 2, "--restarts", 1, path)
    assert finished.returncode == 0
    assert finished.stdout.count("worker-0 worker-2 worker-1.1\n") == 3


@pytest.mark.slow
def test_a_replacement_that_comes_after_the_end_holds_nothing_up(script):
    path = script("""
        if os.environ["RINGFOLD_NAME"] == "worker-1.1":
            time.sleep(2)
        group = ringfold.attach()
        if group.rank == 1:
            os._exit(9)
        group.barrier()
        time.sleep(0.5)
    """)
    assert ringfold("run", "-n", 2, "--min-workers", 1, "--restarts", 1, path).returncode == 0


def test_a_script_that_fails_after_its_training_fails_the_job(script):
    path = script("""
        with ringfold.Elastic(0.0) as elastic:
            for _ in elastic.shares(4, 2):
                is_first = elastic.group.rank == 0
        sys.exit(3 * is_first)
    """)
    finished = ringfold("run", "-n", 2, "--restarts", 1, path)
    assert finished.returncode == 3 and "status 3 after its training" in finished.stderr


def test_a_replacement_for_a_job_that_has_crashed_holds_nothing_up(script):
    path = script("ringfold.attach().barrier()\nos._exit(9)")
    assert ringfold("run", "-n", 2, "--min-workers", 1, "--restarts", 1, path).returncode == 9


@pytest.mark.slow
def test_an_evicted_worker_that_hangs_is_stopped_once_the_job_has_finished(script):
    path = script("""
        with ringfold.attach(timeout=4) as group:
            time.sleep(600 * group.rank)
            group.barrier()
    """)
    assert ringfold("run", "-n", 2, "--min-workers", 1, path).returncode == 0


@pytest.mark.slow
def test_a_loss_spares_a_job_that_names_itself_on_a_shared_coordinator(cluster, script):
    path = script(f"""
        with ringfold.attach(job={cluster.new_job()!r}) as group:
            if group.rank == 1:
                os._exit(9)
            time.sleep(3)  # Longer than a failed job's workers are given.
            print(group.all_reduce(1))
    """)
    address, env = cluster.coordinator.address, {"RINGFOLD_JOB": cluster.new_job()}
    finished = ringfold("run", "-n", 2, "--min-workers", 1, "--coordinator", address, path, env=env)
    assert (finished.returncode, finished.stdout) == (0, "[0] 1\n")


@pytest.mark.slow
def test_another_launchers_workers_count_towards_min_workers(cluster, script):
    def join(group):
        while group.sync(0) is not None and len(group.members) != 2:
            pass

    path = script("""
        with ringfold.attach() as group:
            while group.sync(0) is not None and group.size < 3:
                pass
            if group.rank == 1:
                os._exit(9)
            time.sleep(3)
            group.sync(0)
    """)
    job, address = cluster.new_job(), cluster.coordinator.address
    arguments = "run", "-n", 2, "--min-workers", 2, "--coordinator", address, path
    with ThreadPoolExecutor() as pool:
        launch = pool.submit(ringfold, *arguments, env={"RINGFOLD_JOB": job})
        wait_until(lambda: [each.state for each in cluster.coordinator.jobs(job)] == ["running"])
        other = cluster.attach(job=job, workers=2, min_workers=2)
        other.result()
        other.run(join)
        other.run(lambda group: group.close())
        assert launch.result().returncode == 0


@pytest.mark.parametrize("when", [slow("before"), "after"])
def test_an_elastic_job_that_cannot_go_on_fails(script, when):
    death = 'os.environ["RINGFOLD_RANK"] == "1" and os._exit(9)'
    lines = [death, "group = ringfold.attach()"][:: 1 if when == "before" else -1]
    path = script("\n".join([*lines, "group.sync(0)"]))
    minimum = 1 if when == "before" else 2
    assert ringfold("run", "-n", 2, "--min-workers", minimum, path).returncode == 9


@pytest.mark.parametrize("crash", ["raise RuntimeError", slow("os._exit(1)"), slow("sys.exit(1)")])
def test_one_workers_early_exit_does_not_make_a_failed_job_a_success(script, crash):
    path = script(f"""
        group = ringfold.attach()
        if group.rank == 1:
            sys.exit(0)
        group.barrier()
        {crash}
    """)
    assert ringfold("run", "-n", 2, "--min-workers", 1, path).returncode == 1


def test_a_worker_that_is_killed_after_the_last_call_fails_no_elastic_job(script):
    path = script("""
        with ringfold.attach() as group:
            if group.rank == 1:
                time.sleep(0.3)
                os._exit(9)
    """)
    assert ringfold("run", "-n", 2, "--min-workers", 1, path).returncode == 0


PREEMPTED = """
    name = os.environ["RINGFOLD_NAME"]
    with ringfold.Elastic(0, checkpoints={folder!r}) as elastic:
        for _ in elastic.shares(10**6, 2):
            if elastic.step == 3 and {victim}:
                os.kill({pid}, signal.SIGTERM)
            time.sleep(0.01)
            if elastic.mean(float("." in name)):
                break
        print("finished with", *elastic.group.members)
"""


def test_a_preempted_worker_is_replaced_with_no_flag(script, tmp_path):
    body = PREEMPTED.format(folder=str(tmp_path), victim='name == "worker-0"', pid="os.getpid()")
    body += '    print(name, "has", os.environ["CUDA_VISIBLE_DEVICES"])'
    finished = ringfold("run", "-n", 2, script(body), env={"CUDA_VISIBLE_DEVICES": "8,9"})
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("finished with worker-1 worker-0.1\n") == 2
    assert "worker-0.1 has 8\n" in finished.stdout


@pytest.mark.slow
def test_its_own_sigterm_lets_the_workers_save_and_replaces_none(script, tmp_path):
    body = PREEMPTED.format(folder=str(tmp_path), victim='name == "worker-0"', pid="os.getppid()")
    finished = ringfold("run", "-n", 2, "--restarts", 5, script(body))
    assert finished.returncode == 143 and "replacement" not in finished.stderr
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


@pytest.mark.slow
def test_a_job_that_is_preempted_one_worker_after_another_resumes(script, tmp_path):
    """The second leaves while the first one's replacement has attached, but not yet joined."""
    path = script(f"""
        name, attached = os.environ["RINGFOLD_NAME"], {str(tmp_path / "attached")!r}
        with ringfold.Elastic(0, checkpoints={str(tmp_path)!r}) as elastic:
            if name == "worker-0.1":
                os.mkdir(attached)
                time.sleep(2)
            for _ in elastic.shares(10, 1):
                while (name, elastic.step) == ("worker-1", 6) and not os.path.exists(attached):
                    time.sleep(0.01)
                if (name, elastic.step) in (("worker-0", 3), ("worker-1", 6)):
                    os.kill(os.getpid(), signal.SIGTERM)
                elastic.state += elastic.mean(1.0)
        print("finished", elastic.state)
    """)
    finished = ringfold("run", "-n", 2, path)
    assert (finished.returncode, finished.stdout.count("finished 10.0")) == (0, 2), finished.stderr


@pytest.mark.parametrize("pid", ["os.getpid()", "os.getppid()"])
def test_a_job_that_has_lost_steps_fails_and_does_not_start_again(script, pid):
    body = PREEMPTED.format(folder=None, victim="True", pid=pid)
    finished = ringfold("run", "-n", 1, "--restarts", 5, script(body))
    assert finished.returncode == 1 and "Set checkpoints=" in finished.stderr
    assert "replacement" not in finished.stderr


def test_an_evicted_worker_that_hangs_is_killed_and_replaced(script):
    body = PREEMPTED.format(folder=None, victim='name == "worker-0"', pid="time.sleep(999)")
    env = {"RINGFOLD_TIMEOUT": "8"}
    finished = ringfold("run", "-n", 2, "--restarts", 1, script(body), env=env)
    assert finished.returncode == 0 and "worker 0 was evicted and has not exited" in finished.stderr
    assert finished.stdout.count("finished with worker-1 worker-0.1\n") == 2


@pytest.mark.manual
def test_so_is_one_that_chose_its_job_and_its_name_on_a_shared_coordinator(cluster, script):
    path = script(f"""
        name = os.environ["RINGFOLD_RANK"]
        group = ringfold.attach(job={cluster.new_job()!r}, name=name, timeout=5)
        time.sleep(999 * group.rank)
        group.barrier()
        while not os.path.exists("killed"):
            time.sleep(0.1)
    """)
    options = "-n2", "--min-workers=1", "--coordinator", cluster.coordinator.address
    pipes = {"stderr": subprocess.PIPE, "text": True, "cwd": path.parent}
    with subprocess.Popen([*RINGFOLD, "run", *options, path], **pipes) as launcher:
        assert any("worker 1 was evicted and has not exited" in line for line in launcher.stderr)
        (path.parent / "killed").touch()


def test_a_command_that_always_exits_143_is_not_replaced_for_ever():
    finished = ringfold("run", "-n", 1, "--min-workers", 1, "sh", "-c", "exit 143")
    assert (finished.returncode, finished.stderr.count("replacement")) == (143, 5)
