"""The keys of the caches on disk. They outlive a release and a machine, so they cover more than a model's identity."""

import functools
import inspect
import os
import platform
import time
from pathlib import Path

import msgspec
import numpy as np
import xxhash

import outlast
from outlast.backends.cpu.backend import best_instruction_set
from outlast.common.ipc.worker_config import StoredTensor, WorkerConfig
from outlast.models.registry import load_family

_COMPUTING_PACKAGES = ("backends", "models", "worker")
_SAMPLE_BYTES = 256
_TICK_NS, _COARSE_TICK_NS = 20 * 10**6, 2 * 10**9  # of a file system's clock, and of one that has whole seconds


@functools.cache
def _code_digest() -> bytes:
    """Covers Python's share of the arithmetic, such as rotary tables, and the formats of the cached files."""
    package = Path(outlast.__file__).parent
    paths = sorted(path for name in _COMPUTING_PACKAGES for path in (package / name).rglob("*.py"))
    system = platform.libc_ver(), platform.mac_ver()  # whose math library NumPy calls
    libraries = np.__version__, system, best_instruction_set()  # NumPy picks its routines by the CPU
    return _digest([*map(Path.read_bytes, paths), libraries])


def reading_key(config: WorkerConfig) -> bytes:
    """A digest of how the checkpoint's bytes are read and computed with. It is the same for a copy of the files."""
    source, family = config.model, inspect.getmro(load_family(config.model.family))
    files = {file for kind in family if (file := getattr(inspect.getmodule(kind), "__file__", None))}
    files |= {place} if (place := source.family.rpartition(":")[0]).endswith(".py") else set()  # a user's own
    tensors = {name: _without_place(tensor) for name, tensor in source.tensors.items()}
    return _digest([_code_digest(), sorted(Path(file).read_bytes() for file in files), tensors, source.is_dummy])


def checkpoint_key(config: WorkerConfig) -> bytes | None:
    """A digest that changes with the checkpoint's files, and reads next to nothing of them. None if it might not.

    No program can put a file's ctime back. The start of each tensor is for file systems that keep no true ctime.
    """
    if config.model.is_dummy:
        return b"dummy"
    offsets: dict[str, list[int]] = {path: [] for path in config.model.versions}
    for tensor in config.model.tensors.values():
        offsets.setdefault(tensor.path, []).append(tensor.offset)
    parts = []
    for path, starts in sorted(offsets.items()):
        try:
            with open(config.weight_files.get(path, path), "rb", 0, closefd=path not in config.weight_files) as file:
                found = os.fstat(file.fileno())
                samples = [os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts]
        except OSError:
            return None
        if abs(time.time_ns() - found.st_ctime_ns) < (_TICK_NS if found.st_ctime_ns % 10**9 else _COARSE_TICK_NS):
            return None  # another change within this tick would leave the ctime as it is
        parts.append((found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino, starts, samples))
    return _digest(parts)


def _without_place(tensor: StoredTensor) -> object:
    if not (conversion := tensor.conversion):
        return tensor.dtype, tensor.shape
    pieces = list(map(_without_place, conversion.pieces))
    return tensor.dtype, tensor.shape, msgspec.structs.replace(conversion, pieces=()), pieces


def _digest(value: object) -> bytes:
    return xxhash.xxh3_128_digest(msgspec.msgpack.encode(value, order="sorted"))
