"""Flax NNX, with dropout. The model and its optimizer are changed in place, on joiners too.

ringfold run -n 3 --restarts 2 examples/nnx_digits.py
"""

import jax
import numpy as np
import optax
from digits_data import GLOBAL_BATCH, TEST_IMAGES, TEST_LABELS, TRAIN_IMAGES, TRAIN_LABELS
from flax import nnx

import ringfold


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden, self.output = nnx.Linear(64, 128, rngs=rngs), nnx.Linear(128, 10, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.output(self.dropout(nnx.gelu(self.hidden(images))))


@nnx.jit
@nnx.grad
def gradients(model: Network, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def update(model: Network, optimizer: nnx.Optimizer, grads: nnx.State) -> None:
    optimizer.update(model, grads)


def count_correct(rows: np.ndarray) -> int:
    return int((model(TEST_IMAGES[rows]).argmax(axis=1) == TEST_LABELS[rows]).sum())


model = Network(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
training = ringfold.Indices(len(TRAIN_LABELS), GLOBAL_BATCH)
test = ringfold.Indices(len(TEST_LABELS), 51, shuffle=False)

with ringfold.Elastic((model, optimizer)) as elastic:
    for epoch in elastic.epochs(8):
        model.train()
        for step in elastic.steps(training, micro_batch=20):
            for rows in step:
                step.add(gradients(model, TRAIN_IMAGES[rows], TRAIN_LABELS[rows]))
            update(model, optimizer, step.mean())

        model.eval()
        accuracy = sum(elastic.map(count_correct, test)) / len(TEST_LABELS)
        if elastic.group.rank == 0:
            print(f"epoch {epoch}  test accuracy {accuracy:.4f}", flush=True)
