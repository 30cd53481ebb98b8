"""Import control for Outlast's own processes. Not for use inside a user's program."""

import os
import sys
from typing import Any


def keep_torch_out() -> None:
    """Stops transformers from importing PyTorch, which costs seconds and 200 MB and which only a worker needs."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
