"""Makes a process on Linux take macOS's branch, and meet the refusals that Apple's kernel would give it.

injection/sitecustomize.py loads this into every process.
"""

import fcntl
import importlib
import mmap
import os
import resource
import socket
import subprocess
import sys

VARIABLE = "OUTLAST_TEST_MACOS"
SYSCTL_OF_AN_M1_PRO = """\
hw.ncpu: 10
hw.perflevel1.physicalcpu: 2
hw.perflevel1.physicalcpu_max: 2
hw.perflevel1.name: Efficiency
hw.perflevel0.physicalcpu: 8
hw.perflevel0.physicalcpu_max: 8
hw.perflevel0.name: Performance
hw.physicalcpu: 10
hw.physicalcpu_max: 10
"""
_F_NOCACHE, _F_FULLFSYNC = 48, 51


def _replace(owner, name):
    """The replacement gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda replacement: setattr(owner, name, lambda *args, **options: replacement(original, *args, **options))


def install():
    for library in ("psutil", "tempfile", "outlast._native"):  # these must see the real system
        importlib.import_module(library)
    for name in ("memfd_create", "sched_getaffinity", "sched_setaffinity", "posix_fadvise", "fdatasync", "O_DIRECT"):
        vars(os).pop(name, None)
    for name in ("create_memory_file", "seal_memory_file", "allocate_huge_page"):
        delattr(sys.modules["outlast._native"], name)
    mmap.PAGESIZE, fcntl.F_NOCACHE, fcntl.F_FULLFSYNC = 16384, _F_NOCACHE, _F_FULLFSYNC

    @_replace(fcntl, "fcntl")
    def control(original, fd, command, *args):
        return 0 if command in (_F_NOCACHE, _F_FULLFSYNC) else original(fd, command, *args)

    @_replace(resource, "setrlimit")
    def set_limit(original, kind, limits):
        if kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
            raise ValueError("current limit exceeds maximum limit")
        original(kind, limits)

    @_replace(socket, "socketpair")
    def pair(original, *args, **options):
        for end in (ends := original(*args, **options)):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Linux doubles it
        return ends

    @_replace(subprocess, "run")
    def run(original, command, *args, **options):
        return original(
            ["echo", SYSCTL_OF_AN_M1_PRO] if command == ["/usr/sbin/sysctl", "hw"] else command, *args, **options
        )

    real, sys.platform = sys.platform, "darwin"
    importlib.import_module("outlast.common.machine")  # no other module looks
    sys.platform = real
