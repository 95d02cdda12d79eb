import os
import re
import subprocess

from tests.support.cluster import RINGFOLD


def ringfold(*arguments, env=None, timeout=150, **options):
    command = [*RINGFOLD, *map(str, arguments)]
    env = os.environ | (env or {})
    return subprocess.run(
        command, capture_output=True, text=True, env=env, timeout=timeout, **options
    )


def assert_one_line_refusal(finished, cause):
    assert finished.returncode != 0
    assert re.fullmatch(rf"ringfold: .*{cause}.*\n", finished.stderr), finished.stderr


def training_reports(finished):
    """The test accuracy and the parameters' digest that each worker of an example printed."""
    assert finished.returncode == 0, finished.stderr
    found = re.findall(r"test accuracy ([\d.]+), parameters (\w+)", finished.stdout)
    return [(float(accuracy), digest) for accuracy, digest in found]


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
