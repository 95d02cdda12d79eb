"""A real etcd, and coordinators that share it."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest

import ringfold
from ringfold.control.client import fetch_history, fetch_status, give_command
from ringfold_protos.address import Addresses
from ringfold_server.storage.etcd.client import Client
from ringfold_server.storage.etcd.keys import Unavailable
from ringfold_server.storage.etcd.log import LEADER
from ringfold_server.storage.etcd.settings import EtcdSettings
from tests.support.cluster import in_namespace, wait_until

needs_etcd = pytest.mark.skipif(not shutil.which("etcd"), reason="needs etcd and etcdctl")

_prefixes = itertools.count()


def _free_ports(count):
    with contextlib.ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [port.getsockname()[1] for port in ports]


class Etcd:
    """`variables` are those that its clients need."""

    def __init__(self, *options, members=1, variables=None, host="127.0.0.1", namespace=None):
        self._folder = tempfile.TemporaryDirectory(prefix="ringfold-etcd-")
        self.variables, self._inside = variables or {}, in_namespace(namespace)
        ports, scheme = _free_ports(2 * members), "https" if "--cert-file" in options else "http"
        self.addresses = [f"{host}:{port}" for port in ports[:members]]
        self._urls = [f"{scheme}://{address}" for address in self.addresses]
        peers = [f"http://127.0.0.1:{port}" for port in ports[members:]]
        cluster = ",".join(f"m{index}={peer}" for index, peer in enumerate(peers))
        self._commands = [
            [
                *(*self._inside, "etcd", f"--name=m{index}", f"--initial-cluster={cluster}"),
                *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
                *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
                *(f"--data-dir={self._folder.name}/m{index}", *map(str, options)),
            ]
            for index, (url, peer) in enumerate(zip(self._urls, peers, strict=True))
        ]
        self.processes = {}
        for index in range(members):
            self.start(index)
        try:
            wait_until(lambda: self.ctl("endpoint", "health", check=False).returncode == 0)
        except BaseException:
            self.close()
            raise

    def start(self, index):
        with open(Path(self._folder.name) / "log", "a") as log:
            self.processes[index] = subprocess.Popen(self._commands[index], stdout=log, stderr=log)

    def kill(self, index):
        self.processes[index].kill()
        self.processes[index].wait()

    def wipe(self):
        self.kill(0)
        shutil.rmtree(f"{self._folder.name}/m0")
        self.start(0)

    def close(self):
        for index in self.processes:
            self.kill(index)
        self._folder.cleanup()

    def new_store(self):
        return f"etcd://{','.join(self.addresses)}/tests/{next(_prefixes)}"

    def ctl(self, *arguments, check=True):
        command = [*self._inside, "etcdctl", f"--endpoints={','.join(self._urls)}", *arguments]
        env = os.environ | self.variables
        return subprocess.run(command, env=env, capture_output=True, text=True, check=check)

    def raft_leader(self):
        members = json.loads(self.ctl("endpoint", "status", "--write-out=json").stdout)
        statuses = [member["Status"] for member in members]
        return [each["header"]["member_id"] for each in statuses].index(statuses[0]["leader"])


class Cable:
    """A way to one address. While `is_cut`, it holds back what is sent, and delivers it later."""

    most_bytes = 1 << 16
    """Longer pieces are lost, as on a path whose MTU is wrong."""

    def __init__(self, target, is_cut):
        self._target, self._is_cut = Addresses.parse(target)[0], is_cut
        self._port = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._port.shutdown(socket.SHUT_RDWR)
        self._port.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._carry, args=self._port.accept()[:1], daemon=True
                ).start()

    def _carry(self, near):
        with near, socket.create_connection((self._target.host, self._target.port)) as far:
            back = threading.Thread(target=self._copy, args=(far, near), daemon=True)
            back.start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                while self._is_cut():
                    time.sleep(0.02)
                if len(data) > self.most_bytes:
                    return
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


class Coordinators(list):
    """Those that share a store. It serves a `Cluster` as its coordinator."""

    token = None

    def __init__(self, store, coordinators, variables=None):
        super().__init__(coordinators)
        self.keys = Client(EtcdSettings.parse(store, variables or {}), is_patient=False)
        self.address = ",".join(each.address for each in self)

    @classmethod
    def start(cls, cluster, etcd, *options, store=None, variables=None):
        store, env = store or etcd.new_store(), etcd.variables | (variables or {})
        each = [cluster.own_coordinator("--store", store, *options, env=env) for _ in range(2)]
        cluster.coordinator = cls(store, each, env)
        cluster.coordinator.leader()
        return cluster.coordinator

    def leader(self):
        def elected():
            with contextlib.suppress(Unavailable):
                pair = self.keys.get(LEADER)
                return pair and next(
                    (x for x in self if x.address == pair.value.decode().split()[0]), None
                )

        return wait_until(elected)

    def other_than(self, coordinator):
        return next(each for each in self if each is not coordinator)

    def expire_lease(self):
        """It spares a test the wait."""
        self.keys.revoke(self.keys.get(LEADER).lease)

    def status(self, job=""):
        return self._ask(fetch_status, job)

    def history(self, job=""):
        return self._ask(fetch_history, job).runs

    def order(self, method, *names):
        return self._ask(give_command, method, *names)

    def _ask(self, client, *arguments):
        return client(Addresses.parse(self.address), ringfold.Network(), *arguments)
