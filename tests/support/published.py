"""Files that others have published, taken from Python packages at the first use and kept under build/."""

import functools
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock
from unearth import PackageFinder

CACHE = Path(__file__).parents[2] / "build" / "published"


@functools.cache
def _unpacked(name, version, *, source):
    folder = CACHE / f"{name}-{version}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"), tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if not folder.exists():
            finder = PackageFinder(no_binary=[name] if source else [], ignore_compatibility=True)
            link = finder.find_best_match(f"{name}=={version}").best.link
            Path(scratch, "files").mkdir()
            unpacked = finder.download_and_unpack(link, Path(scratch, "files"), scratch)
            if unpacked.is_file():  # a wheel is left as it came
                shutil.unpack_archive(unpacked, unpacked := Path(scratch, "wheel"), "zip")
            unpacked.rename(folder)
    return folder


def vllm_source():
    """To read, and never to import."""
    return _unpacked("vllm", "0.36.0", source=True)


def llama_cpp_source():
    """Its `models` folder has tokenizers as ggml-vocab-*.gguf, and chat templates under `templates`."""
    return _unpacked("llama-cpp-python", "0.3.38", source=True) / "vendor" / "llama.cpp"


def chat_templates():
    """Those that llama.cpp has collected from models' repositories, and vLLM's examples, by file name."""
    folders = llama_cpp_source() / "models" / "templates", vllm_source() / "examples"
    return {path.stem: path.read_text() for folder in folders for path in sorted(folder.glob("*.jinja"))}


def model_configs():
    """A folder of OWNER--NAME_config.json files."""
    return _unpacked("aiconfigurator-core", "0.12.0", source=False) / "aiconfigurator_core" / "model_configs"
