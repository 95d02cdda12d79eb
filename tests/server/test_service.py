import json
import shutil
import subprocess
import sys

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from ringfold import Rings, Topology, ring_permutations
from ringfold_protos.protocol import rpc
from ringfold_protos.v1 import coordinator_pb2


def test_the_plan_holds_the_topology_and_the_rings(cluster):
    topology = Topology.from_slice("v4-8")
    team = cluster.team(4, rings=Rings(topology, 2, [1, 0, 3, 2]))
    plan = cluster.coordinator.plan(team.job)
    assert (plan.epoch, plan.topology) == (1, topology.serialized())
    assert [member.name for member in plan.members] == ["w0", "w1", "w2", "w3"]
    tables = [list(ring.pred) for ring in plan.rings], [list(ring.rank) for ring in plan.rings]
    assert tables == ring_permutations(1, 2, [1, 0, 3, 2])
    assert team.run(lambda group: group.topology) == [topology] * 4


def test_the_coordinators_topology_is_the_default(cluster):
    coordinator = cluster.own_coordinator("--topology", "v5e-16")
    plan = coordinator.plan(cluster.team(2).job)
    assert plan.topology == Topology.from_slice("v5e-16").serialized()
    assert list(plan.rings[0].rank) == [0, 1] + [-1] * 14


def test_an_unknown_job_is_not_found(cluster):
    with pytest.raises(grpc.RpcError) as caught:
        cluster.coordinator.plan("nobody")
    assert caught.value.code() is grpc.StatusCode.NOT_FOUND


def test_a_watcher_gets_each_plan(cluster):
    job = cluster.new_job()
    with grpc.insecure_channel(cluster.coordinator.address) as channel:
        watch = channel.unary_stream(
            rpc.method("WatchPlan"), response_deserializer=coordinator_pb2.Plan.FromString
        )
        request = coordinator_pb2.PlanRequest(job=job).SerializeToString()
        plans = watch(request, 60, cluster.coordinator.metadata)
        team = cluster.team(3, job=job, min_workers=1)
        first = next(plans)
        team[1].kill()
        team[::2].run(lambda group: group.barrier())
        second = next(plans)
    assert (first.epoch, len(first.members)) == (1, 3)
    assert (second.epoch, [member.name for member in second.members]) == (2, ["w0", "w2"])


def test_jobs_do_not_meet(cluster):
    teams = [cluster.team(2), cluster.team(3)]
    for team in teams:
        team.start(lambda group: group.all_reduce(1))
    assert [team.results() for team in teams] == [[2, 2], [3, 3, 3]]


@pytest.mark.parametrize("service", ["", rpc.SERVICE])
def test_health_is_served(cluster, service):
    with grpc.insecure_channel(cluster.coordinator.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.skipif(shutil.which("grpcurl") is None, reason="needs grpcurl")
@pytest.mark.parametrize("is_plain", [True, False])
def test_grpcurl_fetches_a_plan_without_a_proto_file(cluster, is_plain):
    coordinator, request = cluster.coordinator, json.dumps({"job": cluster.team(2).job})
    tls = "-cacert", coordinator.state_dir / "self-signed.crt", "-servername", "ringfold.invalid"
    options = *(["-plaintext"] if is_plain else tls), "-H", ": ".join(coordinator.metadata[0])
    target = coordinator.address, f"{rpc.SERVICE}/GetPlan"
    plan = json.loads(subprocess.check_output(["grpcurl", *options, "-d", request, *target]))
    assert (plan["epoch"], plan["rings"]) == (1, [{"pred": [1, 0], "rank": [0, 1]}])


def test_reflection_describes_the_service(cluster):
    coordinator = cluster.own_coordinator("--insecure")  # This client cannot send a token.
    with grpc.insecure_channel(coordinator.address) as channel:
        pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
        get_plan = pool.FindServiceByName(rpc.SERVICE).methods_by_name["GetPlan"]
    assert {"epoch", "topology", "members", "rings"} <= set(get_plan.output_type.fields_by_name)


def test_sigterm_ends_it_cleanly(cluster):
    coordinator = cluster.own_coordinator()
    cluster.team(1)
    coordinator.process.terminate()
    assert coordinator.process.wait(10) == 0
    assert "Traceback" not in coordinator.log


def test_neither_the_coordinator_nor_the_package_imports_a_framework():
    code = "import sys, ringfold.cli, ringfold_server.serve; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "jaxlib", "torch"} & set(modules)
