"""Real coordinators and real worker processes, which run the functions that a test sends them."""

import contextlib
import ctypes
import functools
import http.client
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import cloudpickle
import grpc

import ringfold
from ringfold.control.client import fetch_history, fetch_status, give_command
from ringfold.process import user_files
from ringfold_protos.address import Addresses
from ringfold_protos.protocol import rpc
from ringfold_protos.v1 import coordinator_pb2

PATIENCE = 60
RINGFOLD = [sys.executable, "-m", "ringfold"]

# Every optimizer imports the second.
TORCH = ("ringfold.torch", "torch._dynamo", "torch.distributed.fsdp")

_processes = multiprocessing.get_context("forkserver")
_job_numbers = itertools.count()


@functools.cache
def _nursery(imports):
    """Forked from a process that has only imported these, a worker starts in milliseconds."""
    server = multiprocessing.forkserver.ForkServer()
    compiler = ["ringfold.fold.compiling", "ringfold.fold.tracing", "ringfold.jax"]
    server.set_forkserver_preload([*compiler, "hypothesis", "pytest", __name__, *imports])
    return server


def wait_until(condition, seconds=PATIENCE):
    """For what another process does that raises no event here. Returns the true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {seconds} s"
        time.sleep(0.02)
    return value


def in_namespace(namespace):
    return ["ip", "netns", "exec", namespace] if namespace else []


class Coordinator:
    def __init__(self, *options, listen="127.0.0.1:0", env=None, namespace=None, program=RINGFOLD):
        self._folder = tempfile.TemporaryDirectory(prefix="ringfold-test-")
        self.state_dir = Path(self._folder.name) / "state"
        self._log = Path(self._folder.name) / "log"
        self._command = [*in_namespace(namespace), *program, "coordinator", *map(str, options)]
        self._env = os.environ | (env or {})
        self.token = self._env.get("RINGFOLD_TOKEN")
        self.address = listen
        self.start()

    def start(self):
        """Starts it, or starts it again on the same port and state."""
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, "--listen", self.address, "--state-dir", self.state_dir],
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._env,
                text=True,
            )
        greeting = self.process.stdout.readline()
        assert greeting.startswith("listening on "), self.log
        self.address = greeting.split()[-1]
        if "--http" in self._command:
            self.url = self.process.stdout.readline().split()[-1]
            self.site = self.url.split("/")[2]

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def close(self):
        if self.process.poll() is None:
            self.kill()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def metadata(self):
        return rpc.authorization(self.token or user_files.own_token())

    def plan(self, job):
        with grpc.insecure_channel(self.address) as channel:
            request = coordinator_pb2.PlanRequest(job=job).SerializeToString()
            get_plan = channel.unary_unary(rpc.method("GetPlan"))
            reply = get_plan(request, PATIENCE, self.metadata)
            return coordinator_pb2.Plan.FromString(reply)

    def get(self, path, token=None, authorization=None):
        """The status and the body of a page."""
        header = authorization or (self.metadata[0][1] if token is None else f"Bearer {token}")
        with contextlib.closing(http.client.HTTPConnection(self.site, timeout=10)) as connection:
            connection.request("GET", path, headers={"Authorization": header})
            with connection.getresponse() as response:
                return response.status, response.read().decode()

    def jobs(self, job=""):
        return self._ask(fetch_status, job).jobs

    def history(self, job=""):
        return self._ask(fetch_history, job).runs

    def order(self, method, *names):
        return self._ask(give_command, method, *names)

    def _ask(self, client, *arguments):
        return client(Addresses.parse(self.address), ringfold.Network(token=self.token), *arguments)


class Worker:
    """A process with one group, which it passes to each function that it is sent."""

    def __init__(self, env=None, namespace=None, imports=()):
        self._pipe, theirs = _processes.Pipe()
        arguments = (theirs, env or {}, namespace)
        self.process = _processes.Process(target=_serve, args=arguments)
        with mock.patch.object(
            multiprocessing.forkserver,
            "connect_to_new_process",
            _nursery(imports).connect_to_new_process,
        ):
            self.process.start()
        theirs.close()

    def start(self, function, *arguments):
        self._pipe.send_bytes(cloudpickle.dumps((function, arguments)))
        return self

    def start_attach(self, *arguments, **options):
        return self.start(_attach, arguments, options)

    def has_answered(self, seconds=0):
        return self._pipe.poll(seconds)

    def outcome(self, seconds=PATIENCE):
        """What the function returned, or the exception that it raised."""
        assert self._pipe.poll(seconds), f"the worker did not answer in {seconds} s"
        value, trace = cloudpickle.loads(self._pipe.recv_bytes())
        if trace:
            value.add_note(trace)
        return value

    def result(self, seconds=PATIENCE):
        if isinstance(value := self.outcome(seconds), BaseException):
            raise value
        return value

    def run(self, function, *arguments):
        return self.start(function, *arguments).result()

    def log(self):
        return self.run(_logged)

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


class Team(list):
    """Workers that are sent the same function. Slices of a team are teams."""

    job = None

    def __getitem__(self, index):
        found = super().__getitem__(index)
        return Team(found) if isinstance(index, slice) else found

    def start(self, function, *arguments):
        for worker in self:
            worker.start(function, *arguments)
        return self

    def outcomes(self, seconds=PATIENCE):
        found = []
        try:
            found.extend(worker.outcome(seconds) for worker in self)
        except AssertionError as silence:
            # A worker that failed before its call is the likeliest reason that another waits.
            raise silence from next((each for each in found if isinstance(each, Exception)), None)
        return found

    def results(self, seconds=PATIENCE):
        """Raises the first exception to come. The others may be waiting for that worker."""
        found, deadline = {}, time.monotonic() + seconds
        while waiting := [worker for worker in self if worker not in found]:
            pipes = [worker._pipe for worker in waiting]
            if not multiprocessing.connection.wait(pipes, max(deadline - time.monotonic(), 0)):
                break
            found |= {worker: worker.outcome() for worker in waiting if worker.has_answered()}
            if any(isinstance(each, BaseException) for each in found.values()):
                deadline = min(deadline, time.monotonic() + 10)
        for outcome in found.values():
            if isinstance(outcome, BaseException):
                raise outcome
        assert not waiting, f"{len(waiting)} workers did not answer in {seconds} s"
        return [found[worker] for worker in self]

    def run(self, function, *arguments):
        return self.start(function, *arguments).results()

    def attempt(self, function, *arguments):
        return self.start(function, *arguments).outcomes()


class Cluster:
    """Owns every process that a test starts. Its workers have already imported `imports`."""

    def __init__(self, coordinator=None, imports=()):
        self.coordinator = coordinator
        self.imports = imports
        self._workers = []
        self._coordinators = []

    def own_coordinator(self, *options, **settings):
        """For a test that needs other options than the shared one has, or that kills it."""
        self.coordinator = Coordinator(*options, **settings)
        self._coordinators.append(self.coordinator)
        return self.coordinator

    def new_job(self):
        return f"job-{next(_job_numbers)}"

    def worker(self, env=None, namespace=None):
        self._workers.append(Worker(env, namespace, self.imports))
        return self._workers[-1]

    def attach(self, env=None, namespace=None, **options):
        """A new worker that has started to attach."""
        options = {"timeout": PATIENCE} | options
        env = {"RINGFOLD_TOKEN": self.coordinator.token or ""} | (env or {})
        return self.worker(env, namespace).start_attach(self.coordinator.address, **options)

    def team(self, size, each=lambda rank: {}, **options):
        """Attached workers named w0, w1... by rank. `each` gives a worker's own options."""
        options = {"job": self.new_job(), "workers": size} | options
        team = Team(
            self.attach(**{"rank": rank, "name": f"w{rank}"} | options | each(rank))
            for rank in range(size)
        )
        team.job = options["job"]
        team.results()
        return team

    def close(self):
        for worker in self._workers:
            worker.kill()
        for coordinator in self._coordinators:
            coordinator.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


# What follows runs in the workers.

_group = None
_records = []


def _attach(_, arguments, options):
    global _group
    _group = ringfold.attach(*arguments, **options)


def _logged(_):
    return [record.getMessage() for record in _records]


def _serve(pipe, env, namespace):
    os.environ.update(env)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # It was imported before any variable could say so.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if namespace:
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    handler = logging.Handler()
    handler.emit = _records.append
    logging.getLogger("ringfold").addHandler(handler)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        pipe.send_bytes(_answer(request))


def _answer(request):
    try:
        function, arguments = cloudpickle.loads(request)
        return cloudpickle.dumps((function(_group, *arguments), None))
    except BaseException as error:
        return cloudpickle.dumps((error, traceback.format_exc()))
