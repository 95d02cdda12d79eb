"""What the JAX examples share: a small network for the digits."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from digits_data import GLOBAL_BATCH, TEST_IMAGES, TEST_LABELS, batch

__all__ = ["Params", "batch", "init", "loss", "mean_loss", "report"]

Params = dict[str, jax.Array]


def init(seed: int = 0) -> Params:
    hidden, output = jax.random.split(jax.random.key(seed))
    return {
        "hidden": jax.random.normal(hidden, (64, 256)) / 8,
        "bias": jnp.zeros(256),
        "output": jax.random.normal(output, (256, 10)) / 16,
    }


def logits(params: Params, images: Any) -> jax.Array:
    return jax.nn.relu(images @ params["hidden"] + params["bias"]) @ params["output"]


def mean_loss(params: Params, images: Any, labels: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, images), labels).mean()


def loss(params: Params, images: Any, labels: Any) -> jax.Array:
    """These samples' part of the global batch's mean loss. The workers' parts add up to it."""
    return mean_loss(params, images, labels) * len(labels) / GLOBAL_BATCH


def report(params: Params) -> str:
    """The test accuracy, and a digest that is equal on workers whose bits are."""
    accuracy = (logits(params, TEST_IMAGES).argmax(axis=1) == TEST_LABELS).mean()
    digest = hashlib.sha256(b"".join(np.asarray(p).tobytes() for p in jax.tree.leaves(params)))
    return f"test accuracy {accuracy:.4f}, parameters {digest.hexdigest()[:12]}"
