"""PyTorch DDP. Only the import and the backend's name differ from a job on Gloo.

torchrun --nproc-per-node 2 examples/ddp_digits.py
"""

import hashlib

import torch
import torch.distributed as dist
from digits_data import GLOBAL_BATCH, TEST_IMAGES, TEST_LABELS, batch
from torch import nn

import ringfold.torch  # noqa: F401 (it registers the backend)

dist.init_process_group("ringfold")
rank, size = dist.get_rank(), dist.get_world_size()
network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(300):
    images, labels = map(torch.from_numpy, batch(step, rank, size))
    optimizer.zero_grad()
    total = nn.functional.cross_entropy(model(images), labels.long(), reduction="sum")
    (total * size / GLOBAL_BATCH).backward()  # The workers' mean of this is the batch's mean loss.
    optimizer.step()
dist.destroy_process_group()

with torch.no_grad():
    accuracy = (network(torch.from_numpy(TEST_IMAGES)).argmax(dim=1).numpy() == TEST_LABELS).mean()
    digest = hashlib.sha256(nn.utils.parameters_to_vector(network.parameters()).numpy())
print(f"test accuracy {accuracy:.4f}, parameters {digest.hexdigest()[:12]}")
