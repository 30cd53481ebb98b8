"""A script that asks NVIDIA's driver about the first card, and prints its answer as JSON.

It has a process of its own: once the driver is started in a process, that one's forked children cannot use it.
"""

import ctypes
import json

_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


def probe() -> dict[str, object]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"problem": "there is no NVIDIA driver (libcuda.so.1)"}
    version, card, major, minor = (ctypes.c_int() for _ in range(4))
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    status = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGet(ctypes.byref(card), 0)
        or driver.cuDeviceGetName(name, len(name), card)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), card)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, card)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, card)
    )
    if status:
        return {"problem": f"the NVIDIA driver {'shows no card' if status == _NO_DEVICE else f'gave error {status}'}"}
    return {
        "name": name.value.decode(),
        "capability": [major.value, minor.value],
        "cuda": version.value // 1000,
        "memory_bytes": memory.value,
    }


if __name__ == "__main__":
    print(json.dumps(probe()))
