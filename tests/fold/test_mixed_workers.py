"""Jobs whose workers differ in kernel path or in CPU."""

import hashlib

import jax.numpy as jnp
import numpy as np
import pytest

from ringfold import Network, Reducer
from ringfold.fold.table import fold_for
from tests.support import slow
from tests.support.internals import engine_of

ODD_ONES = {
    "path": {"RINGFOLD_DIRECT_KERNELS": "0"},
    "cpu": {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2"},
}
SIZES = (5, 3000, 70_001)


def awkward(rank, count):
    """Subnormals, which one path flushes, and NaNs, whose sign and payload CPUs choose among."""
    x = np.random.default_rng(rank).standard_normal(count, np.float32)
    x[0::5], x[1::5] = 1e-40 * (rank + 1), [np.nan, -np.nan][rank % 2]
    return x


def digests(group, make):
    options = [{}, {"op": "mean"}, {"op": Reducer(jnp.logaddexp)}, {"compress": "bf16"}]
    options += [{"op": "max"}, {"compress": "int8"}]
    totals = [group.all_reduce(make(group.rank, n), **each) for each in options for n in SIZES]
    for dtype in (jnp.bfloat16, np.complex64):
        totals.append(group.all_reduce(make(group.rank, 3000).astype(dtype)).view(np.uint8))
    return [hashlib.sha256(total).hexdigest() for total in totals]


def identical_folds(group):
    return engine_of(group)._executor._wiring.identical_folds


@pytest.mark.parametrize(("size", "transport"), [(2, "tcp"), slow(3, "auto")])
@pytest.mark.parametrize("difference", ODD_ONES)
def test_all_get_the_same_bits(cluster, difference, size, transport):
    def each(rank):
        return {"env": ODD_ONES[difference] if rank == 1 else {}}

    team = cluster.team(size, each, network=Network(transport))
    found = team.run(digests, awkward)
    assert found == [found[0]] * size and team.run(identical_folds) == [set()] * size


def test_the_order_of_the_fold_is_that_of_workers_that_are_alike(cluster):
    def sums(group):
        random = np.random.default_rng(group.rank)
        return [group.all_reduce(random.standard_normal(n, np.float32)).tobytes() for n in SIZES]

    alike, mixed = (
        cluster.team(3),
        cluster.team(3, lambda r: {"env": ODD_ONES["path"] if r else {}}),
    )
    assert alike.run(sums) == mixed.run(sums)
    assert alike.run(identical_folds) == [{"sum of float32"}] * 3
    obstacles = mixed.run(lambda _: fold_for("sum", np.dtype(np.float32), None).obstacle)
    assert obstacles == [None, *["RINGFOLD_DIRECT_KERNELS is 0"] * 2]
    for total in alike.run(lambda group: group.all_reduce(np.full(9, 1e-40, np.float32))):
        assert (total == np.float32(1e-40) * 3).all()
