"""Drives the real logic of the coordinator and the workers through seeded faults.

All that decides anything is the product's: the `Coordinator`, and each worker's `Agreement`,
`Watch`, `Outbox` and `KnownMembers`. Only what lies round them is modelled: threads, gRPC, sockets
and the pump. `World(seed).run()` replays a seed.
"""

from tests.support.simulation.standby import WorldWithStandby
from tests.support.simulation.world import World

__all__ = ["World", "WorldWithStandby"]
