"""The training loop's simulation.

The real `Driver`, sources, checks and policies run each worker's script, in a greenlet of its own.
`model` stands in for all beneath the `Communicator`, which the agreement's own simulation covers.
"""

from tests.support.training.world import World

__all__ = ["World"]
