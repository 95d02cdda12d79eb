import pytest

from ringfold import ring_permutations
from tests.support import tensorflow_cases


@pytest.mark.parametrize("case", tensorflow_cases("ring_permutations"))
def test_tables_are_tensorflows(case):
    arguments = case["num_workers"], case["num_subchunks"], case["gpu_perm"]
    if case.get("error"):
        with pytest.raises(ValueError, match="subchunks"):
            ring_permutations(*arguments)
    else:
        assert ring_permutations(*arguments) == (case["pred"], case["rank"])


@pytest.mark.parametrize("subchunks", [-1, 0, 1, 9])
def test_no_devices_give_empty_tables(subchunks):
    assert ring_permutations(0, subchunks, [0, 1]) == ([], [])
    assert ring_permutations(3, subchunks, []) == ([], [])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((2, 0, [0, 1]), "subchunks"),
        ((2, 1, [0, 0]), "permutation"),
        ((2, 1, [1, 2]), "permutation"),
        ((-1, 1, [0]), "num_tasks"),
    ],
)
def test_what_would_give_wrong_sums_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ring_permutations(*arguments)
