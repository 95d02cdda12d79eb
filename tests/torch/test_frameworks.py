"""Jobs that differ from Gloo's by the backend's name alone. `make test-frameworks` runs them."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.commands import needs, run

JOB = Path(__file__).with_name("frameworks_job.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ENV = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "framework",
    [
        *(
            pytest.param(each, marks=needs("torch"))
            for each in ("compiled_ddp", "fsdp2", "compiled_tensor_parallel")
        ),
        *(pytest.param(each, marks=needs(each)) for each in ("lightning", "transformers")),
    ],
)
def test_the_losses_are_gloos(framework, tmp_path):
    def losses(backend):
        (folder := tmp_path / backend).mkdir()
        command = sys.executable, *TORCHRUN, "--nproc-per-node=2", JOB, framework, backend, folder
        finished = run(*command, env=ENV, timeout=400)
        assert finished.returncode == 0, finished.stderr
        return json.loads((folder / "losses.json").read_text())

    ours = losses("ringfold")
    assert len(set(ours)) == 6 and ours == losses("gloo")
