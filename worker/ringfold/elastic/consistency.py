"""Checks that the workers run the same loop. Otherwise they would train on, wrongly, in silence."""

import logging
from dataclasses import replace

from ringfold.elastic.exchange import Exchange
from ringfold.elastic.orders import Order, Terms
from ringfold.elastic.progress import Loop, Progress
from ringfold.values.dtypes import Array
from ringfold_protos.errors import MismatchError

logger = logging.getLogger("ringfold")


def agree_on_terms(exchange: Exchange, order: Order, epochs: int) -> Terms:
    """This worker's terms, with rank 0's seed."""
    own = order.terms
    names = ("samples", "batch_size", "shuffle", "epochs")
    row = [own.samples, own.batch_size, own.shuffle, epochs, *divmod(own.seed, 2**32)]
    table = exchange.poll("loop", row)[0].reshape(-1, len(row)).astype(int)
    for name, values in zip(names, map(set, table.T.tolist()), strict=False):
        if len(values) > 1:
            raise MismatchError(f"the workers disagree on the loop's {name}: {sorted(values)}")
    high, low = table[0, len(names) :].tolist()
    return replace(own, seed=high * 2**32 + low)


def check_terms(progress: Progress, order: Order, founders: Terms | None, loop: Loop) -> None:
    """For a joiner, or for the `founders` of a resumed job. A joiner takes the run's seed."""
    run, own = progress.terms, founders or order.terms
    source = "the checkpoint" if founders else "the run"
    names = ["samples", "batch_size", "shuffle"] + ["seed"] * bool(founders and order.is_seed_given)
    for name in names:
        if getattr(own, name) != getattr(run, name):
            raise ValueError(
                f"this loop has {name}={getattr(own, name)}, but {source} has "
                f"{getattr(run, name)}, so samples would be skipped or used twice"
            )
    digests = {progress.digest, loop.digest(progress)}
    if len(digests - {0}) > 1:
        problem = f"the sampler's order differs from that of {source}"
        if not founders:
            raise ValueError(f"{problem}: it must depend only on its seed and its epoch")
        logger.warning("%s, so this epoch will repeat some samples and skip others", problem)


def check_digests(progress: Progress, orders: Array, settings: Array) -> None:
    if len(set(orders.flat) - {0}) > 1:
        raise MismatchError(
            f"the workers' samplers give different orders in epoch {progress.epoch}. "
            "A sampler must depend only on its seed and its epoch"
        )
    if len(set(settings.flat)) > 1:
        raise MismatchError(
            f"the workers' learning rates differ before step {progress.step}. Pass the scheduler "
            "to Elastic, and step it only by what all share, such as elastic.mean(loss)"
        )
