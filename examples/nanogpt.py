"""A small GPT learns Python's own manual, character by character, in the manner of nanoGPT.

python examples/nanogpt.py
ringfold run -n 4 --restarts 3 examples/nanogpt.py --checkpoints ckpt

Both commands print the same losses, whichever workers you kill meanwhile.
"""

import argparse
import math
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import ringfold.torch

CONTEXT, WIDTH, HEADS, LAYERS, DROPOUT = 64, 96, 4, 3, 0.1
BATCH, BATCHES_A_STEP, HELD_OUT_BATCHES = 8, 4, 16
PEAK_RATE, WARM_UP_STEPS = 3e-3, 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--evaluate-every", type=int, default=100, metavar="STEPS")
parser.add_argument("--checkpoints", metavar="FOLDER")
options = parser.parse_args()

text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
training_text, held_out_text = text.tensor_split([len(text) * 9 // 10])


def get_batch(tokens: Tensor) -> tuple[Tensor, Tensor]:
    starts = torch.randint(len(tokens) - CONTEXT, (BATCH, 1))
    windows = tokens[starts + torch.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        shape = WIDTH, HEADS, 4 * WIDTH, DROPOUT, "gelu"
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*shape, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128, bias=False)
        self.tokens.weight = self.head.weight
        nn.init.normal_(self.positions.weight, std=0.02)
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(inputs) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(x)).mT, targets)


def learning_rate(step: int) -> float:
    cosine = 0.55 + 0.45 * math.cos(math.pi * step / options.steps)
    return PEAK_RATE * min((step + 1) / WARM_UP_STEPS, cosine)


@torch.no_grad()
def held_out_loss(_: int) -> float:
    return model(*get_batch(held_out_text)).item()


torch.manual_seed(0)
model = GPT()
optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0.1)
best = {"loss": math.inf}

with ringfold.torch.Elastic(model, optimizer, best, checkpoints=options.checkpoints) as elastic:
    # Each batch is drawn under a seed of its own, so it does not matter who draws it.
    steps = elastic.steps(
        lambda _: get_batch(training_text), accumulate=BATCHES_A_STEP, max_steps=options.steps
    )
    for step in steps:
        optimizer.param_groups[0]["lr"] = learning_rate(elastic.step)
        for inputs, targets in step:
            loss = model(inputs, targets)
            loss.backward()
            step.add(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        if (done := elastic.step + 1) % options.evaluate_every == 0:
            model.eval()
            held_out = sum(elastic.map(held_out_loss, range(HELD_OUT_BATCHES))) / HELD_OUT_BATCHES
            model.train()
            best["loss"] = min(best["loss"], held_out)
            if elastic.group.rank == 0:
                print(f"step {done:4}  loss {step.mean():.4f}  held out {held_out:.4f}", flush=True)
print(f"best held-out loss {best['loss']:.4f}")
