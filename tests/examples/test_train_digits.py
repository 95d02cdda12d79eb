import pytest

from tests.support import ROOT
from tests.support.commands import ringfold, training_reports

SCRIPT = ROOT / "examples" / "train_digits.py"


def test_four_workers_reach_the_accuracy_of_one_and_end_with_the_same_bits():
    ((alone, _),) = training_reports(ringfold("run", "-n", 1, SCRIPT))
    reports = training_reports(ringfold("run", "-n", 4, SCRIPT))
    assert len(reports) == 4 and len(set(reports)) == 1
    assert alone > 0.95
    assert reports[0][0] == pytest.approx(alone, abs=0.003)
