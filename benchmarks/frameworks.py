"""A jitted all-reduce, a DDP step and a sharded JAX step, beside Gloo: 2 workers over TCP."""

import functools
import hashlib
import time
import timeit
from typing import Any

import numpy as np

from benchmarks import harness

TURNS = 7
DEVICES = 4
JITTED = "benchmarks.contenders:JittedRingfold"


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


@functools.cache
def _sharded_training(contender: Any, rank: int) -> tuple[Any, list[Any], Any]:
    """Each layer's rows are sharded over a worker's devices, and each worker has its own batch.

    Under `jax.distributed` one program spans both workers, and XLA adds the reduction itself.
    """
    jax, group = contender.jax, getattr(contender, "group", None)
    devices = np.reshape(jax.devices(), (-1, DEVICES))
    mesh = jax.sharding.Mesh(devices, ("workers", "model"))
    rows, samples = (jax.NamedSharding(mesh, jax.P(axis)) for axis in ("model", "workers"))

    def step(layers: list[Any], x: Any) -> list[Any]:
        gradients = jax.grad(lambda ws: (functools.reduce(jax.numpy.dot, ws, x) ** 2).mean())(
            layers
        )
        if group is not None:
            import ringfold.jax

            gradients = ringfold.jax.all_reduce(gradients, group, "mean")
        return [w - 0.01 * gradient for w, gradient in zip(layers, gradients, strict=True)]

    weights = np.random.default_rng(0).normal(0, 2048**-0.5, (6, 2048, 2048)).astype(np.float32)
    layers = [jax.make_array_from_callback(w.shape, rows, w.__getitem__) for w in weights]
    own = np.random.default_rng(rank).normal(size=(8, 2048)).astype(np.float32)
    batch = jax.make_array_from_process_local_data(samples, own)
    return jax.jit(step, donate_argnums=0, out_shardings=rows), layers, batch


def sharded_step(contender: Any, rank: int, size: int) -> float:
    step, layers, batch = _sharded_training(contender, rank)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        layers[:] = contender.jax.block_until_ready(step(layers, batch))
        seconds.append(time.perf_counter() - start)
    return sorted(seconds)[1]


def first_rows(contender: Any, rank: int, size: int) -> Any:
    return np.asarray(_sharded_training(contender, rank)[1][0].addressable_data(0))


def small_calls(contender: Any, rank: int, size: int) -> dict[str, float]:
    """The seconds of each way to all-reduce 4 KiB, and of two programs that make no call."""
    import torch

    jax, group, x = contender.jax, contender.group, np.ones(1024, np.float32)
    on_device, tensor, out = jax.device_put(x), torch.from_numpy(x), x.copy()
    empty, adding = jax.jit(lambda x: x), jax.jit(lambda x: x + 1)
    ways = {
        "NumPy": lambda: group.all_reduce(x),
        "named": lambda: group.all_reduce(x, name="loss"),
        "`out=`": lambda: group.all_reduce(x, out=out),
        "torch": lambda: group.all_reduce(tensor),
        "JAX": lambda: group.all_reduce(on_device),
        "jitted": lambda: contender.all_reduce(on_device).block_until_ready(),
        "`jit(x)`": lambda: empty(on_device).block_until_ready(),
        "`jit(x + 1)`": lambda: adding(on_device).block_until_ready(),
    }

    def timer(call: Any) -> Any:
        return lambda: (group.barrier(), timeit.timeit(call, number=200) / 200)[1]

    return harness.in_turns({way: timer(call) for way, call in ways.items()}, 3 * TURNS)


def main() -> None:
    with harness.crew("Ringfold", 2, "host", contender=JITTED) as ours:
        seconds = ours.ask("benchmarks.frameworks:small_calls")[0]
    harness.heading("4 KiB, one host", *seconds)
    harness.row("us", *(f"{each * 1e6:.1f}" for each in seconds.values()))

    def report(what: str, seconds: dict[str, float]) -> None:
        ours, theirs = seconds.values()
        harness.row(what, f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{theirs / ours:.2f}")

    harness.heading("", "Ringfold (ms)", "peer (ms)", "peer / Ringfold")
    jitted = harness.crew("Ringfold", 2, contender=JITTED)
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

    devices = str(DEVICES)
    jitted = harness.crew("Ringfold", 2, contender=JITTED, JAX_NUM_CPU_DEVICES=devices)
    with (
        jitted as ours,
        harness.crew(
            "JAX psum", 2, contender="benchmarks.contenders:JaxOnGloo", JAX_NUM_CPU_DEVICES=devices
        ) as gloo,
    ):
        steps = {
            name: lambda crew=crew: max(crew.ask("benchmarks.frameworks:sharded_step"))
            for name, crew in {"ours": ours, "Gloo": gloo}.items()
        }
        seconds = harness.in_turns(steps, TURNS)
        rows = [crew.ask("benchmarks.frameworks:first_rows")[1] for crew in (ours, gloo)]
        np.testing.assert_allclose(*rows, atol=1e-6)
        report(f"a JAX step of that size on {DEVICES} devices a worker, beside Gloo", seconds)


if __name__ == "__main__":
    main()
