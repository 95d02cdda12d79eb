"""Checkpoints in a real S3 server."""

import contextlib
import itertools
import os
import time

import numpy as np
import pytest

import ringfold
from ringfold.state import store
from tests.support.buckets import S3Server, needs_s3
from tests.support.cluster import wait_until
from tests.support.jobs import await_checkpoint, die, folder, preempt

IMPORTS = ("s3fs",)
pytestmark = [pytest.mark.frameworks, needs_s3]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with contextlib.closing(S3Server(tmp_path_factory.mktemp("s3"))) as server:
        yield server


def train(env, url, before=await_checkpoint, steps=3, **options):
    """Both of its files take several parts. Returns the step that it began at."""
    os.environ.update(env)
    store._LEAST_PART_BYTES, size = 5 << 20, 9 << 17
    state = {"frozen": np.arange(size, dtype=float), "trained": np.zeros(size)}
    with ringfold.Elastic(state, checkpoints=url, **options) as elastic:
        first = elastic.step
        for _ in elastic.shares(steps, 1, shuffle=False):
            if before(elastic) == "break":
                break
            elastic.state["trained"] += elastic.mean(1.0)
    assert (elastic.state["trained"] == elastic.step).all()
    assert (elastic.state["frozen"] == np.arange(size)).all()
    return first


def test_a_preempted_job_resumes_from_its_bucket_which_has_one_copy(job, s3):
    env, url = s3.env, "s3://bucket/preempted/run"
    team = job.start(lambda: train(env, url, lambda elastic: elastic.step == 1 and preempt()), 2)
    assert [each.code for each in team.outcomes()] == [143] * 2
    names = sorted(path.rpartition("/")[2][:6] for path in s3.files.glob(f"{url}/*.safetensors"))
    assert names == ["frozen", "step-0"]
    assert job.run(lambda: train(env, url), 3) == [2] * 3


def test_a_job_survives_a_kill_after_each_request_of_its_uploads(job, s3):
    def work(url, fatal):
        import s3fs

        async def call(request, real=s3fs.core._error_wrapper, **options):
            result, method = await real(request, **options), request.__name__
            is_change = method.startswith(("put", "create", "upload", "complete", "delete"))
            if has_begun and is_change and next(changes) == fatal:
                (folder() / "fatal").write_text(f"{method} {has_begun[-1]}")
                die()
            return result

        def before(elastic):
            await_checkpoint(elastic)
            has_begun.append(elastic.step)

        has_begun, changes, s3fs.core._error_wrapper = [], itertools.count(), call
        return train(env, url, before, steps=2, checkpoint_every=0)

    env, methods, resumes = s3.env, set(), []
    for fatal in itertools.count():
        url = f"s3://bucket/killed-{fatal}"
        (worker,) = job.start(lambda url=url, fatal=fatal: work(url, fatal), 1)
        with contextlib.suppress(EOFError):
            worker.result()
            break
        method, step = (job.folder / "fatal").read_text().split()
        methods.add(method)
        resumes += job.run(lambda url=url: train(env, url, steps=2), 1)
        assert resumes[-1] in (int(step), int(step) + 1)
    assert resumes == sorted(resumes) and set(resumes) == {0, 1, 2}
    assert {"create_multipart_upload", "upload_part", "complete_multipart_upload"} < methods


@pytest.mark.timeout(400)
def test_a_job_outlasts_a_store_that_is_down_for_a_minute(job, s3):
    """One job trains on through the outage, and another is preempted in the midst of it."""

    def periodic(elastic):
        (folder() / "training").touch()
        time.sleep(0.01)
        if (folder() / "up").exists():
            ups.append(elastic.step)
            return elastic._driver.saver.ledger.newest[0] > ups[0] and "break"
        return None

    def preempted(elastic):
        if elastic.step == 1:
            (folder() / "waiting").touch()
            wait_until((folder() / "down").exists)
            preempt()

    env, url, ups = s3.env, "s3://bucket/outage", []
    (one,) = job.start(lambda: train(env, url, periodic, 10**9, checkpoint_every=1), 1)
    (other,) = job.start(lambda: train(env, f"{url}-last", preempted), 1)
    wait_until(lambda: (job.folder / "training").exists() and (job.folder / "waiting").exists())
    s3.close()
    (job.folder / "down").touch()
    time.sleep(60)
    assert not one.has_answered() and not other.has_answered()
    s3.start()
    (job.folder / "up").touch()
    assert one.result(200) == 0 and other.outcome(200).code == 143
    assert job.run(lambda: train(env, f"{url}-last"), 1) == [2]
    assert any("was not written" in line for line in one.log())


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"AWS_SECRET_ACCESS_KEY": "wrong"}, "signature"), ({"AWS_ACCESS_KEY_ID": "x"}, "access key")],
)
def test_wrong_credentials_fail_at_the_start(job, s3, change, cause):
    env = s3.env | change
    with pytest.raises(OSError, match=f"(?i)cannot be written to s3://bucket/run: .*{cause}"):
        job.run(lambda: train(env, "s3://bucket/run", lambda _: die()), 1)
