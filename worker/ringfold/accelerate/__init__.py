"""A script for Hugging Face's Accelerate as an elastic job."""

from ringfold.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
