"""What a Lightning `Trainer` can be set to do that an elastic job would get wrong."""

from typing import Any

from lightning.pytorch import callbacks
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from ringfold.lightning.internals import syncs_batch_norm

_CALLBACKS = {
    callbacks.StochasticWeightAveraging: (
        "swaps the scheduler, and ends with an epoch that takes no step. Use WeightAveraging"
    ),
    callbacks.ModelPruning: "replaces parameters while they are being averaged",
    callbacks.SpikeDetection: "fails when it is given its state, as in a join or a resume",
    callbacks.ThroughputMonitor: "would count one worker's operations against the job's time",
}


def check(trainer: Any) -> None:
    module = trainer.lightning_module
    reasons = {
        f"{type(callback).__name__} {reason}": True
        for kind, reason in _CALLBACKS.items()
        for callback in trainer.callbacks
        if isinstance(callback, kind)
    }
    for callback in trainer.callbacks:
        hook = type(callback).on_train_epoch_start
        reasons[f"{type(callback).__name__} runs trials in the midst of a fit"] = (
            isinstance(callback, callbacks.LearningRateFinder)
            and hook is not callbacks.Callback.on_train_epoch_start
        )
    reasons["a training_step that takes dataloader_iter reads batches that cannot be shared"] = (
        is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True)
    )
    reasons["sync_batchnorm needs every worker in every forward pass"] = syncs_batch_norm(trainer)
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"ElasticStrategy cannot run this fit: {reason}")
