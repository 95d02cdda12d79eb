import contextlib
import os
import tempfile

import hypothesis
import pytest

from tests.support.cluster import Cluster, Coordinator
from tests.support.etcd import Etcd

# Shrinking would take minutes on real processes, so a failure shows its example as it was found.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=["explicit", "generate"]
)
hypothesis.settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith(("RINGFOLD_", "ETCDCTL_"))]:
    del os.environ[variable]

# The tests' own token and private coordinators stay apart from the user's, and from each other's.
_state_home = tempfile.TemporaryDirectory(prefix="ringfold-state-")
os.environ["XDG_STATE_HOME"] = _state_home.name


def pytest_itemcollected(item):
    """A module's tests share workers, and modules with the same `IMPORTS` share that start-up."""
    group = getattr(item.module, "IMPORTS", [item.module.__name__])[-1]
    item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def shared_coordinator():
    with contextlib.closing(Coordinator()) as coordinator:
        yield coordinator


@pytest.fixture(scope="module")
def etcd():
    with contextlib.closing(Etcd()) as etcd:
        yield etcd


@pytest.fixture
def cluster(shared_coordinator, request):
    """A module's `IMPORTS` says what its workers should start with."""
    with Cluster(shared_coordinator, getattr(request.module, "IMPORTS", ())) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def lasting_cluster(shared_coordinator, request):
    """For teams that the tests of one module share."""
    with Cluster(shared_coordinator, getattr(request.module, "IMPORTS", ())) as cluster:
        yield cluster
