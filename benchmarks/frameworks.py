"""A jitted all-reduce beside JAX's psum, and a DDP step beside Gloo's: 2 workers over TCP."""

import functools
import hashlib
import time
from typing import Any

from benchmarks import harness

TURNS = 7


@functools.cache
def _training(torch: Any) -> tuple[Any, Any]:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(2048, 2048) for _ in range(6)]  # 25.2 million parameters.
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def ddp_step(contender: Any, rank: int, size: int) -> float:
    model, optimizer = _training(contender.torch)
    seconds = []
    for _ in range(3):
        contender.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        model(contender.torch.full((8, 2048), rank + 1.0)).square().mean().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return sorted(seconds)[1]


def digest(contender: Any, rank: int, size: int) -> str:
    parameters = _training(contender.torch)[0].parameters()
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in parameters)).hexdigest()


def main() -> None:
    def report(what: str, seconds: dict[str, float]) -> None:
        ours, theirs = seconds.values()
        harness.row(what, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.2f}")

    harness.heading("", "Ringfold (ms)", "peer (ms)", "peer / Ringfold")
    jitted = harness.crew("Ringfold", 2, contender="benchmarks.contenders:JittedRingfold")
    with jitted as ours, harness.crew("JAX psum", 2) as psum:
        for nbytes in (2**12, 2**20, 2**24, 2**27):
            seconds = harness.time_in_turns(
                {"ours": ours, "psum": psum}, "all_reduce", nbytes, TURNS
            )
            report(f"jitted, {harness.show_size(nbytes)}, beside `psum`", seconds)

    backend = harness.crew("Ringfold", 2, contender="benchmarks.contenders:TorchRingfold")
    with backend as ours, harness.crew("Gloo", 2) as gloo:
        steps = {
            name: lambda crew=crew: max(crew.ask("benchmarks.frameworks:ddp_step"))
            for name, crew in {"ours": ours, "Gloo": gloo}.items()
        }
        seconds = harness.in_turns(steps, TURNS)
        digests = {d for crew in (ours, gloo) for d in crew.ask("benchmarks.frameworks:digest")}
        assert len(digests) == 1, "the parameters differ"
        report("a DDP step, 25 million parameters, beside Gloo", seconds)


if __name__ == "__main__":
    main()
