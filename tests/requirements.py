"""Prints requirements from pyproject.toml, for the environments that the make targets build."""

import sys
import tomllib
from pathlib import Path

# Their floors are tested. gRPC's companions must not be newer than gRPC.
FLOORED = ("jax", "grpcio", "grpcio-health-checking", "grpcio-reflection", "protobuf")
# Gigabytes that no environment here varies. The tests that need them are skipped.
LEFT_OUT = ("ringfold", "torch", "ray", "openmpi")

pyproject = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
running, extras = (pyproject["project"][key] for key in ("dependencies", "optional-dependencies"))
floors = [each.replace(">=", "==") for each in running if each.partition(">=")[0] in FLOORED]
testing = [each for each in extras["test"] if not each.startswith(LEFT_OUT)]
shipped = extras["etcd"] + extras["examples"]

SETS = {
    "newest": running + shipped + testing,
    "oldest": running + shipped + testing + floors,
    "image": running + shipped,
    "build": [*pyproject["build-system"]["requires"], "cmake", "ninja"],
}

if __name__ == "__main__":
    print(*SETS[sys.argv[1]], sep="\n")
