import pytest

from ringfold_protos.protocol.messages import FailureKind
from tests.support.simulation import World


def simulate(seeds, **flaws):
    kinds = set()
    for seed in seeds:
        try:
            kinds |= World(seed, **flaws).run()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
    return kinds


@pytest.mark.parametrize("schedules", [4000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(1200)
def test_survivors_agree_and_nobody_is_stuck(schedules):
    assert simulate(range(schedules)) == {
        None,
        FailureKind.MISMATCH,
        FailureKind.MEMBERSHIP,
        FailureKind.WORKER_LOST,
        FailureKind.TIMEOUT,
    }


def test_returning_before_the_closing_barrier_is_caught():
    with pytest.raises(AssertionError, match=r"seed \d+: .*the workers differ"):
        simulate(range(4000), skips_barrier=True)
