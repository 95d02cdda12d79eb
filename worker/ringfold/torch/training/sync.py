"""`sync` for modules, optimizers and whatever else has state."""

from typing import Any

from ringfold.api.communicator import GroupCommunicator
from ringfold.api.group import Group
from ringfold.state.handover import Handover
from ringfold.torch.training.holders import registry_of


def sync(group: Group, *stateful: Any) -> None:
    """As `Group.sync`, but in place: a joiner's objects take on the group's state.

    Each is a module, an optimizer, anything else with `state_dict` and `load_state_dict`, a
    tensor, or a dict such as `{"step": 0}` or a state dict. Only the parameters must already
    match: optimizer state and buffers that a joiner has yet to create arrive too.
    """
    communicator = GroupCommunicator(group)
    with communicator.refusing("sync"):
        registry = registry_of(stateful, is_for_checkpoints=False)
        if not communicator.has_state:
            registry.check_can_be_sent()
    handover = Handover(registry)
    handover.run(communicator, has_state=communicator.has_state, admits=True)
    handover.load()
