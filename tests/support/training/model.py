"""A run as a `Communicator` promises it: each call has one outcome, among whoever is left."""

import collections
from dataclasses import dataclass, field
from typing import Any

import greenlet
import jax
import numpy as np

from ringfold import MismatchError, Replica
from ringfold.api.communicator import Exchanged, Merged
from ringfold.elastic.preemption import PreemptionNotice


class Killed(BaseException):
    pass


@dataclass
class Call:
    signature: tuple
    payload: Any


class Worker:
    """It is its own `Communicator`."""

    def __init__(self, run, number, index):
        self.run, self.id, self.index = run, number, index
        self.run_id, self.min_workers = run.id, run.min_workers
        self.replica = Replica("replica", index, run.replica_size) if run.replica_size > 1 else None
        self.members = ()
        self.is_member = self.joiner_waits = self.is_gone = False
        self.notice = PreemptionNotice()
        self.call = self.answer = self.greenlet = None
        self.steps_with_news = set()
        self.merges = 0
        """How many of the run's have begun here."""
        self.on_wait = self.siblings = None
        self._script_calls, self._largest = 0, (0, None)

    @property
    def rank(self):
        return self.members.index(self.id)

    def gather(self, name, record):
        return self._call(("gather", name, type(record)), record)

    def gather_bytes(self, name, data, meanwhile=None):
        self._work(meanwhile)
        return self._call(("gather", name, bytes), data)

    def exchange(self, name, *, mean=None, factor=1.0, copied=None, root=0, record=None, **more):
        leaves, structure = jax.tree.flatten(mean)
        leaves = [leaf * factor if factor else np.zeros_like(leaf) for leaf in leaves]
        self._work(more.get("meanwhile"))
        signature = "exchange", name, structure, root, type(record)
        means, copied, records = self._call(signature, (leaves, copied, record))
        self._note_reduction(means)

        def scaled(scale):
            return structure.unflatten(leaf * scale for leaf in means)

        return Exchanged(scaled, None, copied, records)

    def start_merge(self, name, x, weights, record, compress):
        if self.is_gone:
            raise Killed
        merge, self.merges = self.run.merges[self.merges], self.merges + 1
        merge.calls[self] = Call((name, x.shape), (x.copy(), weights, record))

        def wait():
            self.on_wait()
            members, merged = self.members, self._block(Call(("merge",), merge))
            self.members = min(members, self.members, key=len)
            return merged

        return wait

    def subgroup(self, members):
        before, subgroup = self.members, self._call(("split",), members)
        return subgroup if self.members == before else None

    def mean_among_siblings(self, name, x):
        leaves, structure = jax.tree.flatten(x)
        return structure.unflatten(self._call(("siblings", name, structure), leaves))

    def sync(self, lines, state, *, has_state, admits):
        state.result(self._call(("sync", admits), (state, has_state)))

    def all_reduce(self, x):
        """The script's own call, whose members the loop is not shown."""
        self._script_calls += 1
        members = self.members
        total = self._call(("sum",), x)
        self._note_reduction([total])
        self.members = members
        return total

    def script_calls(self):
        return self._script_calls

    def take_largest_reduction(self):
        members, self._largest = self._largest[1], (0, None)
        return members

    def compile_mean(self, x):
        pass

    def count_step(self):
        pass

    def leave(self, error):
        self.run.remove(self)

    def _note_reduction(self, leaves):
        if (size := sum(map(np.size, leaves))) >= max(self._largest[0], 1):
            self._largest = size, self.members

    def _work(self, meanwhile):
        for _ in range(self.run.dice.randint(1, 4) if meanwhile else 0):
            if not meanwhile():
                break

    def _call(self, signature, payload):
        if self.is_member and signature[0] != "sync":
            signature += (self.merges,)  # It must come after the same ones on every worker.
        return self._block(Call(signature, payload))

    def _block(self, call):
        if self.is_gone:
            raise Killed
        self.call = call
        self.members, value = greenlet.getcurrent().parent.switch()
        return value


class SubgroupWorker(Worker):
    def __init__(self, run, host, members):
        super().__init__(run, host.id, 0)
        self.host, self.members, self.is_member = host, members, True

    def leave(self, error):
        if [self] in self.run.replicas:
            self.run.replicas.remove([self])

    def _block(self, call):
        self.call, members = call, self.host.members
        try:
            value = self.host._block(Call(("subgroup",), self))
            self.members = self.host.members
        finally:
            self.host.members = members
        return value


@dataclass
class Merge:
    """An asynchronous call. `results` are by worker, once it has ended."""

    calls: dict = field(default_factory=dict)
    results: dict | None = None


class Run:
    def __init__(self, number, dice, min_workers, replica_size):
        self.id, self.dice = f"{number:012x}", dice
        self.min_workers, self.replica_size = min_workers, replica_size
        self.replicas, self.joiners, self.subgroups = [], [], []
        self.merges = collections.defaultdict(Merge)

    @property
    def workers(self):
        return [worker for replica in self.replicas + self.joiners for worker in replica]

    @property
    def waiting_joiners(self):
        return [each for each in self.joiners if all(worker.call for worker in each)]

    def remove(self, worker):
        """Its siblings go with it, once they make another call."""
        self._finish_merges(lambda: self.dice.random() < 0.5)  # It may have been part of them.
        for subgroup in self.subgroups:
            subgroup.replicas = [[each] for (each,) in subgroup.replicas if each.host is not worker]
        for replicas in (self.replicas, self.joiners):
            for replica in [each for each in replicas if worker in each]:
                replicas.remove(replica)
                for sibling in replica:
                    sibling.is_gone = True

    def new_subgroup(self, workers):
        self.subgroups.append(run := Run(0, self.dice, 1, 1))
        ids = tuple(worker.id for worker in workers)
        run.replicas = [[SubgroupWorker(run, worker, ids)] for worker in workers]
        return [worker for (worker,) in run.replicas]

    def finish_call(self):
        """Returns False unless some call can end, since all its members have made it."""
        members = [worker for replica in self.replicas for worker in replica]
        self._finish_merges(lambda: True)
        if self._wake_waiters(members):
            return True
        if not members or not all(worker.call for worker in members):
            return False
        signatures = {worker.call.signature for worker in members}
        if any(kind in ("merge", "subgroup") for kind, *_ in signatures):
            return False
        if len(signatures) > 1:
            self._answer(lambda worker: MismatchError(f"the workers disagree: {signatures}"))
            return True
        kind, *details = signatures.pop()
        if kind == "sync" and details[0]:
            if len(self.replicas) + len(self.waiting_joiners) < self.min_workers:
                return False
            for replica in self.waiting_joiners:
                self.joiners.remove(replica)
                self.replicas.append(replica)
                for worker in replica:
                    worker.merges = len(self.merges)
            for worker in self.workers:
                worker.joiner_waits, worker.steps_with_news = False, set()
        self._answer(getattr(self, f"_{kind}"))
        return True

    def _wake_waiters(self, members):
        """Those that wait for a merge, or in a subgroup. Returns whether there were any."""
        for subgroup in self.subgroups:
            subgroup.finish_call()
        has_woken = False
        for worker in filter(lambda each: each.call, members):
            kind, awaited = worker.call.signature[0], worker.call.payload
            if kind == "merge" and awaited.results:
                worker.answer, worker.call, has_woken = awaited.results[worker], None, True
            elif kind == "subgroup" and awaited.call is None:
                worker.answer, worker.call, has_woken = awaited.answer, None, True
        return has_woken

    def _finish_merges(self, goes_on):
        members = [worker for replica in self.replicas for worker in replica]
        for merge in filter(lambda each: each.results is None, self.merges.values()):
            if not merge.calls.keys() >= set(members) or not goes_on():
                return
            signatures = {merge.calls[worker].signature for worker in members}
            assert len(signatures) < 2, f"the workers disagree: {signatures}"
            merge.results = {worker: self._merged(merge, worker.index) for worker in members}

    def _merged(self, merge, index):
        totals, weights, _ = zip(
            *(merge.calls[r[index]].payload for r in self.replicas), strict=True
        )
        records = {r[index].id: [merge.calls[w].payload[2] for w in r] for r in self.replicas}
        return tuple(records), Merged(sum(totals), np.sum(weights, axis=0), None, records)

    def _split(self, worker):
        members = worker.call.payload
        if worker.id == members[0]:
            hosts = [each for (each,) in self.replicas if each.id in members]
            for each in self.new_subgroup(hosts):
                each.host.site = each
        return getattr(worker, "site", None)

    def _answer(self, outcome):
        members = [worker for replica in self.replicas for worker in replica]
        for worker, value in zip(members, list(map(outcome, members)), strict=True):
            ids = tuple(replica[worker.index].id for replica in self.replicas)
            worker.answer = value if isinstance(value, Exception) else (ids, value)
            worker.call, worker.is_member = None, True

    def _payloads(self, worker):
        return [replica[worker.index].call.payload for replica in self.replicas]

    def _gather(self, worker, part=lambda payload: payload):
        return {
            each[worker.index].id: [part(w.call.payload) for w in each] for each in self.replicas
        }

    def _exchange(self, worker):
        leaves, copied, _ = zip(*self._payloads(worker), strict=True)
        root = min(worker.call.signature[3], len(copied) - 1)
        return _means(leaves), copied[root], self._gather(worker, lambda payload: payload[2])

    def _siblings(self, worker):
        (replica,) = (each for each in self.replicas if worker in each)
        return _means([sibling.call.payload for sibling in replica])

    def _sum(self, worker):
        return sum(self._payloads(worker))

    def _sync(self, worker):
        states = self._payloads(worker)
        source = next((state for state, has_state in states if has_state), states[0][0])
        own, has_state = worker.call.payload
        if has_state or own is source:
            return None
        manifest, arrays = source.export()
        for target, array in zip(received := own.allocate(manifest), arrays, strict=True):
            target[...] = array
        return received


def _means(leaves_by_worker):
    return [sum(each) / len(each) for each in zip(*leaves_by_worker, strict=True)]
