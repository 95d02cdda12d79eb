"""Coordinators that share a real etcd lose their leader, and etcd loses members."""

import contextlib
import signal
import sys
import time

import numpy as np
import pytest

import ringfold
from ringfold.cli import doctor
from ringfold.process.settings import resolve_network
from ringfold_protos.address import Addresses
from ringfold_protos.errors import RingfoldError
from ringfold_server.storage.etcd.log import LEADER
from tests.support import ROOT, commands
from tests.support.cluster import Team, wait_until
from tests.support.etcd import Cable, Coordinators, Etcd, needs_etcd

pytestmark = needs_etcd


def train_until(group, size, step=0):
    """Returns the steps that are done, and the epoch."""
    while True:
        step = group.sync(step)
        count, total = group.all_reduce((1, step))
        assert total == count * step, "the workers are in different steps"
        step += 1
        if count == size:
            return step, group.epoch


def attach(cluster, address, size):
    options = {"job": cluster.new_job(), "workers": size, "min_workers": 1, "timeout": 60}
    team = Team(
        cluster.worker().start_attach(address, rank=rank, name=f"w{rank}", **options)
        for rank in range(size)
    )
    team.job = options["job"]
    team.results()
    return team


def count(group):
    return group.all_reduce(1)


WRITE = "before-write 1", "after-write 1"
POINTS = {
    "start": ["Opened 1", "Opened 2", "Probed 1", "Probed 2", *WRITE],
    "join": ["Opened 1", "Join 1", "Report 1", "Report 2", *WRITE],
    "lose": ["Closed 1", "Report 1", "Report 2", "Probed 1", *WRITE],
}


class Wired:
    """Two coordinators, each with a tripwire and with a cable of its own to etcd."""

    def __init__(self, cluster, etcd, tmp_path, held):
        store, self.folders, self.cables = etcd.new_store(), {}, {}
        for name in "ab":
            (folder := tmp_path / name).mkdir()
            cable = Cable(etcd.addresses[0], (folder / "cut").exists)
            held.callback(cable.close)
            self.cables[folder] = cable
            options = "--store", store.replace(etcd.addresses[0], cable.address)
            program = sys.executable, "-m", "tests.support.tripwire", folder
            env = {"PYTHONPATH": str(ROOT)}
            self.folders[cluster.own_coordinator(*options, program=program, env=env)] = folder
        self.pair = cluster.coordinator = Coordinators(store, self.folders)

    def through(self, fault, point, begin, *, waits_for_lease):
        """Returns the results of the team that `begin` starts."""
        pair, leader = self.pair, self.pair.leader()
        folder, term = self.folders[leader], pair.keys.get(LEADER).created
        pair.status()
        losses, sprung = leader.log.count("has lost its lease"), folder / "sprung"
        (folder / "new").write_text(f"{fault} {point}")
        (folder / "new").rename(folder / "armed")
        team = begin()
        wait_until(sprung.exists)
        if not waits_for_lease:
            pair.expire_lease()
        results = team.results()
        wait_until(lambda: pair.leader() is not leader)
        assert pair.keys.get(LEADER).created > term
        if fault == "kill":
            leader.kill()
            leader.start()
        else:
            (folder / "cut").unlink(missing_ok=True)
            leader.process.send_signal(signal.SIGCONT)
            wait_until(lambda: leader.log.count("has lost its lease") > losses)
        sprung.unlink()
        return results


@pytest.mark.parametrize("fault", ["kill", "freeze", "cut"])
@pytest.mark.parametrize("waits_for_lease", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
def test_the_leader_may_go_at_each_point(cluster, etcd, tmp_path, fault, waits_for_lease):
    def start():
        for rank, worker in enumerate(founders):
            worker.start_attach(address, job=job, workers=2, min_workers=1, name=f"w{rank}")
        return founders

    def join():
        def enter(_):
            global kept
            kept = ringfold.attach(address, job=job, workers=2, min_workers=1, name="w2")
            return train_until(kept, 3)

        return Team([*founders.start(train_until, 3, 100), joiner.start(enter)])

    def lose():
        joiner.kill()
        return founders.start(train_until, 2, steps)

    def through(begin, turn):
        point = POINTS[begin.__name__][turn]
        return wired.through(fault, point, begin, waits_for_lease=waits_for_lease)

    with contextlib.ExitStack() as held:
        wired, founders = Wired(cluster, etcd, tmp_path, held), Team(cluster.worker() for _ in "ab")
        address = wired.pair.address
        for turn in range(6):
            job, joiner = cluster.new_job(), cluster.worker()
            through(start, turn)
            ((steps, epoch),) = set(through(join, turn))
            time.sleep(0.2)  # Once its port is on record, its death shows without a wait of 10 s.
            ((last, last_epoch),) = set(through(lose, turn))
            assert last == steps + 1 > 101 and last_epoch > epoch > 1
            founders.run(lambda group: group.close())
            (run,) = wait_until(lambda j=job: [x for x in wired.pair.history(j) if x.ended_at])
            changes = [(change.epoch, change.workers) for change in run.changes]
            assert changes == [(1, 2), (epoch, 3), (last_epoch, 2)]
            assert run.outcome == "finished" and run.changes[-1].reason.startswith("w2 ")


def test_workers_and_commands_follow_the_leader_and_the_page_says_which(cluster, etcd):
    def shown(coordinator):
        metrics = coordinator.get("/metrics")[1].splitlines()
        return "ringfold_leader 1.0" in metrics, coordinator.get("/")[1]

    pair = Coordinators.start(cluster, etcd, "--http", "127.0.0.1:0")
    standby, team = pair.other_than(leader := pair.leader()), attach(cluster, pair.address, 3)
    (leads, page), (other_leads, other_page) = shown(leader), shown(standby)
    assert leads and f"This coordinator, {leader.address}, leads" in page and team.job in page
    assert not other_leads and f"stands by for {leader.address}" in other_page
    lone = commands.ringfold("status", "--coordinator", standby.address)
    commands.assert_one_line_refusal(lone, f"it stands by, and {leader.address} leads")

    leader.process.send_signal(signal.SIGSTOP)  # Only its lease's end can replace it.
    team.pop().kill()
    assert team.run(count) == [2, 2] and shown(standby)[0]
    status = commands.ringfold("status", env={"RINGFOLD_COORDINATOR": pair.address}).stdout
    assert status.startswith(f"coordinator {standby.address} leads\n") and "epoch 2" in status

    leader.process.send_signal(signal.SIGCONT)
    wait_until(lambda: f"stands by for {standby.address}" in shown(leader)[1])
    standby.process.terminate()
    assert standby.process.wait() == 0 and pair.leader() is leader
    assert pair.order("EvictWorker", team.job, "w1") == "evicted w1"
    assert team[0].run(count) == 1
    assert [change.workers for change in pair.history(team.job)[0].changes] == [3, 2, 1]
    assert "Traceback" not in leader.log + standby.log


def test_a_job_that_ends_while_its_leader_is_cut_off_has_finished(cluster, etcd, tmp_path):
    with contextlib.ExitStack() as held:
        wired = Wired(cluster, etcd, tmp_path, held)
        team = attach(cluster, wired.pair.address, 2)
        team.run(lambda group: len(group.broadcast(np.zeros(2**18))))  # No worker keeps this one.
        (cut := wired.folders[wired.pair.leader()] / "cut").touch()
        held.callback(cut.unlink)
        team.run(lambda group: group.close())
        assert wired.pair.history()[0].outcome == "finished"


def test_a_leader_that_can_renew_its_lease_but_not_write_steps_aside(cluster, etcd, tmp_path):
    with contextlib.ExitStack() as held:
        wired = Wired(cluster, etcd, tmp_path, held)
        leader = wired.pair.leader()
        wired.pair.status()
        wired.cables[wired.folders[leader]].most_bytes = 500
        assert attach(cluster, wired.pair.address, 4).run(count) == [4] * 4
        assert wired.pair.leader() is not leader


def test_a_coordinator_leads_again_in_a_term_of_the_same_number_after_etcd_is_wiped(cluster):
    with contextlib.closing(Etcd()) as etcd:
        coordinator = cluster.own_coordinator("--store", etcd.new_store())
        wait_until(lambda: "leads, in term 2" in coordinator.log)
        etcd.wipe()
        wait_until(lambda: coordinator.log.count("leads, in term 2") == 2)
        assert cluster.team(1).run(count) == [1]


def test_etcd_may_lose_any_one_member_and_for_a_while_its_quorum(cluster):
    with contextlib.closing(Etcd(members=3)) as etcd:
        pair = Coordinators.start(cluster, etcd)
        term, team = pair.keys.get(LEADER).created, attach(cluster, pair.address, 4)
        etcd.processes[first := etcd.raft_leader()].send_signal(signal.SIGSTOP)
        team.pop().kill()
        assert team.run(count) == [3] * 3

        etcd.kill(first)
        etcd.kill(second := (first + 1) % 3)
        wait_until(lambda: pair.status().problem)
        assert team.run(count) == [3] * 3
        with pytest.raises(RingfoldError, match="cannot write its store for now, so nothing was"):
            pair.order("StopJob", team.job)
        team.pop().kill()
        assert not team.start(count)[0].has_answered(1)
        etcd.start(second)
        assert team.results() == [2, 2]
        assert [change.workers for change in pair.history(team.job)[0].changes] == [4, 3, 2]
        assert pair.leader() and pair.keys.get(LEADER).created == term


def test_a_standby_that_could_not_take_over_is_found_early(cluster, etcd, tmp_path):
    leader = cluster.own_coordinator("--store", store := etcd.new_store())
    wait_until(lambda: "leads" in leader.log)
    command = "coordinator", "--listen", "127.0.0.1:0", "--quiet", "--store", store
    with_its_own = commands.ringfold(*command, env={"XDG_STATE_HOME": str(tmp_path)})
    commands.assert_one_line_refusal(with_its_own, "has another token than")
    sound = cluster.own_coordinator("--store", store)
    rotated = cluster.own_coordinator("--store", store, env={"RINGFOLD_TOKEN": "another"})
    wait_until(lambda: "has another token than" in rotated.log)
    addresses = Addresses.parse(f"{leader.address},{sound.address},{rotated.address},127.0.0.1:1")
    findings = doctor._standbys(addresses, resolve_network(None))
    assert [finding.grade for finding in findings] == ["ok", "FAIL", "FAIL"]


def test_a_list_may_have_dead_addresses_but_not_two_stores(cluster):
    shared, other = cluster.coordinator, cluster.own_coordinator()
    assert attach(cluster, f"127.0.0.1:1, {shared.address}", 2).run(count) == [2, 2]
    with pytest.raises(ringfold.AttachError, match="do not share a store"):
        attach(cluster, f"{shared.address},{other.address}", 1)
    listed = commands.ringfold("status", "--coordinator", "127.0.0.1:1,127.0.0.1:2")
    commands.assert_one_line_refusal(listed, "127.0.0.1:1: Connection refused; 127.0.0.1:2: ")
