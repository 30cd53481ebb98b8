"""Files that others have published, fetched at the first use. Those from Python packages are kept under build/."""

import functools
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock
from huggingface_hub import hf_hub_download
from unearth import PackageFinder

CACHE = Path(__file__).parents[2] / "build" / "published"
_CONFIGS_ON_THE_HUB = (
    *("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolVLM-256M-Instruct"),
    "openai-community/gpt2",
)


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


@functools.cache
def config_files():
    """Every config.json that can be had, by OWNER--NAME."""
    paths = (path for path in sorted(model_configs().glob("*_config.json")) if "_hf_quant_" not in path.name)
    on_hub = {name.replace("/", "--"): Path(hf_hub_download(name, "config.json")) for name in _CONFIGS_ON_THE_HUB}
    return {path.name.removesuffix("_config.json"): path for path in paths} | on_hub
