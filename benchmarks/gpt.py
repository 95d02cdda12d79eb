"""One worker of the benchmark of local steps: a small GPT under Ringfold, DDP or torchft.

It learns the source of Python's standard library, byte by byte. Every contender gets the same
micro-batches in the same steps. The worker prints one line of JSON when it has finished.
"""

import argparse
import contextlib
import copy
import json
import math
import os
import signal
import sysconfig
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

CONTEXT, HEADS = 64, 4
MICRO_BATCHES_A_STEP, HELD_OUT_SAMPLES = 8, 1024
PEAK_RATE, WARM_UP_STEPS = 8e-3, 60
CURVE_POINTS = 10


def corpus() -> tuple[Tensor, Tensor]:
    """Every twentieth file is held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [each for each in files if each not in files[::20]], files[::20]
    texts = (
        b" ".join(word for file in part for word in file.read_bytes().split()) for part in parts
    )
    training, held_out = (torch.frombuffer(bytearray(text), dtype=torch.uint8) for text in texts)
    return training, held_out


def samples(text: Tensor, count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - CONTEXT, (count, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].long()


class GPT(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.ends = nn.ModuleList(
            [nn.Embedding(256, width), nn.Embedding(CONTEXT, width), nn.LayerNorm(width)]
        )
        self.ends.append(nn.Linear(width, 256))
        shape = width, HEADS, 4 * width, 0.0, "gelu"
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*shape, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        for weight in (each for each in self.parameters() if each.ndim == 2):
            nn.init.normal_(weight, std=0.02)  # As in GPT-2.
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, windows: Tensor) -> Tensor:
        tokens, positions, norm, head = self.ends
        x = tokens(windows[:, :-1]) + positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(head(norm(x)).mT, windows[:, 1:])


class Training:
    """What the contenders' loops share. It keeps copies of the model, to evaluate afterwards."""

    def __init__(self, options: argparse.Namespace) -> None:
        torch.manual_seed(options.seed)
        self.options, self.model = options, GPT(options.width, options.layers)
        self.text, self.held_out = corpus()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.99), fused=True)
        self.copies: list[tuple[float, dict[str, Tensor]]] = []
        self.marks: list[tuple[float, float]] = []
        """At the start of each step, the time and how much of it went on computing."""
        self._computed = 0.0

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """A slow worker stands still for the rest of the time that it is to take."""
        start = time.monotonic()
        yield
        if self.options.slowness > 1:
            time.sleep((self.options.slowness - 1) * (time.monotonic() - start))
        self._computed += time.monotonic() - start

    def begin_step(self, step: int) -> None:
        self.marks.append((time.monotonic(), self._computed))
        if step % -(-self.options.last_step // CURVE_POINTS) == 0:
            self.keep_copy()
        if step == self.options.dies_in:
            os.kill(os.getpid(), signal.SIGKILL)
        cosine = 0.55 + 0.45 * math.cos(math.pi * step / self.options.steps)
        rate = PEAK_RATE * min((step + 1) / WARM_UP_STEPS, cosine)
        self.optimizer.param_groups[0]["lr"] = rate

    def micro_batch(self, number: int) -> Tensor:
        with self.computing():
            return samples(self.text, self.options.micro_batch, self.options.seed << 32 | number)

    def own_micro_batches(self, step: int) -> list[Tensor]:
        numbers = range(step * MICRO_BATCHES_A_STEP, (step + 1) * MICRO_BATCHES_A_STEP)
        return list(map(self.micro_batch, numbers[self.options.rank :: 2]))

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def keep_copy(self) -> None:
        self.copies.append((time.monotonic(), copy.deepcopy(self.model.state_dict())))

    @torch.no_grad()
    def report(self) -> dict[str, Any]:
        self.keep_copy()
        (start, earlier), (end, computed) = self.marks[len(self.marks) // 4], self.marks[-1]
        windows, curve = samples(self.held_out, HELD_OUT_SAMPLES, 0), []
        for at, state in self.copies[1:] if self.options.rank == 0 else ():
            self.model.load_state_dict(state)
            loss = torch.stack([self.model(each) for each in windows.split(16)]).mean()
            curve.append((at - self.marks[0][0], float(loss)))
        return {"curve": curve, "computing": (computed - earlier) / (end - start)}


def under_ringfold(training: Training) -> None:
    import ringfold.torch

    options, model = training.options, training.model
    local = None if options.local is None else ringfold.Local(**options.local)
    settings = {"local": local, "compress": options.compress}
    with ringfold.torch.Elastic(model, training.optimizer, **settings) as elastic:
        loop = {"accumulate": MICRO_BATCHES_A_STEP, "max_steps": options.last_step}
        for step in elastic.steps(training.micro_batch, **loop):
            training.begin_step(elastic.step)
            for windows in step:
                with training.computing():
                    model(windows).backward()
            with training.computing():
                training.update()


def under_ddp(training: Training) -> None:
    torch.distributed.init_process_group("gloo", rank=training.options.rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(training.model)
    for step in range(training.options.last_step):
        training.begin_step(step)
        *first, last = batches = training.own_micro_batches(step)
        for windows in first:
            with model.no_sync():
                (model(windows) / len(batches)).backward()
        (model(last) / len(batches)).backward()
        training.update()


def under_torchft(training: Training) -> None:
    """Its fragments are modules, and each must have merged before the next begins."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    options, model, address = training.options, training.model, os.environ["OWN_ADDRESS"]
    store = torch.distributed.TCPStore(address, 0, is_master=True, wait_for_workers=False)
    place = {"store_addr": address, "store_port": store.port, "hostname": address}
    manager = Manager(
        ProcessGroupGloo(timedelta(seconds=60)),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        init_sync=False,
        **place,
    )
    fragments, local = [model.ends, *model.blocks], options.local
    outer = [
        torch.optim.SGD(each.parameters(), local["lr"], local["momentum"], nesterov=True)
        for each in fragments
    ]
    settings = {"fragment_sync_delay": local["delay"], "fragment_update_alpha": local["blend"]}
    settings |= {"use_bucketization": True, "bucket_cap_mb": 16, "pin_memory": False}
    with DiLoCo(manager, fragments, training.optimizer, outer, local["steps"], **settings):
        for step in range(options.last_step):
            training.begin_step(step)
            for windows in (batches := training.own_micro_batches(step)):
                with training.computing():
                    (model(windows) / len(batches)).backward()
            training.update()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=["ringfold", "ddp", "torchft"])
    parser.add_argument("settings", type=json.loads)
    given = parser.parse_args()
    defaults = {"local": None, "compress": None, "slowness": 1, "dies_in": None, "seed": 0}
    defaults |= {"width": 64, "layers": 2, "micro_batch": 8}
    torch.set_num_threads(1)
    training = Training(argparse.Namespace(**defaults | given.settings))
    globals()[f"under_{given.contender}"](training)
    print(json.dumps(training.report()), flush=True)
    os._exit(0)  # torchft's threads would keep it alive.


if __name__ == "__main__":
    main()
