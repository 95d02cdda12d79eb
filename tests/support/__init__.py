import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def tensorflow_cases(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())
