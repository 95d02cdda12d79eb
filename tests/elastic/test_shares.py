"""The arithmetic of shares and of owed samples, with no processes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfold.elastic.orders import Permutations
from ringfold.elastic.progress import Loop, Progress, owing
from ringfold.elastic.shares import Share, Split, correction
from tests.support.jobs import assert_all_used


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.integers(1, 2), st.data())
def test_scaled_means_add_up_to_the_mean_of_the_survivors_samples(length, size, parts, least, data):
    batch, members = np.arange(length), tuple(range(10, 10 + size))
    survivors = tuple(sorted(data.draw(st.sets(st.sampled_from(members), min_size=1))))
    shares = {
        member: [Share(batch, 0, members, rank, Split(i, parts, least)) for i in range(parts)]
        for rank, member in enumerate(members)
    }
    taken = [s.indices for each in shares.values() for s in each if not s.is_empty]
    assert np.concatenate(taken).tolist() == batch.tolist()
    assert min(map(len, taken)) >= min(least, length)

    kept = [share for member in survivors for share in shares[member]]
    used = [i for share in kept if not share.is_empty for i in share.indices]
    assert sorted([*used, *(i for each in kept[0].unused(survivors) for i in each)]) == list(batch)
    mean = np.mean([share.indices.mean() * share.weights.factor(size) for share in kept])
    mean *= correction([kept[0].weights], size, survivors)
    assert mean == pytest.approx(np.mean(used) if used else 0)


@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 3), st.randoms(use_true_random=False))
def test_every_sample_is_used_once_an_epoch_or_still_owed(samples, batch_size, epochs, random):
    order = Permutations(samples, batch_size, True, 7)
    progress, batches = Progress().in_next_loop(0, order.terms), []
    loop = Loop(order, progress, epochs)
    while loop.has_more(progress):
        batch, progress = loop.take(Progress.decode(progress.encode()))
        cut = random.randint(0, len(batch))
        batches.append(batch[:cut])
        progress = owing(progress, [batch[cut:]])
    assert len(batches) == epochs * -(-samples // batch_size)
    assert_all_used(batches, progress.owed, samples, epochs, batch_size)


def test_owed_samples_wait_for_the_next_loop_over_their_data():
    training, validation = (Permutations(samples, 4, True, 0).terms for samples in (9, 5))
    progress = owing(Progress().in_next_loop(0, training), [np.array([7, 8])])
    between = Progress.decode(progress.in_next_loop(1, validation).encode())
    assert (between.owed, between.in_next_loop(2, training).owed) == ((), (7, 8))


def test_the_order_never_changes_since_checkpoints_rely_on_it():
    assert Permutations(8, 4, True, 0).epoch(2**40 + 3, 1).indices.tolist() == [
        0,
        3,
        6,
        1,
        7,
        5,
        2,
        4,
    ]
