"""Fast collective communication for JAX, PyTorch and NumPy that survives a killed worker."""

import os as _os

# Read when gRPC loads. Its fork handlers only print warnings here, since no child uses a group.
_os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Otherwise it logs every failed TLS handshake, with which any stranger could fill a log.
_os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

from ringfold.api.attaching import attach
from ringfold.api.group import Group
from ringfold.api.handles import Handle, pack
from ringfold.api.reducer import Reducer
from ringfold.elastic.local.settings import Local
from ringfold.elastic.sources.indices import Indices
from ringfold.elastic.steps import Step
from ringfold.elastic.trees import Elastic
from ringfold.process.settings import Network, Replica, Rings
from ringfold_protos.errors import (
    AttachError,
    CallTimeoutError,
    CoordinatorLostError,
    EvictedError,
    MembershipChangedError,
    MismatchError,
    RingfoldError,
    TopologyError,
    WorkerLostError,
)
from ringfold_protos.permutations import ring_permutations
from ringfold_protos.topology import Topology

__all__ = [
    "AttachError",
    "CallTimeoutError",
    "CoordinatorLostError",
    "Elastic",
    "EvictedError",
    "Group",
    "Handle",
    "Indices",
    "Local",
    "MembershipChangedError",
    "MismatchError",
    "Network",
    "Reducer",
    "Replica",
    "RingfoldError",
    "Rings",
    "Step",
    "Topology",
    "TopologyError",
    "WorkerLostError",
    "attach",
    "pack",
    "ring_permutations",
]
