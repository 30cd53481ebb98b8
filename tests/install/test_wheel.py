"""What a release publishes. Needs bubblewrap, and the packages build, abi3audit and auditwheel.

The wheels are built and run with this Python, and with each later one that is on PATH.
"""

import functools
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import outlast
from tests.install import smoke

pytestmark = [pytest.mark.exhaustive, pytest.mark.linux, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
RELEASE = f"outlast-{outlast.__version__}"
WHERE_PYTHON_IS = """
import os, sys, sysconfig
setting = sysconfig.get_config_var
print(os.path.realpath(sys.executable), sysconfig.get_path("stdlib"), sep="\\n")
print(os.path.join(setting("LIBDIR"), setting("INSTSONAME")))
print(*(f"{top}/{name}" for top in ("", "/usr") for name in ("lib64", f"lib/{setting('MULTIARCH')}")), sep="\\n")
"""


def output_of(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def tracked(*paths):
    return set(output_of("git", "ls-files", "--", *paths, cwd=ROOT).splitlines())


def python_3(minor):
    found = sys.executable if minor == sys.version_info.minor else shutil.which(f"python3.{minor}")
    if not found or subprocess.run([found, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs python3.{minor}")
    return found


@pytest.fixture(scope="module")
def wheel_for(tmp_path_factory):
    @functools.cache
    def built_by(minor):
        folder = tmp_path_factory.mktemp("wheel")
        output_of(python_3(minor), "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={folder}", ROOT)
        return next(folder.glob("*.whl"))

    return lambda minor: built_by(min(minor, 12))


def test_the_sdist_holds_the_repository_and_nothing_else(tmp_path):
    output_of(sys.executable, "-m", "build", "--sdist", f"--outdir={tmp_path}", ROOT)
    with tarfile.open(tmp_path / f"{RELEASE}.tar.gz") as sdist:
        names = {name.removeprefix(f"{RELEASE}/") for name in sdist.getnames()}
    assert names == tracked(":!.ci", ":!.github") | {"PKG-INFO"}


@pytest.mark.parametrize(("minor", "tag"), [(11, "cp311-cp311"), (12, "cp312-abi3")])
def test_a_wheel_holds_the_package_and_needs_only_the_systems_libraries(wheel_for, minor, tag):
    path = wheel_for(minor)
    assert path.name.startswith(f"{RELEASE}-{tag}-")
    with zipfile.ZipFile(path) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
        assert wheel.getinfo("outlast/compat/bin/vllm").external_attr >> 16 & 0o100
    packaged = {f"src/{name}" for name in names if not name.startswith(f"{RELEASE}.dist-info/")}
    [extension] = packaged ^ tracked("src")
    assert extension.startswith("src/outlast/_native.")
    assert {f"{RELEASE}.dist-info/licenses/{name}" for name in tracked("*LICENSE", "csrc/licenses")} <= names
    report = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", path).split())
    assert 'platform tag: "manylinux_' in report
    if "abi3" in tag:
        assert extension.endswith(".abi3.so")
        output_of(sys.executable, "-m", "abi3audit", "--strict", path)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize("minor", [11, 12, 13, 14])
def test_a_wheel_serves_where_python_is_the_only_program(wheel_for, tmp_path, minor):
    real = output_of(python_3(minor), "-c", "import os, sys; print(os.path.realpath(sys.executable))").strip()
    output_of(real, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    python = venv / "bin/python"
    install = ["install", "--no-compile", "--only-binary=:all:", wheel_for(minor)]
    output_of(sys.executable, "-m", "pip", "--python", python, *install)
    hub = Path(snapshot_download(smoke.MODEL, allow_patterns=["*.json", "model.safetensors"])).parents[2]

    # An empty root with no network, in which only these paths are mounted.
    confined = ["bwrap", "--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for path in {*output_of(python, "-c", WHERE_PYTHON_IS).splitlines(), venv, hub, smoke.__file__}:
        confined += ["--ro-bind-try", path, path]
    variables = {"PATH": os.environ["PATH"], "HOME": "/tmp", "HF_HUB_CACHE": hub, "HF_HUB_OFFLINE": "1"}
    compilers = "import shutil; print(*filter(shutil.which, ['cc', 'c++', 'gcc', 'g++', 'clang', 'as', 'ld', 'sh']))"
    assert output_of(python, "-c", compilers).split()
    assert not output_of(*confined, python, "-c", compilers, env=variables).split()
    assert "works" in output_of(*confined, python, smoke.__file__, env=variables)
