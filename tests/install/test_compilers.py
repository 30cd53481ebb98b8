"""The extension under clang, which is all that a Mac has. Needs clang++, and ziglang for Apple's headers."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
WITH_THAT_EXTENSION = """
import importlib.util, sys, outlast, pytest
spec = importlib.util.spec_from_file_location("outlast._native", sys.argv[1])
outlast._native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(outlast._native)
sys.exit(pytest.main(["-q", "-m", "not exhaustive", "tests/backends"]))
"""
# zig has other words for three of the flags.
AS_APPLES_COMPILER = """
for word; do
  shift
  case $word in
    -march=*) word=-mcpu=apple_m1 ;;
    -bundle) word=-shared ;;
    -Wl,@*) word=-Wl,-undefined,dynamic_lookup ;;
  esac
  set -- "$@" "$word"
done
exec "{zig}" c++ -target aarch64-macos.11.0 -Wframe-larger-than=131072 "$@"
"""


def build_extension(folder, compiler, *settings):
    """Any warning fails the build."""
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={folder}", ROOT]
    variables = {"CXX": str(compiler), "CXXFLAGS": "-Wall -Wextra -Werror"}
    subprocess.run(
        [*command, *(f"--config-settings={each}" for each in settings)], env=os.environ | variables, check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        [name] = (name for name in wheel.namelist() if name.endswith(".so"))
        return Path(wheel.extract(name, folder))


def test_the_kernels_pass_their_tests_when_clang_builds_them(tmp_path):
    extension = build_extension(tmp_path, "clang++")
    assert b"clang version" in extension.read_bytes()
    subprocess.run([sys.executable, "-c", WITH_THAT_EXTENSION, extension], cwd=ROOT, check=True)


def test_it_compiles_and_links_for_apple_silicon(tmp_path):
    """With libc++, and with Python's headers from this machine. No thread there has more than 512 KiB of stack."""
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    for name, script in {"c++": AS_APPLES_COMPILER, "ar": 'exec "{zig}" ar "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script.format(zig=zig)}")
        (tmp_path / name).chmod(0o755)
    defined = {"CMAKE_SYSTEM_NAME": "Darwin", "CMAKE_AR": tmp_path / "ar", "CMAKE_RANLIB": "true"}
    defined |= {"CMAKE_INSTALL_NAME_TOOL": "true"}
    settings = [f"cmake.define.{name}={value}" for name, value in defined.items()]
    built = build_extension(tmp_path, tmp_path / "c++", *settings).read_bytes()
    assert built[:8] == bytes.fromhex("cffaedfe0c000001")  # Mach-O for arm64
    assert b"neon_kernels" in built
