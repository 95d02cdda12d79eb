"""The files themselves, in one process: their format, their damage, and which of them stay."""

import errno
import functools
import itertools
import os
import pathlib
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from ringfold.state import checkpoint_files
from ringfold.state.checkpoints import Checkpoints
from ringfold.state.folder import MARKER, File, Key, Shard
from ringfold.state.handover import Handover
from ringfold.state.ledger import Ledger
from ringfold.state.snapshots import Snapshot
from ringfold.state.store import Store, StoreError
from ringfold.state.trees import TreeState
from ringfold.state.writing import Attempt, Stale, Superseded
from ringfold.values.parts import Part
from tests.elastic.regression import initial_state
from tests.support import ROOT

VERSION_1 = ROOT / "tests" / "data" / "checkpoints_v1" / "tree"
WHOLE = Shard()


class Run:
    """One worker's part in a run, without a group."""

    def __init__(self, location, value, number=1, job="job", lineage="first", shard=WHOLE):
        self.state, self.number, self.lineage = TreeState(value), number, lineage
        self.registry = self.state.registry
        self.registry.constants.begin(self.registry.pack().by_name())
        self.checkpoints = Checkpoints(location, self.registry, shard)
        self.checkpoints.job = job

    def attempt(self, step):
        snapshot, key = Snapshot.view(self.registry), Key(step, 0, 0, self.number)
        attempt = self.checkpoints.start(key, snapshot, Ledger(self.lineage))
        attempt.wait(60)
        return attempt.error

    def save(self, *steps):
        assert [self.attempt(step) for step in steps] == [None] * len(steps)

    def resume(self):
        """The newest step that can be read."""
        for key in sorted(self.checkpoints.keys(), reverse=True):
            if self.checkpoints.read(key, handover := Handover(self.registry)):
                handover.load()
                return key.step
        return None


def steps_in(folder):
    return sorted(int(file.name.split("-")[1]) for file in folder.glob("step-*"))


@pytest.mark.parametrize("place", ["{}", "file://{}", "memory://{}", "simplecache::file://{}"])
def test_every_dtype_comes_back_from_a_folder_or_a_url(tmp_path, place):
    def arrays(make):
        dtypes = bool, np.uint8, np.int64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2
        shapes = (), (0, 2), (3,)
        return [make(shape, dtype) for dtype, shape in itertools.product(dtypes, shapes)]

    location = place.format(tmp_path / "a [b]*" / "é")
    Run(location, arrays(np.ones)).save(1)
    again = Run(location, arrays(np.zeros))
    assert again.resume() == 1
    for found, expected in zip(again.state.value, arrays(np.ones), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_nothing_is_renamed_locked_or_given_a_mode(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "this mount cannot")

    for name in ("os.rename", "os.replace", "os.link", "os.chmod", "os.fchmod", "fcntl.lockf"):
        monkeypatch.setattr(name, refuse)
    Run(tmp_path, {"w": np.arange(3.0)}).save(1, 2, 3, 4)
    assert steps_in(tmp_path) == [2, 3, 4]
    assert safetensors.numpy.load_file(max(tmp_path.iterdir()))["state['w']"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("location", "error", "cause"),
    [
        (pathlib.Path("s3://bucket/run"), ValueError, "Pass a URL as a string"),
        ("nosuchstore://bucket", ValueError, "nosuchstore"),
        ("oci://me:secret@bucket/run", ImportError, "at oci://bucket/run need a client"),
        ("/dev/null/folder", OSError, "cannot be written to /dev/null/folder.*Not a directory"),
    ],
)
def test_a_place_that_cannot_work_is_refused_at_once(location, error, cause):
    with pytest.raises(error, match=cause):
        Run(location, 0)


@pytest.mark.parametrize("version", [1, 2])
def test_no_flipped_bit_gives_a_wrong_state_or_blocks_a_resume(tmp_path, version):
    def resumed():
        run = Run(tmp_path, initial_state() if version == 1 else {"w": np.zeros(2), "n": 0})
        return run.resume(), run.state.value

    if version == 1:
        shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    else:
        Run(tmp_path, {"w": np.arange(2.0), "n": 7}).save(3)
    (file,), (_, expected) = tmp_path.iterdir(), resumed()
    data, outcomes = file.read_bytes(), set()
    for at in range(0, len(data), len(data) // 700 + 1):
        file.write_bytes(data[:at] + bytes([data[at] ^ (1 << at % 3)]) + data[at + 1 :])
        step, state = resumed()
        outcomes.add(step)
        if step is not None:
            np.testing.assert_equal(state, expected)
    assert outcomes == {None, 3}  # Some of the header is only for other readers.


def test_a_flipped_version_is_no_later_one(tmp_path, monkeypatch):
    Run(tmp_path, 1.0).save(1)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes().replace(b'"version": "2"', b'"version": "3"'))
    assert Run(tmp_path, 0.0).resume() == 1

    later = functools.partial(checkpoint_files.Contents, version=3)
    monkeypatch.setattr("ringfold.state.writing.Contents", later)
    Run(tmp_path, 1.0).save(2)
    with pytest.raises(ValueError, match="has version 3: upgrade Ringfold"):
        Run(tmp_path, 0.0).resume()


def sparse_terabyte(path, start=b""):
    path.write_bytes(start)
    os.truncate(path, 1 << 40)


@pytest.mark.parametrize(
    "make",
    [
        sparse_terabyte,
        lambda path: sparse_terabyte(path, (1 << 39).to_bytes(8, "little")),
        lambda path: sparse_terabyte(path, min(path.parent.iterdir()).read_bytes()),
        lambda path: path.write_bytes((200_000).to_bytes(8, "little") + b"[" * 200_000),
        lambda path: safetensors.numpy.save_file({"state": np.ones(())}, path),
        lambda path: path.symlink_to("nowhere"),
        os.mkfifo,
        os.mkdir,
    ],
)
def test_a_foreign_or_huge_file_is_skipped_by_name_and_left_alone(tmp_path, caplog, make):
    Run(tmp_path, 1.0).save(1)
    make(odd := tmp_path / "step-000000002-run-0123456789ab.safetensors")
    run = Run(tmp_path, 0.0, 2)
    assert run.resume() == 1
    assert f"{odd} is damaged" in caplog.text
    run.save(3, 4, 5)
    assert steps_in(tmp_path) == [2, 3, 4, 5]
    shutil.rmtree(tmp_path)


def test_an_outage_does_not_send_a_job_back_to_an_older_checkpoint(tmp_path, monkeypatch):
    def time_out(*_):
        raise StoreError("timed out")

    Run(tmp_path, 1.0).save(1, 2)
    run = Run(tmp_path, 0.0)
    monkeypatch.setattr(Store, "reading", time_out)
    with pytest.raises(OSError, match="timed out"):
        run.resume()


def test_a_job_keeps_three_over_its_runs_and_never_touches_or_takes_anothers(tmp_path, caplog):
    Run(tmp_path, 1.0, 1, "other", "other's").save(1, 50)
    Run(tmp_path, 1.0, 2, "job", "a namesake's").save(2)
    Run(tmp_path, 1.0, 3, "a fork of it").save(3, 60)
    (tmp_path / "notes.txt").touch()
    for number in range(4, 10):
        Run(tmp_path, 1.0, number).save(number)
    assert steps_in(tmp_path) == [1, 2, 3, 7, 8, 9, 50, 60] and (tmp_path / "notes.txt").exists()
    assert Run(tmp_path, 0.0).resume() == 9
    assert "step-000000060" in caplog.text and "another job's" in caplog.text


def test_only_checkpoints_that_have_every_shard_count_as_kept(tmp_path):
    first, second = (Run(tmp_path, 1.0, shard=Shard(index, 2)) for index in range(2))
    second.save(1)
    first.save(1, 2, 3, 4, 5)
    assert steps_in(tmp_path) == [1, 1, 2, 3, 4, 5]
    second.save(3, 4, 5)
    assert steps_in(tmp_path) == [3, 3, 4, 4, 5, 5]
    Run(tmp_path, 1.0, 2).save(6, 7, 8)  # The job has resumed on one worker.
    assert steps_in(tmp_path) == [6, 7, 8]


def test_what_a_killed_writer_has_left_is_no_damage_and_is_cleared(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        run = Run(tmp_path, np.ones(100))
        killed.setattr(Store, "remove", lambda *_: None)
        run.save(1)
    os.truncate(*tmp_path.glob("step-*"), 500)
    again = Run(tmp_path, np.zeros(100), 2)
    assert again.resume() is None and not again.checkpoints.findings.has_met_damage
    again.save(2)
    assert steps_in(tmp_path) == [2] and not list(tmp_path.glob(f"{MARKER}*"))


def test_only_the_marker_of_its_own_step_excuses_a_lone_shard(tmp_path):
    def may_start_afresh():
        run = Run(tmp_path, 0.0, shard=Shard(0, 2))
        run.checkpoints.keys()
        return not any(run.checkpoints.findings)

    Run(tmp_path, 1.0, shard=Shard(0, 2)).save(5)
    (tmp_path / (MARKER + File.new("step", Key(4, 0, 0, 1), Shard(1, 2)).name)).touch()
    assert not may_start_afresh()
    (tmp_path / (MARKER + File.new("step", Key(5, 0, 0, 1), Shard(1, 2)).name)).touch()
    assert may_start_afresh()


def test_the_run_with_fewer_steps_finds_a_rival_in_its_folder(tmp_path):
    behind, ahead = Run(tmp_path, 1.0, 1), Run(tmp_path, 1.0, 2, lineage="second")
    behind.save(5)
    ahead.save(9)
    assert isinstance(behind.attempt(6), Superseded) and steps_in(tmp_path) == [5, 9]


def test_a_cancelled_attempt_leaves_nothing(tmp_path, monkeypatch):
    def cancelling(self, *arguments, real=Attempt._chunks):
        self.cancel()
        return real(self, *arguments)

    monkeypatch.setattr(Attempt, "_chunks", cancelling)
    assert isinstance(Run(tmp_path, 1.0).attempt(1), Stale) and not list(tmp_path.iterdir())


def tuned(base=1.0):
    return {"base": np.full(1 << 20, base), "head": np.zeros(1 << 12)}


def test_constants_are_written_once_and_are_read_only_if_the_script_lacks_them(tmp_path, caplog):
    run = Run(tmp_path, value := tuned())
    for step in range(1, 6):
        value["head"] += 1
        run.save(step)
    (frozen,), newest = tmp_path.glob("frozen-*"), max(tmp_path.iterdir())
    assert frozen.name.startswith("frozen-000000001") and newest.stat().st_size < 1 << 16
    assert safetensors.numpy.load_file(newest)["state['head']"][0] == 5
    assert safetensors.numpy.load_file(frozen)["state['base']"][0] == 1

    other = Run(tmp_path, tuned(2.0))
    assert other.resume() == 5
    np.testing.assert_equal(other.state.value, value)
    frozen.unlink()
    assert Run(tmp_path, tuned()).resume() == 5
    assert Run(tmp_path, tuned(2.0)).resume() is None and f"needs {frozen.name}" in caplog.text


def test_a_change_to_one_element_of_a_constant_is_saved(tmp_path):
    run = Run(tmp_path, value := tuned())
    run.save(1)
    value["base"][12345] = 3
    assert isinstance(run.attempt(2), Stale) and steps_in(tmp_path) == [1]
    run.registry.constants.are_sure = False
    run.save(2, 3, 4)
    assert not list(tmp_path.glob("frozen-*"))
    again = Run(tmp_path, tuned())
    assert again.resume() == 4
    np.testing.assert_equal(again.state.value, value)


def ranges(extent):
    cuts = st.lists(st.integers(0, extent), unique=True, max_size=6).map(sorted)
    return cuts.map(lambda each: list(zip(each[::2], each[1::2], strict=False)))


@given(*[st.tuples(ranges(7), ranges(5))] * 2)
def test_the_overlaps_of_two_parts_are_the_elements_that_both_hold(own, other):
    def held(part):
        indices = ([i for span in axis for i in range(*span)] for axis in part.ranges)
        return np.arange(35).reshape(7, 5)[np.ix_(*indices)]

    own, other, found = Part.of((7, 5), own), Part.of((7, 5), other), []
    for mine, theirs in own.overlaps(other):
        np.testing.assert_array_equal(held(own)[mine], held(other)[theirs])
        found += held(own)[mine].ravel().tolist()
    assert sorted(found) == np.intersect1d(held(own), held(other)).tolist()
