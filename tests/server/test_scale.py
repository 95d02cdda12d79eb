"""What keeps a large run's cost in proportion to its size."""

import random
import sys

import pytest
import uvloop

from ringfold.process import user_files
from ringfold_protos.address import Address
from ringfold_protos.protocol import messages, wire
from ringfold_protos.protocol.amendments import Amendment
from ringfold_protos.topology import Topology
from ringfold_server.jobs import events
from ringfold_server.jobs.coordinator import Coordinator, Policy
from ringfold_server.planning.placement import Placement
from ringfold_server.planning.planner import first_plan, next_plan
from ringfold_server.runs.steps import Send
from tests.support.crowd import Crowd


def hello(number, settings, **fields):
    address = f"10.0.0.1:{number + 1}"
    return messages.Hello(
        "job", number, f"w{number}", f"h{number // 2}", address, settings, 60, **fields
    )


@pytest.mark.parametrize("topology", [b"", Topology.from_slice("v4-128").serialized()], ids=len)
def test_an_amendment_gives_the_next_plan_exactly(topology):
    dice, settings = random.Random(0), messages.JobSettings(8, 1, topology=topology, subchunks=2)
    plan = first_plan("run", settings, [hello(number, settings) for number in range(8)])
    for turn in range(1, 200):
        members = [m for m in plan.members if dice.random() < 0.8] or list(plan.members)
        placement = Placement(settings, members)
        members += [
            placement.place(hello(8 * turn + n, settings)) for n in range(dice.randrange(4))
        ]
        old, plan = plan, next_plan(plan, settings, members)
        verdict = messages.Verdict(old.epoch, 0, None, amendment=Amendment.between(old, plan))
        heard = wire.decode_from_coordinator(wire.encode_from_coordinator(verdict))
        assert heard.amendment.applied_to(old) == plan


def work_of_a_life(size):
    """The lines that run, and the messages that go out, while a job starts, doubles and ends."""

    def trace(*_):
        work[0] += 1
        return trace

    def tell(*told):
        for event in (*told, events.Tick()):
            sends = coordinator.step(event, 0).messages
            work[1] += sum(len(each.workers) for each in sends if isinstance(each, Send))

    def all_say(workers, message):
        tell(*(events.Received(worker, message) for worker in workers))

    coordinator, work = Coordinator(Policy(may_lack_runs=False), [], random.randbytes, 0), [0, 0]
    settings, founders, joiners = messages.JobSettings(size, 1), range(size), range(size, 2 * size)
    sys.settrace(trace)
    try:
        tell(*(events.Opened(hello(number, settings)) for number in founders))
        all_say(founders, messages.Probed(0, 0, messages.Answer.RUNNING))
        (run,) = coordinator.jobs.runs.values()
        tell(*(events.Opened(hello(number, settings)) for number in joiners))
        all_say(joiners, messages.Join(b"sync"))
        all_say(founders, messages.Report(1, messages.Cause.JOIN, 0, 1, b"sync", in_sync=True))
        assert len(run.plan.members) == 2 * size
        all_say(founders, messages.Leave(5))
        tell(*map(events.Closed, joiners))
        tell(*(events.Opened(hello(2 * size + number, settings)) for number in founders))
    finally:
        sys.settrace(None)
    return work


def test_the_work_grows_no_faster_than_the_workers():
    for small, large in zip(work_of_a_life(100), work_of_a_life(800), strict=True):
        assert large < 8.4 * small


def test_a_crowd_gets_its_first_plan_whole_and_the_next_in_a_few_bytes(cluster):
    async def live():
        crowd = Crowd(300, user_files.own_token())
        first = await crowd.attach(Address.parse(coordinator.address))
        second = await crowd.lose(100)
        crowd.close()
        assert second.members == first.members[:100] + first.members[101:]
        assert second.rings[0].rank == tuple(coordinator.plan(first.job).rings[0].rank)
        assert crowd.verdict_bytes < 300

    coordinator = cluster.own_coordinator()
    uvloop.run(live())
