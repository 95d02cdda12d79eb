"""Hugging Face's `Trainer` as an elastic job."""

from ringfold.transformers.trainer import Trainer, elastic

__all__ = ["Trainer", "elastic"]
