"""Elastic training in JAX: kill any worker, or start another, and no step is lost.

    ringfold run -n 4 --min-workers 2 --restarts 3 examples/elastic_digits.py --pause 0.1

The global batch depends on the step alone, so the run learns the same however many share it.
"""

import argparse
import os
import time

import digits
import jax
import optax

import ringfold

optimizer = optax.sgd(0.1, momentum=0.9)
loss_and_gradients = jax.jit(jax.value_and_grad(digits.loss))


@jax.jit
def update(params: digits.Params, momentum: optax.OptState, grads: digits.Params) -> tuple:
    updates, momentum = optimizer.update(grads, momentum)
    return optax.apply_updates(params, updates), momentum


def initial_state() -> tuple:
    params = digits.init()
    return 0, params, optimizer.init(params)


def train(group: ringfold.Group, state: tuple, steps: int, pause: float = 0) -> tuple:
    while True:
        step, params, momentum = state = group.sync(state)  # Joiners enter here.
        if step == steps:
            return state
        mine = loss_and_gradients(params, *digits.batch(step, group.rank, group.size))
        time.sleep(pause)
        try:
            loss, grads = group.all_reduce(mine)
        except ringfold.MembershipChangedError:
            continue
        state = step + 1, *update(params, momentum, grads)
        if step % 10 == 0:
            line = f"step {step}  loss {loss:.4f}  pid {os.getpid()}  workers {group.size}"
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--pause", type=float, default=0, help="seconds to sleep in each step")
    options = parser.parse_args()

    state = initial_state()
    # With on_loss="raise", the survivors share out a dead worker's samples and redo the sum.
    with ringfold.attach(on_loss="raise") as group:
        _, params, _ = train(group, state, options.steps, options.pause)
    print(digits.report(params))


if __name__ == "__main__":
    main()
