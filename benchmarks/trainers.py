"""One worker of the training benchmark: the same model under Ringfold, DDP or torchft.

It trains up to whichever step the harness names, reports each attempt, and then sleeps.
"""

import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Client
from typing import Any

import torch

from benchmarks.memory import memory_mib

WIDTH, LAYERS = 2048, 6  # 25.2 million parameters.
SHARE = 8
# A survivor that is not the dead worker's neighbour learns of the death only by this timeout.
TORCHFT_TIMEOUT = timedelta(seconds=1.5)


class Trainer:
    """`attempt` returns how many samples this worker drew, how many counted, and the workers."""

    steps = 0

    def __init__(self, rank: int, size: int, port: int) -> None:
        self.started_mib = memory_mib("VmRSS")
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def attempt(self) -> tuple[int, int, int]:
        raise NotImplementedError

    def backward(self, model: torch.nn.Module, samples: int) -> None:
        self.optimizer.zero_grad()
        model(torch.ones(samples, WIDTH)).square().mean().backward()

    def memory(self) -> tuple[float, float]:
        return memory_mib("VmHWM"), memory_mib("VmHWM") - self.started_mib

    def digest(self) -> float:
        return sum(float(each.detach().double().sum()) for each in self.model.parameters())


class Ddp(Trainer):
    def __init__(self, rank: int, size: int, port: int) -> None:
        address = f"tcp://{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{port}"
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=size)
        super().__init__(rank, size, port)
        self.wrapped, self.size = torch.nn.parallel.DistributedDataParallel(self.model), size

    def attempt(self) -> tuple[int, int, int]:
        self.backward(self.wrapped, SHARE)
        self.optimizer.step()
        self.steps += 1
        return SHARE, SHARE, self.size


class Ringfold(Trainer):
    def __init__(self, rank: int, size: int, port: int) -> None:
        import ringfold.fold.table  # The kernels' compiler belongs to the start-up.
        import ringfold.torch

        self.group = ringfold.attach(workers=size, min_workers=1, rank=rank)
        super().__init__(rank, size, port)
        self.elastic = ringfold.torch.Elastic(self.model, self.optimizer, group=self.group)
        self.stops: list[float] = []
        self.batch = SHARE * size
        self.loop = iter(self.elastic.steps(ringfold.Indices(1000 * self.batch, self.batch)))

    def attempt(self) -> tuple[int, int, int]:
        """Rank 0 answers for the samples that were drawn, since a batch is drawn once for all."""
        start = time.monotonic()
        step = next(self.loop)
        self.stops.append(time.monotonic() - start)
        self.optimizer.zero_grad()
        used = 0
        for rows in step:
            self.model(torch.ones(len(rows), WIDTH)).square().mean().backward()
            used += len(rows)
        self.optimizer.step()
        self.steps = self.elastic.step + 1
        return self.batch * (self.group.rank == 0), used, self.group.size

    def longest_stop(self, steps: int) -> float:
        """Between two of the last so many steps."""
        return max(self.stops[-steps:])

    def time_call(self, collective: str) -> float:
        state, seconds = [each.detach() for each in self.model.parameters()], []
        for _ in range(6):
            self.group.barrier()
            start = time.monotonic()
            getattr(self.group, collective)(state)
            self.group.barrier()
            seconds.append(time.monotonic() - start)
        return statistics.median(seconds[1:])


class Torchft(Trainer):
    """Each gradient is reduced as soon as it exists, and a joiner receives in place over Gloo."""

    def __init__(self, rank: int, size: int, port: int) -> None:
        import torchft  # noqa: F401

        super().__init__(rank, size, port)
        self.manager: Any = None
        self.works: list[Any] = []
        for parameter in self.model.parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda each: self.works.append(self.manager.allreduce(each.grad))
            )

    def enter(self) -> None:
        """Not before it trains, since the quorum would wait for a worker that has a heartbeat."""
        from torchft import Manager, ProcessGroupGloo
        from torchft.checkpointing.pg_transport import PGTransport

        self.store = torch.distributed.TCPStore(
            "127.0.0.1", 0, is_master=True, wait_for_workers=False
        )
        gloo = ProcessGroupGloo(TORCHFT_TIMEOUT)
        in_place = {"state_dict": lambda: self.manager._manager_state_dict()}
        self.manager = Manager(
            gloo,
            self.model.load_state_dict,
            self.model.state_dict,
            min_replica_size=2,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=self.store.port,
            hostname="127.0.0.1",
            checkpoint_transport=PGTransport(
                gloo, timedelta(seconds=10), torch.device("cpu"), **in_place
            ),
            init_sync=False,
        )

    def attempt(self) -> tuple[int, int, int]:
        if self.manager is None:
            self.enter()
        self.manager.start_quorum()
        self.backward(self.model, SHARE)
        while self.works:
            self.works.pop().wait()
        counts = self.manager.is_participating()
        if is_kept := self.manager.should_commit():
            self.optimizer.step()
        self.steps = self.manager.current_step()
        return SHARE, SHARE * (counts and is_kept), self.manager.num_participants()


def train(trainer: Trainer, report: Callable[[Any], None], until: int, dies_in: int | None) -> None:
    def die(_: object) -> None:
        if trainer.steps == dies_in:
            report((trainer.steps, time.monotonic(), SHARE * isinstance(trainer, Torchft), 0, 0))
            report(None)
            os.kill(os.getpid(), signal.SIGKILL)

    halfway = trainer.model[LAYERS // 2].weight.register_hook(die)
    while trainer.steps < until:
        counts = trainer.attempt()
        report((trainer.steps, time.monotonic(), *counts))
    halfway.remove()
    report(None)


def main() -> None:
    control, kind, *numbers = sys.argv[1:]
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    with Client(control) as harness:
        trainer = globals()[kind](*map(int, numbers))
        harness.send(None)
        while request := harness.recv():
            method, *arguments = request
            if method == "train":
                train(trainer, harness.send, *arguments)
            else:
                harness.send(getattr(trainer, method)(*arguments))
    os._exit(0)


if __name__ == "__main__":
    main()
