"""Elastic training in PyTorch. Only the three marked lines differ from a script for one process.

ringfold run -n 4 --restarts 3 examples/elastic_torch_digits.py
"""

import digits_torch as digits
import torch
from digits_data import GLOBAL_BATCH, TRAIN_IMAGES, TRAIN_LABELS
from torch.utils.data import DataLoader, TensorDataset

import ringfold.torch  # 1

torch.manual_seed(0)
torch.set_num_threads(1)
model = digits.network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
dataset = TensorDataset(torch.from_numpy(TRAIN_IMAGES), torch.from_numpy(TRAIN_LABELS).long())
loader = DataLoader(dataset, GLOBAL_BATCH, shuffle=True)

with ringfold.torch.Elastic(model, optimizer) as elastic:  # 2
    for images, labels in elastic.batches(loader, epochs=25):  # 3
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
print(digits.report(model))
