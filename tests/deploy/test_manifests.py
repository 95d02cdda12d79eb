import contextlib
import os
import re
import signal
import ssl
import subprocess
import sys
import urllib.request

import kubernetes_validate
import pytest
import yaml

from ringfold.elastic.preemption import EXIT_STATUS
from tests.support import ROOT
from tests.support.commands import beside_python, needs_hosts, run
from tests.support.hosts import SWITCH_ADDRESS, Hosts

DEPLOY = ROOT / "deploy"
CLAIM, JOB_MANIFEST = yaml.safe_load_all((DEPLOY / "kubernetes/workers.yaml").read_text())
JOB = JOB_MANIFEST["spec"]
POD = JOB["template"]["spec"]
(WORKER,) = POD["containers"]
SETTINGS = {each["name"]: each["value"] for each in WORKER["env"] if "value" in each}


def action_for(exit_code, condition=None):
    """What the Job controller does about a failed pod: the first rule that matches decides."""
    for rule in JOB["podFailurePolicy"]["rules"]:
        if codes := rule.get("onExitCodes"):
            if (exit_code in codes["values"]) == (codes["operator"] == "In"):
                return rule["action"]
        elif {"type": condition, "status": "True"} in rule["onPodConditions"]:
            return rule["action"]
    return "Count"


def has_succeeded(exit_codes):
    rules = JOB["successPolicy"]["rules"]
    return any(exit_codes.count(0) >= rule["succeededCount"] for rule in rules)


@pytest.mark.parametrize("name", ["coordinator", "workers", "etcd/coordinators", "etcd/etcd"])
def test_kubernetes_manifests_fit_the_schema(name):
    for manifest in yaml.safe_load_all((DEPLOY / "kubernetes" / f"{name}.yaml").read_text()):
        kubernetes_validate.validate(manifest, "1.33", strict=True)
        manifest["metadata"]["misspelled"] = 1
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(manifest, "1.33", strict=True)


def test_the_job_keeps_the_rules_of_kubernetes_that_its_schema_does_not_state():
    assert JOB["completionMode"] == "Indexed"  # A success policy needs this.
    assert (POD["restartPolicy"], JOB["podReplacementPolicy"]) == ("Never", "Failed")
    for rule in JOB["podFailurePolicy"]["rules"]:
        assert ("onExitCodes" in rule) != ("onPodConditions" in rule)
        assert rule["action"] in ("Ignore", "Count", "FailJob")
        if codes := rule.get("onExitCodes"):
            assert codes["values"] == sorted(set(codes["values"]) - {0})


def test_the_job_starts_as_many_pods_as_the_run_waits_for():
    assert JOB["completions"] == JOB["parallelism"] == int(SETTINGS["RINGFOLD_WORKERS"])


def test_the_job_succeeds_whichever_pod_finishes():
    assert JOB["successPolicy"] == {"rules": [{"succeededCount": 1}]}


@pytest.mark.parametrize(
    ("exit_code", "condition", "action"),
    [
        (EXIT_STATUS, None, "Ignore"),
        (137, "DisruptionTarget", "Ignore"),
        (2, "DisruptionTarget", "Ignore"),
        (137, None, "Count"),
        (1, None, "Count"),
        (127, None, "FailJob"),
    ],
)
def test_only_a_pods_own_failures_count_against_the_job(exit_code, condition, action):
    assert action_for(exit_code, condition) == action


def test_a_pod_has_longer_to_leave_than_the_default_of_30_seconds():
    assert POD["terminationGracePeriodSeconds"] > 30


def test_checkpoints_go_to_a_volume_that_all_pods_share():
    ((mount,), (volume,)) = WORKER["volumeMounts"], POD["volumes"]
    assert (
        f"--checkpoints={mount['mountPath']}" in WORKER["args"] and mount["name"] == volume["name"]
    )
    assert volume["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
    assert CLAIM["spec"]["accessModes"] == ["ReadWriteMany"]


@needs_hosts
def test_the_coordinators_probes_pass_from_another_host(cluster):
    def probe(_, url):
        """As the kubelet does, which has no token and checks no certificate."""
        return urllib.request.urlopen(url, context=ssl._create_unverified_context()).status

    *_, stateful_set = yaml.safe_load_all((DEPLOY / "kubernetes/coordinator.yaml").read_text())
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    options = re.search(r'"(--http=.*?)"', (DEPLOY / "Dockerfile").read_text())[1].split("=")
    with Hosts(1) as hosts:
        hosts.start_coordinator(cluster, *options)
        kubelet = cluster.worker({"no_proxy": "*"}, hosts.names[0])
        for get in (container[kind]["httpGet"] for kind in ("readinessProbe", "livenessProbe")):
            url = f"{get['scheme']}://{SWITCH_ADDRESS}:{ports[get['port']]}{get['path']}"
            assert kubelet.run(probe, url) == 200


@pytest.mark.slow
def test_the_policies_fit_the_exit_codes_of_real_workers(cluster, tmp_path):
    script = WORKER["args"][1].replace("/opt", str(ROOT))
    env = os.environ | SETTINGS | {"RINGFOLD_COORDINATOR": cluster.coordinator.address}
    assert action_for(run(sys.executable, script, "--misspelled").returncode) == "FailJob"
    with contextlib.ExitStack() as running:
        pods = []
        for index in range(JOB["completions"]):
            pod = subprocess.Popen(
                [
                    sys.executable,
                    script,
                    *WORKER["args"][2:],
                    "--epochs=10",
                    f"--checkpoints={tmp_path}",
                ],
                env=env | {"JOB_COMPLETION_INDEX": str(index)},
                stdout=subprocess.PIPE,
            )
            pods.append(running.enter_context(pod))
            running.callback(pod.kill)
        assert pods[0].stdout.readline().startswith(b"step")
        pods[0].terminate()
        pods[1].kill()
        assert action_for(pods[0].wait(POD["terminationGracePeriodSeconds"])) == "Ignore"
        # A container's runtime reports a signal as a shell does.
        assert pods[1].wait() == -signal.SIGKILL and action_for(128 + signal.SIGKILL) == "Count"
        assert has_succeeded([pod.wait() for pod in pods]) and list(tmp_path.glob("step-*"))


def test_compose_publishes_ports_on_loopback_alone():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert ports and all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.slow
def test_the_slurm_script_runs_a_job_through_a_stand_in_for_srun(tmp_path):
    (tmp_path / "srun").write_text(
        "#!/bin/sh\nshift 5\nfor rank in 0 1; do\n"
        'SLURM_NTASKS=2 SLURM_PROCID=$rank "$@" & done; wait'
    )
    (tmp_path / "srun").chmod(0o755)
    path = f"{tmp_path}:{beside_python('python').parent}:{os.environ['PATH']}"
    code = "import ringfold; print(ringfold.attach().all_reduce(21), end='')"
    env = {"PATH": path, "COORDINATOR_ADDRESS": "127.0.0.1", "SLURM_JOB_ID": "1"}
    env |= {"SLURM_JOB_NUM_NODES": "1"}
    finished = run("bash", DEPLOY / "slurm.sbatch", "-c", code, env=env)
    assert (finished.returncode, finished.stdout) == (0, "4242"), finished.stderr
