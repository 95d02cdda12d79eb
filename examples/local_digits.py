"""Local steps in JAX: the workers train apart, and merge in the background. Any of them may die.

ringfold run -n 4 examples/local_digits.py
"""

import digits
import jax
import optax
from digits_data import GLOBAL_BATCH, TRAIN_IMAGES, TRAIN_LABELS

import ringfold

optimizer = optax.adamw(3e-3)
gradients = jax.jit(jax.grad(digits.mean_loss))


@jax.jit
def update(state: dict, grads: digits.Params) -> dict:
    updates, moments = optimizer.update(grads, state["moments"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "moments": moments}


params = digits.init()
state = {"params": params, "moments": optimizer.init(params)}
local = ringfold.Local(steps=20)
with ringfold.Elastic(state, local=local, parameters="params", compress="int8") as elastic:
    batches = ringfold.Indices(len(TRAIN_LABELS), GLOBAL_BATCH)
    for step in elastic.steps(batches, micro_batch=10, epochs=25):
        for rows in step:
            step.add(gradients(elastic.state["params"], TRAIN_IMAGES[rows], TRAIN_LABELS[rows]))
        elastic.state = update(elastic.state, step.mean())  # The mean of this worker's own.
print(digits.report(elastic.state["params"]))
