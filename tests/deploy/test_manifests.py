import os

import kubernetes_validate
import pytest
import yaml

from tests.support import ROOT
from tests.support.commands import beside_python, run

DEPLOY = ROOT / "deploy"


@pytest.mark.parametrize("name", ["coordinator", "workers"])
def test_kubernetes_manifests_fit_the_schema(name):
    for manifest in yaml.safe_load_all((DEPLOY / "kubernetes" / f"{name}.yaml").read_text()):
        kubernetes_validate.validate(manifest, "1.33", strict=True)
        manifest["spec"]["misspelled"] = 1
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_compose_publishes_ports_on_loopback_alone():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.slow
def test_the_slurm_script_runs_a_job_through_a_stand_in_for_srun(tmp_path):
    (tmp_path / "srun").write_text(
        "#!/bin/sh\nshift 3\nfor rank in 0 1; do\n"
        'SLURM_NTASKS=2 SLURM_PROCID=$rank "$@" & done; wait'
    )
    (tmp_path / "srun").chmod(0o755)
    path = f"{tmp_path}:{beside_python('python').parent}:{os.environ['PATH']}"
    code = "import ringfold; print(ringfold.attach().all_reduce(21), end='')"
    env = {"PATH": path, "COORDINATOR_ADDRESS": "127.0.0.1", "SLURM_JOB_ID": "1"}
    finished = run("bash", DEPLOY / "slurm.sbatch", "-c", code, env=env)
    assert (finished.returncode, finished.stdout) == (0, "4242"), finished.stderr
