"""What the PyTorch examples share: a small network for the digits."""

import hashlib

import torch
from digits_data import GLOBAL_BATCH, TEST_IMAGES, TEST_LABELS, batch
from torch import nn


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def loss(model: nn.Module, step: int, rank: int, size: int) -> torch.Tensor:
    """The workers' mean of this is the global batch's mean loss, however it is shared out."""
    images, labels = map(torch.from_numpy, batch(step, rank, size))
    total = nn.functional.cross_entropy(model(images), labels.long(), reduction="sum")
    return total * size / GLOBAL_BATCH


@torch.no_grad()
def report(model: nn.Module) -> str:
    """The test accuracy, and a digest that is equal on workers whose bits are."""
    accuracy = (model(torch.from_numpy(TEST_IMAGES)).argmax(dim=1).numpy() == TEST_LABELS).mean()
    digest = hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).numpy())
    return f"test accuracy {accuracy:.4f}, parameters {digest.hexdigest()[:12]}"
