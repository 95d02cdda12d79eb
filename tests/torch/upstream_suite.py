"""Runs the backend tests that ship in PyTorch's wheel against "ringfold", on 3 workers.

Each test gets its own processes. The exit status says whether exactly those of KNOWN fail.
"""

import multiprocessing
import os
import sys
import tempfile
import unittest
from collections import Counter

os.environ |= {"BACKEND": "ringfold", "WORLD_SIZE": "3", "GLOO_SOCKET_IFNAME": "lo"}
os.environ["OMP_NUM_THREADS"] = "1"

from torch.testing._internal import common_distributed, common_utils

import ringfold.torch  # noqa: F401

for feature in ("ddp", "subgroup"):
    common_distributed.DistTestCases.backend_feature[feature].add("ringfold")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

# Ringfold's recv always names its source.
KNOWN = {f"test_send_recv_any_source{way}" for way in ("", "_autograd_profiler", "_torch_profiler")}


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # A process that starts from scratch would spend most of each test importing torch.
        self._start_processes(multiprocessing.get_context("fork").Process)


def main():
    common_utils.SEED = 1234
    os.environ["TEMP_DIR"] = tempfile.gettempdir()
    names = sys.argv[1:] or unittest.defaultTestLoader.getTestCaseNames(Suite)
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(map(Suite, names)))
    failed = {test._testMethodName for test, _ in result.failures + result.errors}
    for reason, count in Counter(reason for _, reason in result.skipped).most_common():
        print(f"{count:4} skipped: {reason}")
    passed = len(names) - len(failed) - len(result.skipped)
    print(f"{passed} passed, {len(result.skipped)} skipped, {len(failed)} failed:", *sorted(failed))
    sys.exit(failed != KNOWN.intersection(names))


if __name__ == "__main__":
    main()
