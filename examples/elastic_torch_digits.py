"""Elastic training in PyTorch: kill any worker, or start another, and no sample is lost.

ringfold run -n 4 --min-workers 2 --restarts 3 examples/elastic_torch_digits.py --pause 0.1
"""

import argparse
import os
import time

import digits_torch as digits
import torch

import ringfold
import ringfold.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pause", type=float, default=0, help="seconds to sleep in each step")
options = parser.parse_args()

torch.manual_seed(0)
torch.set_num_threads(1)
model = digits.network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
progress = {"step": 0}
# With on_loss="raise", the survivors share out a dead worker's samples and redo the step.
with ringfold.attach(on_loss="raise") as group:
    while True:
        ringfold.torch.sync(group, model, optimizer, progress)  # Joiners enter here.
        if (step := progress["step"]) == 300:
            break
        optimizer.zero_grad()
        digits.loss(model, step, group.rank, group.size).backward()
        time.sleep(options.pause)
        try:
            ringfold.torch.average_gradients(group, model)
        except ringfold.MembershipChangedError:
            continue
        optimizer.step()
        progress["step"] += 1
        if step % 10 == 0:
            print(f"step {step}  pid {os.getpid()}  workers {group.size}", flush=True)
print(digits.report(model))
