"""Elastic training in JAX. Kill any worker, or start another: no step and no sample is lost.

ringfold run -n 4 --restarts 1 examples/elastic_digits.py --kill-at 100
"""

import argparse
import os
import signal
import time

import digits
import jax
import optax
from digits_data import GLOBAL_BATCH, TRAIN_IMAGES, TRAIN_LABELS

import ringfold

SAMPLES = len(TRAIN_LABELS)
optimizer = optax.sgd(0.1, momentum=0.9)
loss_and_gradients = jax.jit(jax.value_and_grad(digits.mean_loss))


@jax.jit
def update(params: digits.Params, momentum: optax.OptState, grads: digits.Params) -> tuple:
    updates, momentum = optimizer.update(grads, momentum)
    return optax.apply_updates(params, updates), momentum


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--checkpoints", metavar="FOLDER")
    parser.add_argument("--pause", type=float, default=0, help="seconds to sleep in each step")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="rank 0 kills itself there")
    options = parser.parse_args()

    params = digits.init()
    momentum = optimizer.init(params)
    # A joiner compiles before it enters, or the others would wait for that.
    update(params, momentum, params)
    for workers in range(1, 6):
        rows = slice(GLOBAL_BATCH // workers)
        loss_and_gradients(params, TRAIN_IMAGES[rows], TRAIN_LABELS[rows])

    with ringfold.Elastic((params, momentum, 0, 0), checkpoints=options.checkpoints) as elastic:
        group, members = elastic.group, ()
        most_workers = 0
        for rows in elastic.shares(SAMPLES, GLOBAL_BATCH, epochs=options.epochs):
            if elastic.step == options.kill_at and group.rank == 0:
                print(f"step {elastic.step:3}  kill -9 {os.getpid()}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

            params, momentum, updates, used = elastic.state
            mine = loss_and_gradients(params, TRAIN_IMAGES[rows], TRAIN_LABELS[rows])
            loss, grads = elastic.mean(mine)
            used += group.all_reduce(len(rows))  # Only to show that none is lost.
            elastic.state = *update(params, momentum, grads), updates + 1, used

            if group.rank == 0 and (elastic.step % 20 == 0 or group.members != members):
                print(f"step {elastic.step:3}  loss {loss:.4f}  workers {group.size}", flush=True)
            members, most_workers = group.members, max(most_workers, group.size)
            # This job is so small that it would be over before a replacement had started.
            is_awaiting = options.kill_at is not None and group.size < most_workers
            time.sleep(0.2 if is_awaiting else options.pause)

    params, _, updates, used = elastic.state
    planned = options.epochs * SAMPLES
    totals = f"{updates} of {planned // GLOBAL_BATCH} steps, {used} of {planned} samples"
    print(f"{totals}, {digits.report(params)}")


if __name__ == "__main__":
    main()
