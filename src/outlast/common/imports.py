"""For processes that are Outlast's own, and so may decide what is imported."""

import os
import sys
from typing import Any


def keep_torch_out() -> None:
    """transformers imports PyTorch if it can: seconds and 200 MB for nothing, since only a worker computes."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("torch", None)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
