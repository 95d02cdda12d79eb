"""The training loop: shares of a batch, steps, preemption and checkpoints."""
