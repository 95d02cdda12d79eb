"""DiLoCo: workers train alone, and only now and then average how far they have moved.

ringfold run -n 4 examples/diloco_digits.py
"""

import digits
import jax
import optax

import ringfold

ROUNDS, INNER_STEPS = 15, 20
inner = optax.adamw(3e-3)
outer = optax.sgd(0.7, momentum=0.9, nesterov=True)


@jax.jit
def train(params: digits.Params, state: optax.OptState, batch: tuple) -> tuple:
    updates, state = inner.update(jax.grad(digits.loss)(params, *batch), state, params)
    return optax.apply_updates(params, updates), state


shared = digits.init()
inner_state, outer_state = inner.init(shared), outer.init(shared)
with ringfold.attach() as group:
    for first in range(0, ROUNDS * INNER_STEPS, INNER_STEPS):
        mine = shared
        for step in range(first, first + INNER_STEPS):
            mine, inner_state = train(mine, inner_state, digits.batch(step, group.rank, group.size))
        moved = group.all_reduce(optax.tree.sub(shared, mine), "mean", compress="int8")
        updates, outer_state = outer.update(moved, outer_state)
        shared = optax.apply_updates(shared, updates)
print(digits.report(shared))
