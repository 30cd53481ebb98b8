"""Which parts of the GPU's path are in use, and the trial that decides it."""

import contextlib
import os
from collections.abc import Iterator

from triton.compiler.errors import CompilationError

from outlast.backends.cuda.gpu import Gpu
from outlast.common import checks
from outlast.common.gpu_verdict import PARTS, Part
from outlast.common.ipc.progress import ProgressPage
from outlast.common.machine import is_out_of_memory

_OFF_VARIABLE = "OUTLAST_GPU_DISABLE"
_REASON_CHARS = 200
_RAISED = "it raised an error"


def turned_off() -> dict[Part, str]:
    names = filter(None, map(str.strip, os.environ.get(_OFF_VARIABLE, "").split(",")))
    return {checks.one_of(_OFF_VARIABLE, name, PARTS): f"{_OFF_VARIABLE} names it" for name in names}


def may_pass_next_time(reason: str) -> bool:
    """Whether the cause may be the machine's, such as a full disk or a C compiler that fails, and be mended since."""
    return reason.startswith(_RAISED)


class Parts:
    def __init__(self, gpu: Gpu, progress: ProgressPage, failed: dict[Part, str]) -> None:
        self._gpu, self._progress = gpu, progress
        self.failed = failed | turned_off()
        self.errors: dict[Part, float] = {}  # the largest of each part that has been tried

    def works(self, part: Part) -> bool:
        return part not in self.failed

    @property
    def passed(self) -> dict[Part, float]:
        return {part: error for part, error in self.errors.items() if self.works(part)}

    def judge(self, part: Part, error: float, limit: float) -> None:
        if error <= limit:
            self.errors[part] = max(self.errors.get(part, 0), error)
        else:  # or NaN
            self.failed.setdefault(part, f"its result is wrong (a relative error of {error:.2g})")

    @contextlib.contextmanager
    def blaming(self, part: Part) -> Iterator[None]:
        """If the worker crashes, hangs or raises in this block, the engine starts another without the part."""
        outer = self._progress.on_trial
        self._gpu.fence()()  # the GPU reports a fault only at a later call
        self._progress.on_trial = part
        yield
        self._gpu.fence()()
        self._progress.on_trial = outer

    @contextlib.contextmanager
    def trying(self, part: Part) -> Iterator[None]:
        """Like `blaming`, but an error that leaves the GPU usable costs no restart."""
        with self.blaming(part):
            try:
                yield
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self._gpu.fence()()  # raises if the context is ruined
                self.failed.setdefault(part, _reason(error))


def _reason(error: BaseException) -> str:
    is_compilers = isinstance(error, CompilationError)
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1 if isinstance(error, CompilationError) else 0]  # which begins by quoting the source
    what = "it does not compile" if is_compilers else _RAISED
    return f"{what} ({type(error).__name__}: {line:.{_REASON_CHARS}})"
