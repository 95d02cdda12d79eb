"""The kernels' cache, and workers that never load JAX."""

import collections
import enum
import json
import os
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfold.fold import cache
from ringfold.fold.table import fold_for
from ringfold.process import user_files
from ringfold.values import plain_trees
from ringfold.values.tree import Containers, Tree, flatten
from tests.support.commands import ringfold

NUMPY_JOB = """
import hashlib, sys, numpy as np, ringfold
with ringfold.attach() as group:
    x = np.random.default_rng(group.rank).standard_normal(70_000, np.float32)
    state = group.sync({"step": group.rank, "w": (x, None)})
    totals = [group.all_reduce(x, "mean"), *group.all_reduce([x[:9], 1.5], "mean"), state["w"][0]]
    digest = hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in totals))
    print(digest.hexdigest(), "jax" in sys.modules)
"""
TORCH_JOB = """
import sys, torch, ringfold.torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=20)
with ringfold.torch.Elastic(model, optimizer, checkpoints=sys.argv[1]) as elastic:
    for step in elastic.steps(loader, micro_batch=5):
        for x in step:
            model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
print(elastic.step, "jax" in sys.modules)
"""


def last_words(script, *arguments):
    finished = ringfold("run", "-n", 2, script, *arguments)
    assert finished.returncode == 0, finished.stderr
    (words,) = {tuple(line.split()[1:]) for line in finished.stdout.splitlines()}
    return words


def test_a_numpy_job_loads_jax_only_once_for_each_host_and_gets_the_same_bits(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (script := tmp_path / "job.py").write_text(NUMPY_JOB)
    (digest, _), warm = last_words(script), last_words(script)
    assert warm == (digest, "False")


@pytest.mark.frameworks
def test_so_does_a_torch_job(tmp_path):
    (script := tmp_path / "job.py").write_text(TORCH_JOB)
    last_words(script, tmp_path / "first")
    assert last_words(script, tmp_path / "second") == ("2", "False")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    fold = fold_for("sum", np.dtype(np.float32), None)
    cache.store("a sum", fold)
    assert cache.load("a sum").code_digest == fold.code_digest
    return cache._file_for("a sum")


def with_other_code(file):
    """Its checksum is right, but its kernels take the maximum."""
    text = file.read_bytes().partition(b"\n")[2]
    other = cache._encoded(fold_for("max", np.dtype(np.float32), None))
    text = json.dumps(json.loads(text) | {"kernels": other["kernels"]}).encode()
    file.write_bytes(cache._checksum(file, text) + b"\n" + text)


def from_another_title(file):
    cache.store("a maximum", fold_for("max", np.dtype(np.float32), None))
    os.replace(cache._file_for("a maximum"), file)


DAMAGE = {
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "one byte": lambda file: file.write_bytes(file.read_bytes().replace(b"AAAA", b"AAAB", 1)),
    "others can write it": lambda file: file.chmod(0o666),
    "other code": with_other_code,
    "another title": from_another_title,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_cannot_be_trusted_is_a_miss_and_is_replaced(stored, damage):
    DAMAGE[damage](stored)
    assert cache.load("a sum") is None
    cache.store("a sum", fold_for("sum", np.dtype(np.float32), None))
    assert cache.load("a sum") is not None


def test_nothing_is_loaded_from_a_folder_that_others_can_write(stored):
    for folder in (stored.parent, user_files.private_folder()):
        folder.chmod(0o777)
        assert cache.load("a sum") is None
        folder.chmod(0o700)


def test_an_op_goes_by_its_value_and_not_by_the_name_that_it_prints():
    ops = [enum.Enum("Op", {"METRIC": value}, type=str).METRIC for value in ("sum", "max")]
    folds = [fold_for(op, np.dtype(np.int16), None) for op in (*ops, "sum", "max")]
    assert folds[:2] == folds[2:] and folds[0].fingerprint != folds[1].fingerprint


def test_other_compiler_flags_have_their_own_files(stored, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=SSE4_2")
    monkeypatch.setattr(cache, "_origin", cache._origin.__wrapped__)
    assert cache.load("a sum") is None


class Pair(NamedTuple):
    left: Any
    right: Any


def containers_of(items):
    by_key = st.dictionaries(st.text(max_size=2), items, max_size=3)
    return st.one_of(
        st.lists(items, max_size=3),
        st.lists(items, max_size=3).map(tuple),
        by_key,
        by_key.map(collections.OrderedDict),
        st.dictionaries(st.integers(), items, max_size=2),
        st.builds(Pair, items, items),
    )


@given(st.recursive(st.sampled_from([None, 1, 2.5, np.float32(1), np.ones(2)]), containers_of))
def test_without_jax_a_tree_comes_apart_as_it_does_with_it(value):
    leaves, structure = flatten(value)
    plain_leaves, treedef = plain_trees.flatten(value)
    plain = Containers(treedef) if structure else None
    assert list(map(id, plain_leaves)) == list(map(id, leaves)) and plain == structure
    assert Tree(leaves, plain).describe() == Tree(leaves, structure).describe()
    assert repr(treedef.unflatten(leaves)) == repr(jax.tree.map(lambda leaf: leaf, value))


@pytest.mark.parametrize("value", ["text", [{1}], {1: 0, "a": 0}, collections.defaultdict(int)])
def test_any_other_value_is_left_to_jax(value):
    with pytest.raises(plain_trees.NotPlain):
        plain_trees.flatten(value)
