"""What a `Trainer` can be set to do that an elastic job would get wrong."""

from typing import Any

from ringfold.transformers import internals

_BEFORE_AVERAGING = "updates each layer during the backward pass, before its gradient is averaged"
# Their state dicts hold projectors, which only pickle could carry to a joiner.
_PROJECTING = "galore", "apollo"


def check(trainer: Any) -> None:
    args, kind = trainer.args, type(trainer).__name__
    optimizer, replaced = args.optim.value, internals.replaced_methods_of(type(trainer))
    reasons = {
        "deepspeed averages the gradients by itself": trainer.is_deepspeed_enabled,
        "fsdp and parallelism_config need a fixed set of processes. For sharded models, use "
        "ringfold.torch.Elastic": args.fsdp or args.parallelism_config,
        "the Trainer's own DDP is on, since a launcher has set a WORLD_SIZE above 1. Start the "
        "workers with `ringfold run`": args.world_size > 1,
        "this process sees several GPUs. Start a worker for each, as `ringfold run -n` does, or "
        "set CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        "auto_find_batch_size would give the workers different batches. To need less memory, "
        "pass micro_batch=": args.auto_find_batch_size,
        "enable_jit_checkpoint would save from one worker's signal handler. Pass checkpoints=, "
        "which saves on SIGTERM": args.enable_jit_checkpoint,
        "save_on_each_node needs fixed ranks, and rank 0 saves for all": args.save_on_each_node,
        "dataloader_in_order=False would give the workers different batches": (
            not args.dataloader_in_order
        ),
        f"optim={optimizer!r} {_BEFORE_AVERAGING}": optimizer.endswith(("lomo", "layerwise")),
        f"optim={optimizer!r} has a state that cannot be sent": optimizer.startswith(_PROJECTING),
        "sync_ref_model changes a model that no joiner would get": getattr(
            args, "sync_ref_model", 0
        ),
        f"{kind} keeps the samples that it generates from step to step, on one worker alone": (
            internals.keeps_samples_between_steps(trainer)
        ),
        f"{kind} has its own {' and '.join(replaced)}, which Ringfold's loop replaces": replaced,
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"this Trainer cannot be elastic: {reason}")
