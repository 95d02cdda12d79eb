import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.cluster import RINGFOLD, in_namespace
from tests.support.hosts import can_make_hosts

needs_hosts = pytest.mark.skipif(not can_make_hosts(), reason="needs root, iproute2 and nftables")


def run(*command, env=None, timeout=150, **options):
    env = os.environ | (env or {})
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=env, timeout=timeout, **options
    )


def ringfold(*arguments, namespace=None, **options):
    return run(*in_namespace(namespace), *RINGFOLD, *arguments, **options)


def serve_from(state_dir, *options):
    """For a coordinator that is expected to refuse to start."""
    return ringfold("coordinator", "--listen", "127.0.0.1:0", "--state-dir", state_dir, *options)


def beside_python(program):
    return Path(sys.executable).with_name(program)


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"needs {package}")


def assert_one_line_refusal(finished, cause):
    assert finished.returncode != 0
    assert re.fullmatch(rf"ringfold: .*{cause}.*\n", finished.stderr), finished.stderr


def training_reports(finished):
    """The test accuracy and the parameters' digest that each worker of an example printed."""
    assert finished.returncode == 0, finished.stderr
    found = re.findall(r"test accuracy ([\d.]+), parameters (\w{12})", finished.stdout)
    return [(float(accuracy), digest) for accuracy, digest in found]


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
