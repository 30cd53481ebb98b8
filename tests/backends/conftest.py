import os

import pytest

from outlast import _native
from outlast.backends.cpu.backend import CpuBackend
from outlast.common.machine import memory_file
from tests.support.rig import Rig, new_progress, plain_rig


@pytest.fixture(params=_native.instruction_sets())
def native(request):
    if not _native.instruction_sets()[request.param]:
        pytest.skip(f"this processor cannot run {request.param}")
    descriptors = []

    def make(quantization=None, threads=2, cache_bits=16):
        descriptors.extend(memory_file("test") for _ in range(2))
        backend = CpuBackend(
            instruction_set=request.param,
            threads=threads,
            quantization=quantization,
            progress=new_progress(),
            weights_fd=descriptors[-2],
            cache_fd=descriptors[-1],
            cache_bits=cache_bits,
        )
        return Rig(backend)

    yield make
    for descriptor in descriptors:
        os.close(descriptor)


@pytest.fixture
def plain():
    return plain_rig()
