"""Asynchronous calls, tuple handles, and the pool behind them."""

import asyncio
import ctypes

import numpy as np
import pytest

import ringfold
from ringfold import _native
from ringfold.values.pool import pool
from tests.support.cluster import wait_until

MIB = 2**20


@pytest.fixture(scope="module")
def pair(lasting_cluster):
    return lasting_cluster.team(2)


@pytest.fixture(scope="module")
def group(shared_coordinator):
    with ringfold.attach(shared_coordinator.address, job="handles", workers=1) as group:
        yield group


@pytest.fixture
def triple(group):
    return group.all_reduce_async(tuple(np.full(MIB, i, np.uint8) for i in range(3)))


def test_calls_run_in_the_order_made(pair):
    def mixed(group):
        handles = [group.all_reduce_async(i) for i in range(20)]
        assert group.all_reduce(100) == 200 and all(handle.done() for handle in handles)
        return [handle.result() for handle in reversed(handles)], handles[0].members

    assert pair.run(mixed) == [(list(range(38, -1, -2)), ("w0", "w1"))] * 2


def test_a_result_can_time_out_and_come_later(pair):
    def impatient(group):
        handle = group.all_reduce_async(1)
        with pytest.raises(TimeoutError):
            handle.result(timeout=0.01)
        assert not handle.done()
        group.send(0, 1)
        return handle.result()

    pair[0].start(impatient)
    pair[1].start(lambda group: group.all_reduce(group.recv(0, 0) + 1))
    assert pair.results() == [2, 2]


def test_a_handle_can_be_awaited(pair):
    async def both(group):
        return await asyncio.gather(group.all_reduce_async(1), group.broadcast_async(group.rank))

    assert pair.run(lambda group: asyncio.run(both(group))) == [[2, 0]] * 2


def test_a_started_call_needs_no_gil(pair, tmp_path):
    def reduce(group, then):
        x = np.ones(8 * MIB, np.float32)
        group.all_reduce(x)
        handle = group.all_reduce_async(x)
        then(handle)
        return handle.result().min()

    def hold_the_gil_until_told(_):
        ctypes.PyDLL(None).system(f"until [ -e {tmp_path}/done ]; do sleep 0.01; done".encode())

    pair[0].start(reduce, hold_the_gil_until_told)
    try:
        assert pair[1].start(reduce, lambda _: None).result(20) == 2
    finally:
        (tmp_path / "done").touch()
    assert pair[0].result() == 2


def test_deconstructing_copies_nothing_and_keeps_the_tuple(triple):
    elements = [handle.result() for handle in triple.deconstruct()]
    assert [element[0] for element in elements] == [0, 1, 2]
    assert all(map(np.shares_memory, elements, triple.result()))


def test_deconstructing_twice_gives_independent_handles(triple):
    first, second = triple.deconstruct(), triple.deconstruct()
    for handle in [*first, triple, second[0]]:
        handle.release()
    assert [handle.result()[0] for handle in second[1:]] == [1, 2]


def test_an_element_that_stands_twice_has_two_new_handles_on_one_buffer(group):
    handle = group.all_reduce_async(np.ones(4))
    left, right = ringfold.pack(handle, handle).deconstruct()
    assert len({id(handle), id(left), id(right)}) == 3
    assert np.shares_memory(left.result(), right.result())
    handle.release()
    left.release()
    assert right.result().sum() == 4


def test_nested_tuples_come_apart_a_level_at_a_time(group, triple):
    inner, last = ringfold.pack(triple, group.all_reduce_async([1, (2, 3)])).deconstruct()
    assert len(inner.deconstruct()) == 3
    assert [handle.result() for handle in last.deconstruct()[1].deconstruct()] == [2, 3]


def test_misuse_is_named(group, triple):
    with pytest.raises(TypeError, match="is not a tuple"):
        group.all_reduce_async(np.ones(2)).deconstruct()
    triple.release()
    for use in (triple.deconstruct, triple.result, lambda: ringfold.pack(triple)):
        with pytest.raises(ValueError, match="released"):
            use()


def test_a_buffer_returns_with_its_last_handle_and_its_last_array(group, triple):
    elements = triple.deconstruct()
    view = elements[0].result()[:1]
    group.barrier_async().result()
    held = pool.live_bytes

    def returned():
        return (held - pool.live_bytes) // MIB

    triple.release()
    assert returned() == 0
    elements[1].release()
    assert returned() == 1
    elements[0].release()
    assert returned() == 1
    del view
    assert returned() == 2


def test_a_finished_call_pins_nothing(group):
    before = pool.live_bytes
    handle = group.all_reduce_async(np.ones(MIB))
    handle.result()
    handle.release()
    wait_until(lambda: pool.live_bytes <= before, seconds=5)


def test_the_pool_reuses_has_a_bound_and_gives_memory_back(cluster):
    def take(nbytes):
        return _native.allocate([nbytes], np.dtype(np.uint8))

    def use_the_pool(_):
        pool = _native.result_pool
        pool.set_limits(4 * MIB, 2 * MIB)
        blocks = [take(MIB) for _ in range(6)]
        assert all(block.ctypes.data % 64 == 0 for block in blocks)
        del blocks
        assert (pool.live_bytes, pool.idle_bytes) == (0, 4 * MIB)
        reused = take(MIB)
        assert pool.idle_bytes == 3 * MIB
        other_size = take(3 * MIB)
        assert pool.idle_bytes == 2 * MIB
        del reused, other_size
        pool.release_idle(0)
        return pool.idle_bytes

    assert cluster.worker().run(use_the_pool) == 0
