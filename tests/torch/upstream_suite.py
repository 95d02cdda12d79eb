"""Runs the backend tests that ship in PyTorch's wheel against "ringfold", those for Gloo too.

They run on 4 workers, or on 8 if they ask for more. The exit status says whether exactly those of
KNOWN fail. Arguments choose tests by name.
"""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import unittest
from collections import Counter

os.environ |= {"BACKEND": "ringfold", "GLOO_SOCKET_IFNAME": "lo"}
os.environ.setdefault("WORLD_SIZE", "4")
os.environ["OMP_NUM_THREADS"] = "1"

import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import ringfold.fold.table
import ringfold.torch  # noqa: F401

# These build their model only if the backend's name is mpi, gloo or nccl.
KNOWN = {
    f"test_accumulate_gradients_no_sync{way}"
    for way in ("", "_allreduce_hook", "_allreduce_with_then_hook", "_grad_is_view")
}
# These are kept for Gloo, and get the right error, but not in Gloo's very words.
KNOWN |= {"test_barrier_timeout_group", "test_barrier_timeout_full_group"}
KNOWN |= {f"test_monitored_barrier_{n}" for n in ("gloo", "gloo_rank_0_timeout", "failure_order")}
# Skips that name other backends, though the test needs no GPU and nothing of theirs.
LIFTED = (
    "Only MPI supports",
    "get_future is only supported on",
    "Only Gloo backend supports sparse",
    "GLOO Batch Send Recv CPU",
    "Only gloo backend supports",
)

skip_if = common_utils.skip_but_pass_in_sandcastle_if
common_utils.skip_but_pass_in_sandcastle_if = lambda condition, reason: skip_if(
    condition and not reason.startswith(LIFTED), reason
)
skip = common_utils.skip_but_pass_in_sandcastle
common_utils.skip_but_pass_in_sandcastle = lambda reason: (
    (lambda test: test) if re.search("to be one of .*'gloo'", reason) else skip(reason)
)


def new_group(*arguments, backend=None, real=dist.new_group, **options):
    """A test that is kept for Gloo often makes a Gloo group, and would then only test that."""
    return real(*arguments, backend=None if backend == "gloo" else backend, **options)


dist.new_group = new_group
for feature in ("ddp", "gpu", "plugin", "subgroup"):
    common_distributed.DistTestCases.backend_feature[feature].add("ringfold")

from torch.testing._internal.distributed import distributed_test  # noqa: E402


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # A process that starts from scratch would spend most of each test importing torch.
        self._start_processes(multiprocessing.get_context("fork").Process)


def run(names):
    """The names that failed, and why each of those that were skipped was."""
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(map(Suite, names)))
    failed = {test._testMethodName for test, _ in result.failures + result.errors}
    return failed, {test._testMethodName: reason for test, reason in result.skipped}


def main():
    common_utils.SEED = 1234
    os.environ["TEMP_DIR"] = tempfile.gettempdir()
    names = sys.argv[1:] or unittest.defaultTestLoader.getTestCaseNames(Suite)
    failed, skipped = run(names)
    wider = [name for name, reason in skipped.items() if "small world" in reason]
    is_as_known = failed == KNOWN.intersection(names) - skipped.keys()
    if wider and os.environ["WORLD_SIZE"] == "4":
        # Newer releases read the size when their tests are imported.
        command = [sys.executable, "-m", __spec__.name, *wider]
        is_as_known &= subprocess.run(command, env=os.environ | {"WORLD_SIZE": "8"}).returncode == 0

    for reason, count in Counter(skipped.values()).most_common():
        print(f"{count:4} skipped: {reason}")
    passed = len(names) - len(failed) - len(skipped)
    counts = f"{passed} passed, {len(skipped)} skipped, {len(failed)} failed:"
    print(f"On {os.environ['WORLD_SIZE']} workers, {counts}", *sorted(failed))
    sys.exit(not is_as_known)


if __name__ == "__main__":
    main()
