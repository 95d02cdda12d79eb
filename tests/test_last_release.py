"""What users have from earlier releases: the last one's programs, and a store that one wrote."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
import sysconfig

import pytest

from ringfold_protos.protocol import wire
from ringfold_protos.v1 import store_pb2
from ringfold_server.storage.sqlite import FILE_NAME, SqliteStore
from tests.support import ROOT
from tests.support.commands import assert_one_line_refusal, run

LAST_RELEASE, RELEASE_OF_STORE_1 = "4a4fcee", "5e4af36"
LOSES_A_WORKER = """
import os, sys, time, ringfold
group = ringfold.attach(sys.argv[1], job="old", workers=3, min_workers=1, rank=int(sys.argv[2]))
group.rank == 2 and os._exit(1)
print(group.all_reduce(1), flush=True)
time.sleep(600)
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def unpacked(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def test_its_examples_and_documented_programs_pass_its_own_tests_on_this_code(tmp_path):
    release = unpacked(LAST_RELEASE, tmp_path / "release")
    # Only the tests' helpers are today's, since they use private modules.
    shutil.copytree(ROOT / "tests/support", release / "tests/support", dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/conftest.py", release / "tests")
    tests = "tests/examples", "tests/test_docs.py"
    command = sys.executable, "-m", "pytest", "-m", "slow or not slow", *tests
    finished = run(*command, cwd=release, timeout=1700)
    print(finished.stdout)
    assert finished.returncode == 0


def test_a_store_of_version_1_opens_with_its_runs_whole(tmp_path):
    def start(*arguments):
        process = subprocess.Popen(
            [python, *map(str, arguments)], stdout=subprocess.PIPE, text=True
        )
        held.enter_context(process)
        held.callback(process.kill)
        return process

    release = unpacked(RELEASE_OF_STORE_1, tmp_path / "release")
    # Its environment borrows the dependencies from this one.
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, state = tmp_path / "venv/bin/python", tmp_path / "state"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", release], check=True)
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    serve = "-m", "ringfold", "coordinator", "--listen", "127.0.0.1:0", "--state-dir", state
    with contextlib.ExitStack() as held:
        coordinator = start(*serve)
        address = coordinator.stdout.readline().split()[-1]
        workers = [start("-c", LOSES_A_WORKER, address, rank) for rank in range(3)]
        assert [worker.stdout.readline() for worker in workers[:2]] == ["2\n"] * 2
        coordinator.kill()

    shutil.copytree(state, tmp_path / "copy")  # The write-ahead log stays as the kill left it.
    with contextlib.closing(sqlite3.connect(tmp_path / "copy" / FILE_NAME)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        ((written,),) = database.execute("SELECT record FROM runs")
    with contextlib.closing(SqliteStore(state)) as store:
        (record,) = store.load()
        (past,) = store.read_history(lambda job: True).runs
    parse = store_pb2.RunRecord.FromString
    assert parse(wire.encode(record, store_pb2.RunRecord)) == parse(written)
    assert (past.job, record.plan.size, [change.epoch for change in past.changes]) == (
        "old",
        2,
        [2],
    )
    assert_one_line_refusal(run(python, *serve), "schema version 3")
