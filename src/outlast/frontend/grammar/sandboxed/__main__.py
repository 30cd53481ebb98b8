"""The sandbox's process. It answers each line of JSON with another, or dies at a limit."""

import importlib
import json
import resource
import signal
import sys
import threading

from outlast.common import machine

_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # less than a worker's threads have
_ORPHANED_S = 300  # a fork of the parent can hold the input open after the parent has died


def _serve() -> None:
    for line in sys.stdin.buffer:
        signal.alarm(_ORPHANED_S)
        job, cpu_s, arguments = json.loads(line)
        run = importlib.import_module(f"{__package__}.{job}").run
        machine.limit_memory(_MEMORY_BYTES)
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        try:
            result = run(**arguments)
        except (RecursionError, MemoryError):
            result = None
        except BaseException as cause:  # a panic in a Rust library is no Exception
            result = {"error": repr(cause)[:500]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    threading.stack_size(_STACK_BYTES)
    thread = threading.Thread(target=_serve)
    thread.start()
    thread.join()
