import pytest

from tests.support.jobs import Job


@pytest.fixture
def job(cluster, tmp_path):
    return Job(cluster, tmp_path)
