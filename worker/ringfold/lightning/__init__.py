"""A Lightning `Trainer` as an elastic job."""

from ringfold.lightning.strategy import ElasticStrategy

__all__ = ["ElasticStrategy"]
