"""What checkpoints and joins cost at 1 GiB of state, each against its peer in the same process."""

import itertools
import statistics
import sys
import time
from typing import Any

from benchmarks import harness
from benchmarks.memory import forget_peak, memory_mib
from benchmarks.steps import LONG, job
from tests.support.jobs import admit, await_checkpoint, folder, me

LAYER_MIB = 16
STATE_MIB = 1024


def parts(trained_mib: int, frozen_mib: int = 0) -> tuple[Any, Any]:
    """AdamW's two moments count, so a third of `trained_mib` is parameters."""
    import torch

    def layers(mib: float) -> Any:
        count = round(mib / LAYER_MIB)
        return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(count)))

    model = torch.nn.ModuleList([layers(frozen_mib).requires_grad_(False), layers(trained_mib / 3)])
    return model, torch.optim.AdamW(model[1].parameters(), fused=True)


def arrays_of(model: Any, optimizer: Any) -> list[Any]:
    moments = (tensor for each in optimizer.state.values() for tensor in each.values())
    return [tensor.detach() for tensor in (*model.parameters(), *moments)]


def train(elastic: Any, model: Any, optimizer: Any, steps: int, between: Any) -> list[float]:
    """Returns the time before each step but the first, from the end of the one before."""
    import torch

    gaps, ended = [], 0.0
    for step in elastic.steps([torch.ones(1, 2048)] * 2 * steps, accumulate=2):
        gaps.append(time.monotonic() - ended)
        between(elastic)
        for x in step:
            model[1](x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ended = time.monotonic()
    return [*gaps[1:], time.monotonic() - ended]


def timed(function: Any) -> float:
    start = time.monotonic()
    function()
    return time.monotonic() - start


def saving(trained_mib: int, frozen_mib: int) -> tuple[list[float], list[float], float]:
    """Each save's pause and its whole time, and the time of a copy of the state."""
    import ringfold.torch

    def between(elastic: Any) -> None:
        writes.append(timed(lambda: await_checkpoint(elastic)))
        elastic.group.barrier()

    (model, optimizer), writes = parts(trained_mib, frozen_mib), list[float]()
    place = folder() / "saved"
    with ringfold.torch.Elastic(model, optimizer, checkpoints=place, checkpoint_every=0) as elastic:
        pauses = train(elastic, model, optimizer, 7, between)[:-1]
    arrays = arrays_of(model, optimizer)
    copies = [timed(lambda: [each.clone() for each in arrays]) for _ in range(3)]
    wholes = [pause + write for pause, write in zip(pauses, writes[1:], strict=True)]
    return pauses, wholes, statistics.median(copies)


def pauses() -> None:
    columns = "a copy (ms)", "first pause (ms)", "later ones (ms)", "of a copy"
    harness.heading("a background save of 1 GiB", *columns)
    for count in (1, 2):
        with job() as workers:
            (first, *later), _, copy = workers.start(lambda: saving(STATE_MIB, 0), count)[0].result(
                LONG
            )
        pause = statistics.median(later)
        harness.row(
            f"{count} workers",
            *(f"{x * 1e3:.0f}" for x in (copy, first, pause)),
            f"{pause / copy:.2f}",
        )


def frozen() -> None:
    harness.heading("48 MiB that train, on a frozen base of", "pause (ms)", "whole save (ms)")
    for mib in (0, 256, STATE_MIB):
        with job() as workers:
            *times, _ = workers.start(lambda mib=mib: saving(48, mib), 1)[0].result(LONG)
        harness.row(f"{mib} MiB", *(f"{statistics.median(x[1:]) * 1e3:.0f}" for x in times))


def resumes() -> None:
    """The peak counts from before the script makes its model, to the end of the resume."""

    def in_torch(trained_mib: int, frozen_mib: int) -> float:
        import ringfold.torch

        with ringfold.torch.Elastic(*parts(48)):  # The first imports JAX, and compiles kernels.
            forget_peak()
        before = memory_mib("VmRSS")
        model, optimizer = parts(trained_mib, frozen_mib)
        with ringfold.torch.Elastic(model, optimizer, checkpoints=folder() / "saved") as elastic:
            peak = memory_mib("VmHWM") - before
            train(elastic, model, optimizer, 1, lambda _: None)
        return peak / (sum(each.nbytes for each in arrays_of(model, optimizer)) >> 20)

    def in_jax() -> float:
        import jax

        import ringfold

        with ringfold.Elastic(jax.numpy.ones(1)):
            forget_peak()
        before = memory_mib("VmRSS")
        state = [jax.numpy.ones((2048, 2048)) for _ in range(STATE_MIB // LAYER_MIB)]
        with ringfold.Elastic(state, checkpoints=folder() / "saved") as elastic:
            peak = memory_mib("VmHWM") - before
            for _ in elastic.shares(1, 1):
                elastic.state = [each + 1 for each in elastic.state]
        return peak / STATE_MIB

    harness.heading("a resume of 1 GiB", "peak, over the state's size")
    kinds = {
        "torch, with AdamW": lambda: in_torch(STATE_MIB, 0),
        "torch, mostly frozen": lambda: in_torch(48, STATE_MIB - 48),
        "JAX": in_jax,
    }
    for name, work in kinds.items():
        with job() as workers:
            _, peak = (workers.start(work, 1)[0].result(LONG) for _ in range(2))
        harness.row(name, f"{peak:.2f}")


def joins() -> None:
    def work() -> tuple[float, float, float]:
        import ringfold.torch

        def between(elastic: Any) -> None:
            if me() == "w0" and elastic.step == 1:
                admit(elastic, "joiner")
                time.sleep(1)

        model, optimizer = parts(STATE_MIB)
        with ringfold.torch.Elastic(model, optimizer) as elastic:
            gaps = train(elastic, model, optimizer, 4, between)
            arrays, group = arrays_of(model, optimizer), elastic.group
            broadcasts = [
                (group.barrier(), timed(lambda: group.broadcast(arrays, root=0)))[1]
                for _ in range(4)
            ]
        return gaps[1], broadcasts[0], statistics.median(broadcasts[1:])

    columns = "pause (ms)", "first broadcast (ms)", "of that", "later ones (ms)", "of those"
    harness.heading("a join at 1 GiB", *columns)
    for transport in ("auto", "tcp"):
        results = []
        for _ in range(3):
            with job() as workers:
                (first,) = workers.start(work, 1, transport=transport)
                workers.joiner(work, "joiner").result(LONG)
                results.append(first.result(LONG))
        pause, *peers = map(statistics.median, zip(*results, strict=True))
        cells = itertools.chain(*((f"{x * 1e3:.0f}", f"{pause / x:.2f}") for x in peers))
        harness.row("TCP" if transport == "tcp" else "one host", f"{pause * 1e3:.0f}", *cells)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("pauses", "frozen", "resumes", "joins"):
        globals()[part]()
