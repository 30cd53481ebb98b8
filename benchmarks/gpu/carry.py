"""Copies the published configs that the GPU's tests read into a folder, for a machine without a network."""

import shutil
import sys
from pathlib import Path

from tests.support import published

if __name__ == "__main__":
    configs = published.model_configs()
    shutil.copytree(configs, Path(sys.argv[1], configs.relative_to(published.CACHE)))
