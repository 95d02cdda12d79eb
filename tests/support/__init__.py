import json
from pathlib import Path

ROOT = Path(__file__).parents[2]


def tensorflow_cases(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())
