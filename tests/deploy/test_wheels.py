"""The wheels of `make wheels`, installed as a user would. `make test-wheels` builds them."""

import os
import re
import shutil
import zipfile

import pytest

from tests.support import ROOT
from tests.support.commands import run, training_reports

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif("WHEELS" not in os.environ, reason="run make test-wheels"),
]

NEWEST_PYTHON = "3.15"


def wheel(tag):
    (found,) = (ROOT / os.environ["WHEELS"]).glob(f"ringfold-*-{tag}-*manylinux_2_27_*.whl")
    return found


def succeed(*command, **options):
    finished = run(*command, timeout=600, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.mark.parametrize("tag", ["cp311-cp311", "cp312-abi3"])
def test_the_extension_needs_only_the_c_library_and_keeps_its_cxx_library_to_itself(tmp_path, tag):
    with zipfile.ZipFile(wheel(tag)) as archive:
        (name,) = [each for each in archive.namelist() if re.search(r"\.so\b", each)]
        extension = archive.extract(name, tmp_path)
    dynamic = succeed("readelf", "--dynamic", extension)
    needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([^.-]+)", dynamic))
    assert "c" in needed and needed <= {"c", "m", "dl", "pthread", "gcc_s", "ld"}
    assert not re.search("RPATH|RUNPATH", dynamic)
    exported = succeed("nm", "--dynamic", "--defined-only", "--just-symbols", extension)
    assert exported.split() == ["PyInit_extension"]


@pytest.mark.parametrize(
    ("python", "tag"),
    [("3.11", "cp311-cp311"), ("3.12", "cp312-abi3"), (NEWEST_PYTHON, "cp312-abi3")],
)
def test_with_no_compiler_a_wheel_trains_the_example_through_a_kill(tmp_path, python, tag):
    venv = tmp_path / "venv"
    succeed(ROOT / "tests/make-venv.sh", python, venv, cwd=ROOT)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    user = {"cwd": tmp_path, "env": {"PATH": str(venv / "bin"), "PYTHONPATH": ""}}
    succeed("pip", "install", "--only-binary=:all:", f"{wheel(tag)}[examples]", **user)

    # Encrypted links show that the OpenSSL in the wheel works.
    user["env"] |= {"RINGFOLD_TRANSPORT": "tcp", "RINGFOLD_ENCRYPT": "1"}
    example = "examples/elastic_digits.py", "--kill-at", 100
    finished = run("ringfold", "run", "-n", 3, "--restarts", 1, *example, timeout=300, **user)
    reports = training_reports(finished)
    assert len(reports) >= 2 and len(set(reports)) == 1 and reports[0][0] > 0.95
    assert "kill -9" in finished.stdout
    assert "300 steps" in finished.stdout
