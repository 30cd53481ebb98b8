import os
import runpy
import sys
from pathlib import Path

if "OUTLAST_TEST_MACOS" in os.environ:
    runpy.run_path(str(Path(__file__).parents[1] / "macos.py"))["install"]()

if "outlast.worker" in sys.orig_argv:
    for name in ("faults", "puppet", "eager_drafts"):
        if f"OUTLAST_TEST_{name.upper()}" in os.environ:
            runpy.run_path(str(Path(__file__).parents[1] / f"{name}.py"))["install"]()
