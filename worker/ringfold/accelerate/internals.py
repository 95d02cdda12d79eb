"""Every private name of Accelerate's that the adapter relies on."""

from typing import Any, NamedTuple

import accelerate

from ringfold.torch.training.releases import require

require(
    accelerate, "1.16", {accelerate.Accelerator: "_models _optimizers _schedulers _custom_objects"}
)


class Prepared(NamedTuple):
    """What the script has prepared or registered, without Accelerate's wrappers."""

    models: list[Any]
    optimizers: list[Any]
    others: list[Any]


def prepared_by(accelerator: Any) -> Prepared:
    schedulers = [each.scheduler for each in accelerator._schedulers]
    others = [*schedulers, *filter(None, [accelerator.scaler])]
    registered = (getattr(each, "scheduler", each) for each in accelerator._custom_objects)
    return Prepared(
        list({id(each): each for each in accelerator._models}.values()),
        [each.optimizer for each in accelerator._optimizers],
        others + [each for each in registered if not any(each is known for known in others)],
    )
