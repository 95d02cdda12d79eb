"""TPU topologies: the value, the named slices, and the files that hold them."""

from ringfold_protos.topology.mesh import Topology

__all__ = ["Topology"]
