"""The kernels on other processors, and under the sanitizers. NEON needs g++-aarch64-linux-gnu and qemu-user."""

import subprocess
from pathlib import Path

import pytest

from outlast import _native

pytestmark = pytest.mark.exhaustive

CSRC = Path(__file__).parents[2] / "csrc"
FLAGS = ["-std=c++20", "-O2", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-fno-math-errno"]


def run_against_portable(folder, compiler, flags, emulator=(), linking="-static"):
    tables = {"tested": [*flags, linking], "portable": []}
    builds = [
        subprocess.Popen(
            [compiler, *FLAGS, *own, f"-DOUTLAST_TABLE={name}_kernels", "-c", CSRC / "kernels/table.cpp", f"-o{name}"],
            cwd=folder,
        )
        for name, own in tables.items()
    ]
    assert [build.wait() for build in builds] == [0, 0]
    sources = [Path(__file__).with_name("against_portable.cpp"), CSRC / "thread_pool.cpp", CSRC / "experts.cpp"]
    subprocess.run([compiler, *FLAGS, *sources, *tables, linking, "-pthread", "-ocheck"], cwd=folder, check=True)
    result = subprocess.run([*emulator, folder / "check"], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("ok: "), result.stderr) == (0, 140, ""), result.stdout


def test_neon_under_qemu(tmp_path):
    flags = ["-march=armv8.2-a+dotprod", "-DOUTLAST_NEON"]
    run_against_portable(tmp_path, "aarch64-linux-gnu-g++", flags, ["qemu-aarch64", "-cpu", "neoverse-n1"])


def test_arm_chooses_neon_only_with_dotprod(tmp_path):
    (tmp_path / "main.cpp").write_text(
        f'#include "{CSRC}/instruction_sets.cpp"\n'
        "namespace outlast { const Kernels neon_kernels{}, portable_kernels{}; }\n"
        "int main() { return outlast::instruction_sets()[0].supported; }"
    )
    subprocess.run(["aarch64-linux-gnu-g++", *FLAGS, "-static", "main.cpp"], cwd=tmp_path, check=True)
    runs = (subprocess.run(["qemu-aarch64", "-cpu", cpu, tmp_path / "a.out"]) for cpu in ("neoverse-n1", "cortex-a72"))
    assert [run.returncode for run in runs] == [1, 0]


@pytest.mark.skipif(not _native.instruction_sets().get("avx512vnni"), reason="needs AVX-512 VNNI")
def test_avx_vnni_in_the_encoding_of_avx_512(tmp_path):
    """qemu can emulate neither AVX-VNNI nor AVX-512."""
    sets = ["-mavx2", "-mfma", "-mavx512vl", "-mavx512vnni"]
    run_against_portable(tmp_path, "g++", [*sets, "-DOUTLAST_VECTOR_256", "-DOUTLAST_VNNI"])


@pytest.mark.skipif(not _native.instruction_sets().get("avx2"), reason="needs AVX2")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_under_sanitizers(tmp_path, sanitizers):
    """ThreadSanitizer cannot start under the widest address randomization."""
    flags = ["-mavx2", "-mfma", "-DOUTLAST_VECTOR_256", "-O1", "-Wno-error"]
    run_against_portable(tmp_path, "g++", flags, ["setarch", "-R"], linking=f"-fsanitize={sanitizers}")
