"""`ringfold.Local`."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass

from ringfold.elastic.sources.base import checked_count

_MOST_FRAGMENTS = 256
# Below this, a merge's time is all latency, so more of them would only wait more often.
_LEAST_FRAGMENT_BYTES = 64 << 10


@dataclass(frozen=True)
class Local:
    """Streaming DiLoCo, for workers whose links are too slow to average every step.

    Args:
        steps: Each fragment of the model is merged once in so many steps.
        lr: With `momentum`, that of Nesterov's update, which the workers' mean change goes through.
        fragments: They are merged in turn. By default, there are enough to keep the link busy.
        delay: The steps for which training goes on while a merge is under way.
        site: Workers that give the same name average their gradients in every step.
    """

    steps: int = 30
    _: KW_ONLY
    lr: float = 0.7
    momentum: float = 0.9
    fragments: int | None = None
    delay: int = 2
    site: str | None = None

    def __post_init__(self) -> None:
        checked_count("steps", self.steps, 1)
        if checked_count("delay", self.delay, 0) > self.steps:
            raise ValueError(
                f"delay must be at most steps, since a fragment's merge ends before its next "
                f"begins, but delay is {self.delay} and steps is {self.steps}"
            )
        if self.fragments is not None:
            checked_count("fragments", self.fragments, 1, _MOST_FRAGMENTS)
        if not isinstance(self.lr, numbers.Real) or not 0 < float(self.lr) < math.inf:
            raise ValueError(f"lr must be a number above 0, not {self.lr!r:.60}")
        if not isinstance(self.momentum, numbers.Real) or not 0 <= float(self.momentum) < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, not {self.momentum!r:.60}")
        if self.site is not None and not (isinstance(self.site, str) and self.site):
            raise TypeError(f"site must be a name or None, not {self.site!r:.60}")


def extrapolates(local: Local) -> bool:
    """Whether a merged value can lie outside the range of the workers' own."""
    return local.momentum > 0 or local.lr > 1


def count_of_fragments(local: Local, nbytes: int) -> int:
    """By default, the next merge begins as the last one ends."""
    if local.fragments is not None:
        return local.fragments
    in_a_row = local.steps // max(local.delay, 1)
    return max(min(in_a_row, nbytes // _LEAST_FRAGMENT_BYTES, _MOST_FRAGMENTS), 1)


def terms_of(local: Local, compress: str | None) -> str:
    """What the workers of a run must agree on."""
    outer = f"lr={float(local.lr)}, momentum={float(local.momentum)}"
    merges = f"fragments={local.fragments}, delay={local.delay}"
    return f"Local({local.steps}, {outer}, {merges}) with compress={compress}"
