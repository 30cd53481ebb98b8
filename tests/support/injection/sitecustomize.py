import runpy
import sys
from pathlib import Path

if "outlast.worker" in sys.orig_argv:
    runpy.run_path(str(Path(__file__).parents[1] / "faults.py"))["install"]()
