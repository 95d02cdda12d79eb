"""Data-parallel training in JAX.

ringfold run -n 4 examples/train_digits.py
"""

import argparse

import digits
import jax
import optax

import ringfold

optimizer = optax.sgd(0.1, momentum=0.9)
loss_and_gradients = jax.jit(jax.value_and_grad(digits.loss))


@jax.jit
def update(params: digits.Params, state: optax.OptState, grads: digits.Params) -> tuple:
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--compress", choices=["bf16", "int8"])
    options = parser.parse_args()

    params = digits.init()
    state = optimizer.init(params)
    with ringfold.attach() as group:
        for step in range(options.steps):
            mine = loss_and_gradients(params, *digits.batch(step, group.rank, group.size))
            loss, grads = group.all_reduce(mine, compress=options.compress)
            params, state = update(params, state, grads)
            if group.rank == 0 and step % 50 == 0:
                print(f"step {step:3}  loss {loss:.4f}")
    print(digits.report(params))


if __name__ == "__main__":
    main()
