"""`Elastic.steps`: shares by speed, the cost of the checks, a survivor's memory, and ordering."""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.memory import forget_peak, memory_mib
from tests.support.cluster import TORCH, Cluster
from tests.support.jobs import Job, die, me

LONG = 900
"""Seconds to wait for a part."""


@contextlib.contextmanager
def job() -> Iterator[Job]:
    with Cluster(imports=TORCH) as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.own_coordinator()
        yield Job(cluster, Path(folder))


def wide_model(width: int = 2048) -> tuple[Any, Any]:
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(6)))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def speeds() -> None:
    """Three workers cannot compute at once on two cores, so a sleep stands in for a device."""

    def work(micro_batches: int, seconds: float) -> float:
        import torch

        import ringfold.torch

        (model, optimizer), ends = wide_model(128), []
        with ringfold.torch.Elastic(model, optimizer) as elastic:
            source = ringfold.Indices(40 * micro_batches * 4, micro_batches * 4)
            for step in elastic.steps(source, micro_batch=4):
                for rows in step:
                    done = time.monotonic() + seconds * (3 if me() == "w1" else 1)
                    model(torch.ones(len(rows), 128)).square().mean().backward()
                    time.sleep(max(done - time.monotonic(), 0))
                optimizer.step()
                optimizer.zero_grad()
                ends.append(time.monotonic())
        return statistics.mean(b - a for a, b in itertools.pairwise(ends[10:]))

    columns = "even shares (ms)", "step (ms)", "of their joint speed"
    harness.heading("micro-batches of 20 ms, and 60 ms on one worker of 3", *columns)
    with job() as workers:
        for count in (14, 32):
            seconds = max(workers.start(lambda count=count: work(count, 0.02), 3).results(LONG))
            even, joint = -(-count // 3) * 0.06, count * 0.02 / (2 + 1 / 3)
            harness.row(
                count, f"{even * 1e3:.0f}", f"{seconds * 1e3:.0f}", f"{joint / seconds:.2f}"
            )


def checks() -> None:
    def work(steps: int) -> tuple[float, float, int]:
        import torch

        import ringfold.torch
        from ringfold.elastic.checks import Checks

        def timed(name: str) -> None:
            def wrapper(*arguments: Any, **options: Any) -> Any:
                start = time.monotonic()
                result = method(*arguments, **options)
                spent[name].append(time.monotonic() - start)
                return result

            method, spent[name] = getattr(Checks, name), []
            setattr(Checks, name, wrapper)

        spent: dict[str, list[float]] = {}
        for name in ("check", "align", "plain_digest"):
            timed(name)
        model, optimizer = wide_model()
        with ringfold.torch.Elastic(model, optimizer) as elastic:
            start = time.monotonic()
            for step in elastic.steps(ringfold.Indices(16 * steps, 16)):
                for rows in step:
                    model(torch.ones(len(rows), 2048)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        share = sum(map(sum, spent.values())) / (time.monotonic() - start)
        return share, statistics.median(spent["check"]), len(spent["check"])

    harness.heading("25 million parameters", "checks", "each (ms)", "of the time")
    with job() as workers:
        share, seconds, count = max(workers.start(lambda: work(500), 2).results(LONG))
    harness.row("500 steps", count, f"{seconds * 1e3:.0f}", f"{share:.2%}")


def survivor() -> None:
    """The peak of a worker's memory while four train, and from the step in which three die."""

    def peaks(elastic: Any, compute: Callable[[Any, Any], None], update: Any) -> list[float]:
        import ringfold

        found = []
        for step in elastic.steps(ringfold.Indices(64 * 12, 64)):
            if elastic.step in (3, 6):
                found.append(memory_mib("VmHWM"))
                forget_peak()
            for rows in step:
                compute(step, rows)
                if elastic.step == 6 and me() != "w0":
                    die()
            update(step)
        return [found[1], memory_mib("VmHWM")]

    def in_torch(tokens: int) -> list[float]:
        import torch

        import ringfold.torch

        def compute(step: Any, rows: Any) -> None:
            model(torch.ones(len(rows), tokens, 1024)).square().mean().backward()

        model = torch.nn.Sequential(
            *(layer for _ in range(12) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU()))
        )
        optimizer = torch.optim.AdamW(model.parameters())
        with ringfold.torch.Elastic(model, optimizer) as elastic:
            return peaks(elastic, compute, lambda _: (optimizer.step(), optimizer.zero_grad()))

    def in_jax(tokens: int) -> list[float]:
        import jax
        import optax

        import ringfold

        @jax.jit
        @jax.grad
        def gradients(layers: list[Any], x: Any) -> Any:
            for layer in layers:
                x = jax.nn.gelu(x @ layer)
            return (x**2).mean()

        @jax.jit(donate_argnums=0)
        def updated(state: Any, grads: Any) -> Any:
            changes, moments = optimizer.update(grads, state[1], state[0])
            return optax.apply_updates(state[0], changes), moments

        def compute(step: Any, rows: Any) -> None:
            step.add(gradients(elastic.state[0], jax.numpy.ones((len(rows), tokens, 1024))))

        def update(step: Any) -> None:
            elastic.state = updated(elastic.state, step.mean())

        optimizer, layers = optax.adamw(1e-3), [jax.numpy.eye(1024) for _ in range(12)]
        with ringfold.Elastic((layers, optimizer.init(layers))) as elastic:
            return peaks(elastic, compute, update)

    harness.heading("3 of 4 workers die", "peak before (MiB)", "after (MiB)", "growth")
    with job() as workers:
        for name, work in {"torch": in_torch, "JAX": in_jax}.items():
            for tokens in (1, 128):
                before, after = workers.start(lambda w=work, n=tokens: w(n), 4)[0].result(LONG)
                shown = f"{before:.0f}", f"{after:.0f}", f"{after / before - 1:+.1%}"
                harness.row(f"{name}, {tokens} tokens a sample", *shown)


def ordering() -> None:
    """The peak of the memory up to the first batch."""
    samples = 100_000_000

    def work(kind: str, shuffle: bool) -> tuple[float, float]:
        import torch

        import ringfold.torch

        loader = torch.utils.data.DataLoader(range(samples), 256, shuffle)
        source = ringfold.Indices(samples, 256, shuffle=shuffle) if kind == "Indices" else loader
        with ringfold.torch.Elastic(torch.nn.Linear(1, 1)) as elastic:
            forget_peak()
            before, start = memory_mib("VmRSS"), time.monotonic()
            next(iter(loader if kind == "plain DataLoader" else elastic.steps(source)))
            return (memory_mib("VmHWM") - before) * 2**20 / samples, time.monotonic() - start

    harness.heading("100 million samples", "bytes each, shuffled", "seconds", "in order", "seconds")
    with job() as workers:
        for kind in ("plain DataLoader", "DataLoader", "Indices"):
            cells = [
                f"{figure:.1f}"
                for shuffle in (True, False)
                for figure in workers.start(lambda k=kind, s=shuffle: work(k, s), 1)[0].result(LONG)
            ]
            harness.row(kind, *cells)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("speeds", "checks", "survivor", "ordering"):
        globals()[part]()
