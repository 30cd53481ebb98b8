"""A script that asks NVIDIA's driver about the first GPU, and prints its answer as JSON.

It runs in a subprocess, because the forked children of a process that has initialized CUDA cannot use CUDA.
"""

import ctypes
import json
import os
import shutil
import sysconfig

_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def probe() -> dict[str, object]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"problem": "there is no NVIDIA driver (libcuda.so.1)"}
    version, count, device, major, minor = (ctypes.c_int() for _ in range(5))
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    status = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGetCount(ctypes.byref(count))
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    )
    if status:
        return {"problem": f"the NVIDIA driver {'shows no GPU' if status == _NO_DEVICE else f'gave error {status}'}"}
    return {
        "name": name.value.decode(),
        "capability": [major.value, minor.value],
        "cuda": version.value // 1000,
        "memory_bytes": memory.value,
        "count": count.value,
        "lacks": _missing_for_triton(),
    }


def _missing_for_triton() -> str | None:
    """Triton builds each kernel's launcher as a C extension, and looks for its tools in these places."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler for Triton: install gcc, or set CC"
    if not os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h")):
        return "Python's headers for Triton: install them (on Debian: python3-dev)"
    return None


if __name__ == "__main__":
    print(json.dumps(probe()))
