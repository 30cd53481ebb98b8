"""The worker process. Its arguments: the parent's pid, then the descriptors that `loop.run` takes."""

import os
import signal
import sys

from outlast.common import machine
from outlast.common.garbage import collector_paused


def main() -> None:
    parent_pid, *descriptors = map(int, sys.argv[1:])
    machine.die_with_parent(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so SIGINT counts as an outside kill, and no request is blamed
    machine.volunteer_for_oom_kill()  # since a worker can be restarted

    with collector_paused():
        from outlast.worker import loop  # a slow import, so it waits until the process cannot be orphaned

    loop.run(*descriptors)
    os._exit(1)


if __name__ == "__main__":
    main()
