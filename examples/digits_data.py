"""scikit-learn's handwritten digits, in global batches that depend on the step alone."""

import numpy as np
from sklearn.datasets import load_digits

GLOBAL_BATCH = 120

_digits = load_digits()
_order = np.random.default_rng(0).permutation(len(_digits.target))
_images = (_digits.data[_order] / 16).astype(np.float32)
_labels = _digits.target[_order].astype(np.int32)
TRAIN_IMAGES, TEST_IMAGES = _images[:1440], _images[1440:]
TRAIN_LABELS, TEST_LABELS = _labels[:1440], _labels[1440:]


def batch(step: int, rank: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """This worker's share of the step's batch."""
    rows = np.random.default_rng(step).choice(len(TRAIN_LABELS), GLOBAL_BATCH, replace=False)
    mine = np.array_split(rows, size)[rank]
    return TRAIN_IMAGES[mine], TRAIN_LABELS[mine]
