"""What the launcher that started this process says of it."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ringfold.process.environment import integer, text


@dataclass(frozen=True)
class Launch:
    job: str | None
    workers: int | None
    rank: int | None
    id: str = ""
    """Tells this launch from others for which the launcher gives the same job."""


def _slurm_step() -> str:
    """A requeued job counts its steps from 0 again."""
    step = text("SLURM_STEP_ID") or text("SLURM_STEPID")
    return f"step {step}, restart {text('SLURM_RESTART_COUNT') or 0}" if step else ""


def _slurm_step_of(size_variable: str) -> str:
    """The Slurm step, if it has started as many tasks as that variable says."""
    size = text(size_variable)
    return _slurm_step() if size and size == text("SLURM_STEP_NUM_TASKS") else ""


def _torchrun_launch() -> str:
    """Nodes may know the store's host by different names, and each counts its own restarts."""
    port = text("MASTER_PORT")
    return ", ".join(filter(None, [_slurm_step_of("GROUP_WORLD_SIZE"), port and f"port {port}"]))


def _hydra_launch() -> str:
    """MPICH names a launch only on its proxies' command lines, by the port of their mpiexec."""
    if uuid := text("I_MPI_HYDRA_UUID"):
        return uuid
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            command = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            if Path(command[0]).name == "hydra_pmi_proxy" and "--control-port" in command:
                return command[command.index("--control-port") + 1]
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return _slurm_step_of("PMI_SIZE")  # Slurm can set MPICH's variables itself.


@dataclass(frozen=True)
class _Launcher:
    job_variable: str
    size_variable: str
    rank_variable: str
    launch_id: Callable[[], str] = lambda: ""


_TORCHRUN = _Launcher("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK", _torchrun_launch)
# Inner launchers come before outer ones.
_LAUNCHERS = [
    _TORCHRUN,
    _Launcher("PMIX_NAMESPACE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    _Launcher("PMI_JOBID", "PMI_SIZE", "PMI_RANK", _hydra_launch),
    _Launcher("SLURM_JOB_ID", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", _slurm_step),
    _Launcher("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_PROCID", _slurm_step),
]


def launch() -> Launch:
    present = [launcher for launcher in _LAUNCHERS if text(launcher.size_variable)]
    if _batch_script_set_world_size():
        present.remove(_TORCHRUN)
    jobs = [text(launcher.job_variable) for launcher in present] + [text("SLURM_JOB_ID")]
    job = next((job for job in jobs if job not in (None, "none")), None)  # "none" is torchrun's.
    if not present:
        return Launch(job, None, integer("JOB_COMPLETION_INDEX"))
    inner = present[0]
    return Launch(
        job, integer(inner.size_variable), integer(inner.rank_variable), inner.launch_id()
    )


def _batch_script_set_world_size() -> bool:
    """Such a script often exports a RANK too, which every task of the step then inherits."""
    size = text("WORLD_SIZE")
    is_step = size is not None and size == text("SLURM_STEP_NUM_TASKS") and text("SLURM_PROCID")
    return bool(is_step) and text("TORCHELASTIC_RUN_ID") is None
