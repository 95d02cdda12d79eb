"""A real Slurm cluster for one test, made of Debian's packages.

Each daemon has its own network, host name and process namespace. Killing that namespace's first
process kills all that the daemon started, which is how a node is lost and how the test cleans up.
"""

import contextlib
import os
import re
import subprocess

from tests.support import ROOT
from tests.support.cluster import in_namespace, wait_until
from tests.support.commands import beside_python, run
from tests.support.hosts import Hosts

PACKAGES = ROOT / "build/slurm"
NODES = ["node0", "node1"]

# Nothing else can reach this network, so the daemons need no authentication.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=controller
AuthType=auth/none
CredType=cred/none
CommunicationParameters={protocols}
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n.spool
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
SlurmdTimeout=10
KillWait=60
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=node[0-1] CPUs=2
PartitionName=usual Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL GraceTime=15
PartitionName=requeued Nodes=ALL GraceTime=15 PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@contextlib.contextmanager
def slurm_cluster(folder, *, ipv6=False):
    with Hosts(len(NODES)) as hosts, contextlib.ExitStack() as running:
        slurm = Slurm(folder, hosts, ipv6)
        running.callback(slurm.print_logs)
        for name in slurm.namespaces:
            slurm.start(name)
            running.callback(slurm.power_off, name)
        wait_until(lambda: slurm.call("sinfo", "-h", "-p", "usual", "-o", "%D %t") == "2 idle\n")
        yield slurm


class Slurm:
    def __init__(self, folder, hosts, ipv6):
        self.folder = folder
        self.namespaces = {"controller": hosts.switch} | dict(zip(NODES, hosts.names, strict=True))
        self._daemons = {}
        plugins = next(PACKAGES.glob("usr/lib/*/slurm-wlm"))
        self._env = {
            "PATH": f"{PACKAGES}/usr/bin:{beside_python('python').parent}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }
        protocols = "EnableIPv6,DisableIPv4" if ipv6 else "NoAddrCache"
        text = CONFIGURATION.format(folder=folder, plugins=plugins, protocols=protocols)
        (folder / "slurm.conf").write_text(text)
        # With version 2, slurmd would ask the machine's systemd for a scope, though it uses none.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self._give_addresses(ipv6)

    def start(self, name):
        programs = PACKAGES / "usr/sbin"
        daemon = [programs / "slurmd-wlm", "-D", "-d", programs / "slurmstepd-wlm"]
        if name == "controller":
            daemon = [programs / "slurmctld-wlm", "-D"]
        # The shell stays as process 1, which reaps the orphans.
        init = ["sh", "-c", 'hostname "$0" && "$@"; exit', name, *daemon]
        isolate = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with open(self.folder / f"{name}.log", "w") as log:
            self._daemons[name] = subprocess.Popen(
                [*self._on(name), *isolate, *init],
                env=os.environ | self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def power_off(self, name):
        """The cable goes first, so that no peer hears its connections close."""
        run("ip", "-n", self.namespaces[name], "link", "set", "eth0", "down", check=True)
        self._daemons[name].kill()
        self._daemons[name].wait()

    def call(self, *command, env=None):
        env = self._env | (env or {})
        return run(*self._on("controller"), *command, env=env, cwd=self.folder).stdout

    def submit(self, *arguments, env=None):
        return int(self.call("sbatch", "--parsable", *arguments, env=env))

    def output(self, job):
        return "".join(path.read_text() for path in self.folder.glob(f"slurm-{job}.out*"))

    def outcome(self, job):
        """Waits for the job's end, and returns its state and its exit status."""

        def ended():
            record = self.call("scontrol", "show", "job", job)
            pattern = r"JobState=(COMPLETED|FAILED|PREEMPTED|NODE_FAIL|CANCELLED).* ExitCode=(\d+)"
            return re.search(pattern, record, re.DOTALL)

        state, status = wait_until(ended, 150).groups()
        return state, int(status)

    def print_logs(self):
        for path in sorted([*self.folder.glob("*.log"), *self.folder.glob("*.out*")]):
            print(f"--- {path.name}\n{path.read_text()}")

    def _on(self, name):
        """`ip netns exec` makes a mount namespace, so only the command sees this hosts file."""
        mount = f'mount --bind {self.folder}/hosts /etc/hosts && exec "$@"'
        return [*in_namespace(self.namespaces[name]), "sh", "-c", mount, "sh"]

    def _give_addresses(self, ipv6):
        lines = ["127.0.0.1 localhost"]
        for number, (name, namespace) in enumerate(self.namespaces.items(), start=1):
            address = f"fd00:77::{number}" if ipv6 else f"10.78.0.{number}"
            ip = "ip", "-n", namespace, "address"
            run(*ip, "flush", "dev", "eth0", "scope", "global", check=True)
            prefix = [f"{address}/64", "nodad"] if ipv6 else [f"{address}/24"]
            run(*ip, "add", *prefix, "dev", "eth0", check=True)
            lines.append(f"{address} {name}")
        (self.folder / "hosts").write_text("\n".join(lines) + "\n")
