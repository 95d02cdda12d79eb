"""Waits that could last for ever end in time, with an error that names the cause."""

import contextlib
import os
import resource
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ringfold.jax
from ringfold import AttachError, Network, RingfoldError, WorkerLostError
from ringfold.member import enrolment
from tests.faults.calls import assert_all
from tests.support.cluster import wait_until
from tests.support.internals import native_queue


def signal_once_in_a_call(group, number):
    def send():
        wait_until(lambda: native_queue(group).entered > native_queue(group).finished)
        os.kill(os.getpid(), number)

    threading.Thread(target=send).start()


def long_program(group):
    """It has run once. JAX runs a program this large on another thread."""
    program, x = jax.jit(lambda x: ringfold.jax.all_reduce(x @ x, group)), jnp.ones((300, 300))
    program(x).block_until_ready()
    return lambda: program(x)


def test_a_call_from_a_handler_that_interrupted_one_raises_and_harms_nothing(cluster, tmp_path):
    def interrupted(group):
        program, errors, handled = long_program(group), [], tmp_path / "handled"

        def handler(*_):
            queued = group.barrier_async()
            for call in (group.barrier, lambda: group.all_reduce(x), queued.result, program):
                with pytest.raises(RingfoldError) as failure:
                    call()
                errors.append(str(failure.value))
            handled.touch()

        group.all_reduce(x := np.ones(1))
        if group.rank == 0:
            signal.signal(signal.SIGTERM, handler)
            signal_once_in_a_call(group, signal.SIGTERM)
        else:
            wait_until(handled.exists)
        assert group.all_reduce(x) == 2
        if group.rank == 1:
            group.barrier()
        return group.all_reduce(x), ["signal's handler" in error for error in errors]

    assert cluster.team(2).run(interrupted) == [(2, [True] * 4), (2, [])]


def test_closing_gives_a_pending_jitted_call_a_bounded_time(cluster):
    def close(group):
        program = long_program(group)
        if group.rank == 0:
            enrolment._DRAIN_SECONDS = 0.5
            pending = program()
            group.close()
            with pytest.raises(jax.errors.JaxRuntimeError, match="the group is closed"):
                pending.block_until_ready()

    cluster.team(2).start(close).results(30)


def test_ctrl_c_frees_a_thread_that_reads_a_pending_jitted_result(cluster):
    def read(group):
        program = long_program(group)
        if group.rank == 0:
            pending = program()
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt), contextlib.suppress(jax.errors.JaxRuntimeError):
                np.asarray(pending)

    team = cluster.team(2)
    team.start(read).results(30)
    assert_all(team[1:].attempt(lambda g: g.barrier()), WorkerLostError, "KeyboardInterrupt")


def test_a_ctrl_c_that_the_program_has_caught_ends_no_later_call(cluster):
    def carry_on(group):
        long_program(group)().block_until_ready()
        if group.rank == 0:
            with contextlib.suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        else:
            time.sleep(1.5)
        return group.all_reduce_async(1).result()

    assert cluster.team(2).run(carry_on) == [2, 2]


def test_calls_from_a_handler_never_block_the_calls_that_it_interrupts(cluster):
    def interrupted(group):
        x, handled = np.ones(3, int), []

        def handler(*_):
            with contextlib.suppress(RingfoldError):
                group.all_reduce(x)
            handled.append(None)
            signal.setitimer(signal.ITIMER_REAL, 1e-4 * (len(handled) < 3000))

        group.all_reduce_async(x).result()
        signal.signal(signal.SIGALRM, handler)
        handler()
        while len(handled) < 3000:
            group.all_reduce_async(x).result()

    cluster.team(1).run(interrupted)


def use_up_descriptors(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.suppress(OSError):
        while True:
            os.open(os.devnull, os.O_RDONLY)


@pytest.mark.parametrize("starved", [1, 3], ids=["a dialer", "an acceptor"])
def test_running_out_of_descriptors_is_named_on_every_worker(cluster, starved):
    team = cluster.team(4, network=Network("tcp"))
    team.run(lambda group: group.barrier())
    team[starved].run(use_up_descriptors)
    errors = team.start(lambda group: group.all_to_all(np.ones((4, 9999)))).outcomes(20)
    assert_all(errors, RingfoldError, "Too many open files", "ulimit -n")


def test_running_out_of_descriptors_is_named_by_recv_and_attach(cluster):
    receiver, sender = team = cluster.team(2)
    team.run(lambda group: group.recv(0, 0) if group.rank else group.send(0, 1))
    receiver.run(use_up_descriptors)
    sender.start(lambda group: group.send(0, 0))
    errors = [receiver.start(lambda group: group.recv(0, 1)).outcome(20)]
    assert_all(errors, RingfoldError, "Too many open files")
    errors = [receiver.start_attach(cluster.coordinator.address, workers=1).outcome(20)]
    assert_all(errors, AttachError, "Too many open files")
