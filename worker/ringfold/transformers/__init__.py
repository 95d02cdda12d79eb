"""Hugging Face's `Trainer` as an elastic job."""

from ringfold.transformers.trainer import Trainer

__all__ = ["Trainer"]
