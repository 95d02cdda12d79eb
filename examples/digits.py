"""What the examples share: scikit-learn's handwritten digits, and a small network for them."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

GLOBAL_BATCH = 120

Params = dict[str, jax.Array]

_digits = load_digits()
_order = np.random.default_rng(0).permutation(len(_digits.target))
_images = (_digits.data[_order] / 16).astype(np.float32)
_labels = _digits.target[_order].astype(np.int32)
TRAIN_IMAGES, TEST_IMAGES = _images[:1440], _images[1440:]
TRAIN_LABELS, TEST_LABELS = _labels[:1440], _labels[1440:]


def batch(step: int, rank: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """This worker's share of a global batch that depends on the step alone."""
    rows = np.random.default_rng(step).choice(len(TRAIN_LABELS), GLOBAL_BATCH, replace=False)
    mine = np.array_split(rows, size)[rank]
    return TRAIN_IMAGES[mine], TRAIN_LABELS[mine]


def init(seed: int = 0) -> Params:
    hidden, output = jax.random.split(jax.random.key(seed))
    return {
        "hidden": jax.random.normal(hidden, (64, 256)) / 8,
        "bias": jnp.zeros(256),
        "output": jax.random.normal(output, (256, 10)) / 16,
    }


def logits(params: Params, images: Any) -> jax.Array:
    return jax.nn.relu(images @ params["hidden"] + params["bias"]) @ params["output"]


def loss(params: Params, images: Any, labels: Any) -> jax.Array:
    """These samples' part of the global batch's mean loss. The workers' parts add up to it."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, images), labels)
    return losses.sum() / GLOBAL_BATCH


def report(params: Params) -> str:
    """The test accuracy, and a digest that is equal on workers whose bits are."""
    accuracy = (logits(params, TEST_IMAGES).argmax(axis=1) == TEST_LABELS).mean()
    digest = hashlib.sha256(b"".join(np.asarray(p).tobytes() for p in jax.tree.leaves(params)))
    return f"test accuracy {accuracy:.4f}, parameters {digest.hexdigest()[:12]}"
