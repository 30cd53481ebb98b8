import os
import runpy
import sys
from pathlib import Path

if "outlast.worker" in sys.orig_argv and os.environ.get("OUTLAST_TEST_PLANTED"):
    runpy.run_path(str(Path(__file__).parents[1] / "planted.py"))["install"]()
