"""macOS's branch with a real engine, on Linux, and the refusal of Windows."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import outlast
from outlast.server.run import _raise_descriptor_limit
from tests.install import smoke
from tests.support import macos, wait_until

pytestmark = pytest.mark.linux

PACKAGE = Path(outlast.__file__).parent
ONLY_SOME_SYSTEMS = re.compile(
    r"""sys\.platform|os\.name\b|platform\.system|(has|get)attr\((os|socket|select|signal|fcntl|mmap|resource)\b"""
    r"""|["']/?(proc|sys)/|CDLL\(None\)|RLIMIT_(DATA|AS)|_native\.(create|seal)_memory_file"""
)


@pytest.fixture
def on_a_mac(faults, tmp_path, monkeypatch):
    """Runs code in a process that takes macOS's branch, as its children do, and returns what it printed."""
    monkeypatch.setenv(macos.VARIABLE, "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run(code, *arguments):
        command = [sys.executable, "-c", f"import os, sys\nfrom outlast.common import machine\n{code}", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    return run


def test_no_other_module_asks_for_the_system_or_reads_its_files():
    """`mypy --platform darwin` finds the calls that macOS lacks."""
    others = (path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "common/machine")
    found = {
        (str(path.relative_to(PACKAGE)), each[0])
        for path in others
        for each in ONLY_SOME_SYSTEMS.finditer(path.read_text())
    }
    assert found == {("__init__.py", "sys.platform")}  # which refuses Windows


def test_windows_is_sent_to_wsl2():
    code = "import sys; sys.platform = 'win32'; import outlast"
    assert re.search(
        "ImportError: .*WSL2", subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_a_macs_efficiency_cores_get_no_threads_and_its_idle_programs_make_room(on_a_mac):
    code = """
import psutil, types
psutil.virtual_memory = lambda: types.SimpleNamespace(total=24 << 30, available=5 << 30)
print(machine.usable_cores(), machine.available_memory_bytes() >> 30)
"""
    assert on_a_mac(code) == "8 16"


def test_a_server_on_a_mac_asks_for_as_many_descriptors_as_setrlimits_manual_allows(monkeypatch):
    asked, unlimited = [], 2**63 - 1
    monkeypatch.setattr(resource, "RLIM_INFINITY", unlimited)  # which is -1 on Linux
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, unlimited))
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: asked.append(limits))
    _raise_descriptor_limit()
    assert asked == [(10240, unlimited)]


def test_weights_that_a_macs_disk_cannot_hold_are_refused(on_a_mac, tmp_path):
    code = """
try:
    machine.resize_for_weights(machine.memory_file("weights"), 1 << 60)
except ValueError as error:
    print(error)
"""
    assert re.match(f"The packed weights take .* in {tmp_path}, which has .* free", on_a_mac(code))


@pytest.mark.parametrize("system", ["linux", "macos"])
def test_a_name_is_claimed_once_at_a_time(on_a_mac, monkeypatch, system):
    code = """
name = f"outlast-test-{os.getpid()}"
with machine.claim(name):
    try:
        machine.claim(name)
    except OSError:
        print("taken")
with machine.claim(name):
    print(machine.claim.__module__)
"""
    if system == "linux":
        monkeypatch.delenv(macos.VARIABLE)
    assert on_a_mac(code).split() == ["taken", f"outlast.common.machine.{system}"]


def test_a_macs_small_socket_buffers_do_not_hold_up_a_message(on_a_mac):
    code = """
import socket
from outlast.common.ipc.channel import Channel
ours, theirs = map(Channel, socket.socketpair())
ours.send(bytes(100_000))
print(ours.has_unsent)
"""
    assert on_a_mac(code) == "False"


@pytest.mark.slow
def test_a_mac_serves_and_outlasts_its_worker(on_a_mac, tiny, faults, tmp_path):
    faults.add("SIGKILL", position=100)
    state = tmp_path / "state"
    subprocess.run([sys.executable, smoke.__file__, tiny, f"--state-dir={state}", "--num-threads=2"], check=True)
    assert faults.fired == 1
    assert all(any((state / "caches" / kind).glob("*/*")) for kind in ("weights", "blocks"))


@pytest.mark.slow
def test_a_macs_hung_worker_ends_with_its_parent(on_a_mac, tiny, faults, tmp_path):
    faults.add("hang")
    code = "import sys; sys.modules['torch'] = None; import outlast; outlast.LLM(sys.argv[1]).generate('A')"
    with psutil.Popen(
        [sys.executable, "-c", code, tiny], env=os.environ | {"VLLM_CPU_OMP_THREADS_BIND": "0"}
    ) as parent:
        wait_until(lambda: faults.fired)
        worker = smoke.worker_of(parent)
        mapped = [region.path for region in worker.memory_maps()]
        parent.kill()
    assert wait_until(lambda: smoke.is_gone(worker), timeout_s=10)
    assert any(path.startswith(str(tmp_path)) for path in mapped)
    assert not any("memfd" in path for path in mapped)
