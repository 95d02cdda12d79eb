"""Elastic training in JAX. Kill any worker, or start another: the job ends as it would have.

python examples/elastic_digits.py --save alone.npz
ringfold run -n 4 --restarts 1 examples/elastic_digits.py --kill-at 100 --compare alone.npz
"""

import argparse
import os
import signal
import time

import digits
import jax
import numpy as np
import optax
from digits_data import GLOBAL_BATCH, TRAIN_IMAGES, TRAIN_LABELS

import ringfold

SAMPLES, MICRO_BATCH = len(TRAIN_LABELS), 10
optimizer = optax.sgd(0.1, momentum=0.9)


@jax.jit
def loss_and_gradients(params: digits.Params, rows: np.ndarray, seed: int) -> tuple:
    images, labels = jax.numpy.asarray(TRAIN_IMAGES)[rows], jax.numpy.asarray(TRAIN_LABELS)[rows]
    kept = jax.random.bernoulli(jax.random.key(seed), 0.9, images.shape)  # Dropout of pixels.
    return jax.value_and_grad(digits.mean_loss)(params, images * kept / 0.9, labels)


@jax.jit
def update(params: digits.Params, momentum: optax.OptState, grads: digits.Params) -> tuple:
    updates, momentum = optimizer.update(grads, momentum)
    return optax.apply_updates(params, updates), momentum


def train(options: argparse.Namespace) -> tuple[digits.Params, int]:
    params = digits.init()
    momentum = optimizer.init(params)
    # A joiner compiles before it enters, or the others would wait for that.
    update(params, momentum, loss_and_gradients(params, np.arange(MICRO_BATCH), 0)[1])

    with ringfold.Elastic((params, momentum), checkpoints=options.checkpoints) as elastic:
        group, members, most_workers = elastic.group, (), 0
        batches = ringfold.Indices(SAMPLES, GLOBAL_BATCH)
        for step in elastic.steps(batches, micro_batch=MICRO_BATCH, epochs=options.epochs):
            params, momentum = elastic.state
            for rows in step:  # This worker's micro-batches, and any that a lost worker left.
                step.add(loss_and_gradients(params, rows, step.seed))
                if (
                    elastic.step == options.kill_at
                    and group.rank == 0
                    and group.size == most_workers
                ):
                    print(f"step {elastic.step:3}  kill -9 {os.getpid()}", flush=True)
                    os.kill(os.getpid(), signal.SIGKILL)
            loss, grads = step.mean()
            elastic.state = update(params, momentum, grads)

            if group.rank == 0 and (elastic.step % 20 == 0 or group.members != members):
                print(f"step {elastic.step:3}  loss {loss:.4f}  workers {group.size}", flush=True)
            members, most_workers = group.members, max(most_workers, group.size)
            # This job is so small that it would be over before a replacement had started.
            is_awaiting = options.kill_at is not None and group.size < most_workers
            time.sleep(0.2 if is_awaiting else options.pause)
    return elastic.state[0], elastic.step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--checkpoints", metavar="FOLDER")
    parser.add_argument("--pause", type=float, default=0, help="seconds to sleep in each step")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="rank 0 kills itself there")
    parser.add_argument("--save", metavar="FILE", help="writes the parameters there")
    parser.add_argument("--compare", metavar="FILE", help="compares them with those of --save")
    options = parser.parse_args()

    params, steps = train(options)
    print(f"{steps} steps, {digits.report(params)}")
    if options.save:
        np.savez(options.save, **params)
    if options.compare:
        saved = np.load(options.compare)
        apart = max(np.abs(params[name] - saved[name]).max() for name in params)
        print(f"no parameter is more than {apart:.1e} from the undisturbed run's")


if __name__ == "__main__":
    main()
