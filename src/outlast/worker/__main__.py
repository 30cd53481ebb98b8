"""The worker process. Its arguments: the parent's pid, then the descriptors that `loop.run` takes."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def _die_with(parent_pid: int) -> None:
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(0)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
    else:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(0)


def main() -> None:
    parent_pid, *descriptors = map(int, sys.argv[1:])
    _die_with(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so SIGINT counts as an outside kill, and no request is blamed
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer should pick the restartable worker

    from outlast.worker import loop  # a slow import, so it waits until the process cannot be orphaned

    loop.run(*descriptors)
    os._exit(1)


if __name__ == "__main__":
    main()
