"""A tiny GPT-2, and texts of different lengths."""

import numpy as np

SAMPLES, LENGTH, WORDS = 25, 8, 32
IMPORTS = ("ringfold.accelerate", "ringfold.transformers", "transformers.models.gpt2.modeling_gpt2")


def texts():
    """The first token says which it is."""
    random = np.random.RandomState(0)
    rows = [[i, *random.randint(0, WORDS, LENGTH - 1).tolist()] for i in range(SAMPLES)]
    labels = [row[: 2 + i % 7] + [-100] * (6 - i % 7) for i, row in enumerate(rows)]
    return [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]


def gpt2(dropout=0.0):
    import transformers

    transformers.set_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": WORDS, "n_positions": LENGTH}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def weights(model):
    return [each.detach().numpy() for each in model.parameters()]


def assert_close(ours, theirs):
    import torch

    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4, check_dtype=False)
