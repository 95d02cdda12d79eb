"""`ringfold`, with a fault that befalls its coordinator at a chosen point.

    python -m tests.support.tripwire FOLDER coordinator ...

A point lies before each event, and on either side of each write. The file `armed` in the folder
names the fault, a kind of point and which of that kind. When that has come, the file is `sprung`.
"""

import signal
import sys
import threading
from pathlib import Path

from ringfold import cli
from ringfold_server.jobs.coordinator import Coordinator
from ringfold_server.leadership import elected
from ringfold_server.storage.etcd.store import EtcdStore


def main():
    def point(name):
        with lock:
            fault, wanted, left = armed.read_text().split() if armed.exists() else (None,) * 3
            if name != wanted:
                return
            if int(left) > 1:
                armed.write_text(f"{fault} {wanted} {int(left) - 1}")
                return
            if fault == "cut":
                (folder / "cut").touch()
            armed.rename(folder / "sprung")
            if fault != "cut":
                signal.raise_signal({"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault])

    def step(self, event, now, real=Coordinator.step):
        point(type(getattr(event, "message", event)).__name__)
        return real(self, event, now)

    def commit(self, writes, time, real=EtcdStore.commit):
        point("before-write")
        real(self, writes, time)
        point("after-write")

    folder, lock = Path(sys.argv.pop(1)), threading.Lock()
    armed, Coordinator.step, EtcdStore.commit = folder / "armed", step, commit
    elected._MOST_RENEWALS_IN_VAIN = 6
    cli.main()


if __name__ == "__main__":
    main()
