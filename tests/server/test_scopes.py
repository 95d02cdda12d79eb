"""`--access`: what each token may do, and what happens when the file changes."""

import dataclasses
import hashlib
import itertools
import os
from pathlib import Path

import grpc
import pytest

from ringfold import AttachError, Network, RingfoldError
from ringfold.process import environment
from ringfold_protos.protocol import messages, rpc, wire
from ringfold_protos.protocol.trust import digest
from ringfold_protos.v1 import coordinator_pb2
from ringfold_server.serving.tokens import Grant, Role, parse_access_file
from ringfold_server.serving.watched import Watched
from ringfold_server.web import site
from tests.faults.calls import assert_all, roll_call
from tests.support.cluster import wait_until
from tests.support.commands import assert_one_line_refusal, serve_from

OWNER = "owner"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
HEALTH = "/grpc.health.v1.Health/Check"
_ids = itertools.count(1)


def table(token, role, *jobs):
    """Each token's text is its name."""
    sha256 = hashlib.sha256(token.encode()).hexdigest()
    return f'[tokens.{token}]\nsha256 = "{sha256}"\njobs = {list(jobs)}\nrole = "{role}"\n'


@pytest.fixture(scope="module")
def coordinator(lasting_cluster, tmp_path_factory):
    file = tmp_path_factory.mktemp("access") / "access.toml"
    tables = [table(role, role, "a-*", "a") for role in ("read", "join", "admin")]
    file.write_text("".join(tables) + table("suffix", "admin", "*0"))
    options = "--access", file, "--http", "127.0.0.1:0"
    return lasting_cluster.own_coordinator(*options, env={"RINGFOLD_TOKEN": OWNER})


@pytest.fixture(scope="module")
def teams(lasting_cluster, coordinator):
    """Each job has a subgroup, and a run that has ended."""

    def split(group):
        group.sub = group.split(0)

    found = {}
    for job, token in (("a", "join"), ("b-job", OWNER)):
        options = {"job": job, "min_workers": 1, "network": Network(token=token)}
        lasting_cluster.team(1, **options).run(lambda group: group.close())
        found[job] = lasting_cluster.team(2, **options)
        found[job].run(split)
    return found


def call(coordinator, method, request, token):
    """The first reply, or the status that came in its place."""
    with grpc.insecure_channel(coordinator.address) as channel:
        try:
            return next(
                channel.stream_stream(method)(iter([request]), 10, rpc.authorization(token))
            )
        except grpc.RpcError as error:
            return error.code()


def hello(job, **changes):
    settings = messages.JobSettings(1, 1)
    plain = messages.Hello(job, next(_ids), "w", "host", "127.0.0.1:1", settings, 5.0)
    return wire.encode_from_worker(dataclasses.replace(plain, **changes))


# Y: allowed. 401: the token is unknown. 403: it does not allow this. Only "a" is in their scope.
TOKENS = ("", "wrong", "read", "join", "admin", OWNER)
TABLE = {
    ("GetPlan", "a"):         "401 401 Y   Y   Y   Y",
    ("GetPlan", "b-job"):     "401 401 403 403 403 Y",
    ("WatchPlan", "a"):       "401 401 Y   Y   Y   Y",
    ("WatchPlan", "b-job"):   "401 401 403 403 403 Y",
    ("GetStatus", ""):        "401 401 Y   Y   Y   Y",
    ("GetStatus", "a"):       "401 401 Y   Y   Y   Y",
    ("GetStatus", "b-job"):   "401 401 403 403 403 Y",
    ("GetHistory", ""):       "401 401 Y   Y   Y   Y",
    ("GetHistory", "a"):      "401 401 Y   Y   Y   Y",
    ("GetHistory", "b-job"):  "401 401 403 403 403 Y",
    ("Attach", "a"):          "401 401 403 Y   Y   Y",
    ("Attach", "b-job"):      "401 401 403 403 403 Y",
    ("DrainWorker", "a"):     "401 401 403 403 Y   Y",
    ("DrainWorker", "b-job"): "401 401 403 403 403 Y",
    ("EvictWorker", "a"):     "401 401 403 403 Y   Y",
    ("EvictWorker", "b-job"): "401 401 403 403 403 Y",
    ("StopJob", "a-idle"):    "401 401 403 403 Y   Y",
    ("StopJob", "b-idle"):    "401 401 403 403 403 Y",
    ("WatchLeadership", ""):  "401 401 Y   Y   Y   Y",
    (REFLECTION, ""):         "401 401 Y   Y   Y   Y",
    (HEALTH, ""):             "Y   Y   Y   Y   Y   Y",
    ("/", ""):                "401 401 Y   Y   Y   Y",
    ("/", "a"):               "401 401 Y   Y   Y   Y",
    ("/", "b-job"):           "401 401 403 403 403 Y",
    ("/metrics", ""):         "401 401 Y   Y   Y   Y",
    ("/healthz", ""):         "Y   Y   Y   Y   Y   Y",
}  # fmt: skip
ROUTES = set(site.ROUTES)


@pytest.mark.parametrize(("target", "job"), TABLE)
def test_every_role_against_every_rpc_and_route(coordinator, teams, target, job):
    def answer(token):
        if target in ROUTES:
            status = coordinator.get(f"{target}?job={job}", token)[0]
            return "Y" if status == 200 else str(status)
        if target in (REFLECTION, HEALTH):
            found = call(coordinator, target, b"\x3a\x00" * (target == REFLECTION), token)
        else:
            named = coordinator_pb2.WorkerRequest(job=job, worker="nobody").SerializeToString()
            request = hello(job) if target == "Attach" else named
            found = call(coordinator, rpc.method(target), request, token)
        # A command that is allowed gets as far as finding that there is nobody to act on.
        if isinstance(found, bytes) or found is grpc.StatusCode.NOT_FOUND:
            return "Y"
        return {"UNAUTHENTICATED": "401", "PERMISSION_DENIED": "403"}[found.name]

    assert list(map(answer, TOKENS)) == TABLE[target, job].split()


def test_the_table_leaves_nothing_out():
    methods = coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name
    assert {target for target, _ in TABLE} == {*methods, *ROUTES, REFLECTION, HEALTH} - {
        "Introduce"
    }


def test_a_token_sees_its_own_jobs_with_their_subgroups_and_no_trace_of_others(coordinator, teams):
    def views(token):
        replies = [
            call(coordinator, rpc.method(m), b"", token) for m in ("GetStatus", "GetHistory")
        ]
        return [*map(repr, replies), *(coordinator.get(p, token)[1] for p in ("/", "/metrics"))]

    run_id = coordinator.plan("a").run_id
    assert all("b-job" in view for view in views(OWNER))
    assert all(run_id in view or f"a/{run_id[:8]}" in view for view in views("read"))
    assert not any("b-job" in view for view in views("read"))
    for job, token, is_allowed in (("a", "read", True), ("b-job", "suffix", False)):
        subgroup = coordinator.jobs(job)[1].job
        assert subgroup.endswith("0")  # So the pattern of "suffix" fits the subgroup's own name.
        request = coordinator_pb2.PlanRequest(job=subgroup).SerializeToString()
        assert (
            isinstance(call(coordinator, rpc.method("GetPlan"), request, token), bytes)
            == is_allowed
        )
    assert not any("b-job" in view for view in views("suffix"))


def test_a_hello_cannot_reach_into_another_job(coordinator, teams):
    plan, subgroup = coordinator.plan("b-job"), coordinator.jobs("b-job")[1].job
    member = plan.members[0].id
    for request in (
        hello("a", id=member),
        hello("a", run_id=plan.run_id, epoch=9),
        hello("a/x", parent=messages.Parent(plan.run_id, (member,), "a")),
        hello(subgroup, parent=messages.Parent("", (member,), "a")),
    ):
        found = call(coordinator, rpc.method("Attach"), request, "admin")
        assert found is grpc.StatusCode.PERMISSION_DENIED
    assert teams["b-job"].run(lambda group: (roll_call(group), group.epoch)) == [(3, 1)] * 2


def test_a_refused_worker_is_told_why_and_a_command_names_its_token(lasting_cluster, coordinator):
    for token, cause in (("read", "has the role read"), ("join", "does not cover the job 'c'")):
        worker = lasting_cluster.attach(job="c", workers=1, network=Network(token=token))
        assert_all([worker.outcome()], AttachError, cause)
    team = lasting_cluster.team(1, job="a-brief")
    request = coordinator_pb2.PlanRequest(job="a-brief").SerializeToString()
    assert isinstance(call(coordinator, rpc.method("StopJob"), request, "admin"), bytes)
    wait_until(lambda: coordinator.history("a-brief")[0].ended_at)
    assert_all(team.attempt(roll_call), RingfoldError, "an operator (token admin) stopped the run")


def test_a_rotation_spares_running_jobs_and_a_broken_file_changes_nothing(cluster, tmp_path):
    def works(token):
        return coordinator.get("/metrics", token)[0] == 200

    (file := tmp_path / "access").write_text(table("old", "join", "*"))
    (own := tmp_path / "token").write_text("first")
    options = "--access=~/access", "--token-file=~/token", "--http", "127.0.0.1:0"
    coordinator = cluster.own_coordinator(*options, env={"HOME": str(tmp_path)})
    coordinator.token = "first"
    team = cluster.team(3, min_workers=1, network=Network(token="old"))
    waiting = cluster.attach(job="short of one", workers=2, network=Network(token="old"))
    wait_until(lambda: coordinator.jobs("short of one"))
    channel = grpc.insecure_channel(coordinator.address)
    request = coordinator_pb2.PlanRequest(job=team.job).SerializeToString()
    plans = channel.unary_stream(rpc.method("WatchPlan"))(request, 60, rpc.authorization("old"))
    next(plans)

    file.write_text(table("new", "boss", "*"))
    wait_until(
        lambda: 'ringfold_file_broken{file="access file"} 1' in coordinator.get("/metrics")[1]
    )
    assert "role must be" in coordinator.log and "role must be" in coordinator.get("/")[1]
    assert (works("old"), works("new"), "role must be" in coordinator.get("/", "old")[1]) == (
        True,
        False,
        False,
    )

    file.write_text(table("new", "join", "*"))
    own.write_text("second")
    wait_until(lambda: works("new") and works("second"))
    coordinator.token = "second"
    assert not (works("old") or works("first") or "role must be" in coordinator.get("/")[1])
    assert_all([waiting.outcome()], AttachError, "tokens have changed")
    team.pop().kill()
    assert team.run(roll_call) == [3, 3]
    with channel, pytest.raises(grpc.RpcError, match="the token is wrong"):
        next(plans)

    coordinator.kill()
    coordinator.start()
    team.run(lambda group: group.sync(0))
    assert team.run(lambda group: roll_call(group.split(0))) == [3, 3]
    team.pop().kill()
    assert team.run(roll_call) == [1]
    late = cluster.attach(job=team.job, min_workers=1, network=Network(token="old"))
    assert_all([late.outcome()], AttachError, "the token is wrong")
    plan = coordinator.plan(team.job)
    for request in (
        hello(team.job, run_id=plan.run_id),
        hello(team.job, id=plan.members[0].id, run_id=plan.run_id, epoch=plan.epoch + 1),
        hello("another", id=plan.members[0].id),
    ):
        found = call(coordinator, rpc.method("Attach"), request, "old")
        assert found is grpc.StatusCode.UNAUTHENTICATED
    cluster.attach(job=team.job, min_workers=1, network=Network(token="new")).result()


def test_a_token_from_a_pipe_is_read_once():
    reading, writing = os.pipe()
    with open(reading, "rb"):
        os.write(writing, b"secret")
        os.close(writing)
        file = Watched("token file", environment.token_in, Path(f"/dev/fd/{reading}"))
        assert not (file.refresh() or file.refresh() or file.problem) and file.value == "secret"


GOOD = table("t", "read", "é-*")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_an_access_file_reads_the_same_however_it_was_saved(encoding):
    shouted = GOOD.replace(digest("t").hex(), digest("t").hex().upper())  # As Get-FileHash has it.
    found = parse_access_file(shouted.replace("\n", "\r\n").encode(encoding))
    assert found == {digest("t"): Grant(Role.READ, ("é-*",), "t")}


@pytest.mark.parametrize(
    "form",
    [
        '[tokens.t{0}]\nsha256 = "{1}"\njobs = ["a", "b",]\nrole = "read"\n',
        '["tokens"."t{0}"]\n"sha256" = "{1}"\n"jobs" = []\n"role" = "read"\n',
        'tokens.t{0} = {{sha256 = "{1}", jobs = [], role = "read"}}\n',
        'tokens.t{0}.sha256 = "{1}"\ntokens.t{0}.jobs = []\ntokens.t{0}.role = "read"\n',
    ],
)
def test_thousands_of_tokens_are_taken_in_any_form_of_toml(form):
    text = "".join(form.format(number, digest(str(number)).hex()) for number in range(3000))
    assert len(parse_access_file(text.encode())) == 3000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "a table .tokens.NAME."),
        ("[tokens", "not TOML.*end of document"),
        pytest.param("a." * 12000 + "a = 1", "more parts", id="dotted key"),
        pytest.param('"a".' * 12000 + "a = 1", "more parts", id="quoted dotted key"),
        pytest.param("".join(f"[t{n}]\n" for n in range(9999)), "far more tables", id="tables"),
        pytest.param("a = " + "[" * 99999, "far more tables", id="nesting"),
        pytest.param(f"#{GOOD!r}\n" * 5000 + "[a.b]\n" * 9999, "far more tables", id="comments"),
        pytest.param("a = [" + "1," * 99999, "far more values", id="numbers"),
        pytest.param(GOOD + "n = " + "9" * 5000, "very long number", id="number"),
        pytest.param('"\\' * 500_000, "not TOML", id="quotes"),
        pytest.param(GOOD.replace("é-*", "a.b.c.d.e") + "# f.g.h.i.j\nx", "not TOML", id="dots"),
        (GOOD.replace("tokens", "token"), "a table .tokens.NAME."),
        (GOOD.replace("jobs", "job"), "keys must be sha256, jobs and role"),
        (GOOD.replace("['é-*']", "'*'"), "jobs must be a list"),
        (GOOD.replace(digest("t").hex(), "the token itself"), "64 hexadecimal digits$"),
        (GOOD.replace(digest("t").hex(), digest("").hex()), "an empty token"),
        (GOOD + GOOD.replace("tokens.t", "tokens.u"), r"tokens.u. has the sha256 of .tokens.t"),
    ],
)
def test_what_is_wrong_with_an_access_file_is_named(text, cause):
    with pytest.raises(RingfoldError, match=cause):
        parse_access_file(text.encode())


def test_nothing_in_an_access_files_place_ends_the_following_of_it(tmp_path):
    def parse(content):
        if content == b"fatal":
            raise MemoryError
        return parse_access_file(content)

    (path := tmp_path / "access").write_text(GOOD)
    watched = Watched("access file", parse, path)
    for spoil in (os.mkfifo, lambda path: path.write_text("fatal")):
        path.unlink()
        spoil(path)
        assert not watched.refresh() and not watched.refresh() and watched.problem
    path.write_text("[tokens]")
    assert not watched.refresh() and watched.refresh() and watched.value == {}


def test_it_does_not_start_on_an_access_file_that_it_cannot_use(tmp_path):
    assert_one_line_refusal(serve_from(tmp_path, "--access", "/dev/zero"), "over the limit")
