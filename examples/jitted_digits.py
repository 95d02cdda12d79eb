"""A whole training step under `jax.jit`, with optax averaging the gradients.

ringfold run -n 4 examples/jitted_digits.py
"""

import digits
import jax
import optax

import ringfold
import ringfold.jax

with ringfold.attach() as group:
    optimizer = ringfold.jax.average_gradients(group, optax.sgd(0.1, momentum=0.9))

    @jax.jit
    def train(params: digits.Params, state: optax.OptState, batch: tuple) -> tuple:
        grads = jax.grad(lambda params: group.size * digits.loss(params, *batch))(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    params = digits.init()
    state = optimizer.init(params)
    for step in range(300):
        params, state = train(params, state, digits.batch(step, group.rank, group.size))
print(digits.report(params))
