"""PyTorch DDP. Only the import and the backend's name differ from a job on Gloo.

torchrun --nproc-per-node 2 examples/ddp_digits.py
"""

import digits_torch as digits
import torch
import torch.distributed as dist

import ringfold.torch  # noqa: F401 (it registers the backend)

dist.init_process_group("ringfold")
model = torch.nn.parallel.DistributedDataParallel(digits.network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(300):
    optimizer.zero_grad()
    digits.loss(model, step, dist.get_rank(), dist.get_world_size()).backward()
    optimizer.step()
print(digits.report(model.module))
dist.destroy_process_group()
