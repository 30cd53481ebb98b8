"""With --gpu these tests use a real GPU. Without it the same kernels run in Triton's interpreter."""

import pytest

from outlast.backends.cuda.backend import CudaBackend
from outlast.backends.cuda.gpu import Gpu
from tests.cuda.tracing import TracingGpu
from tests.support.rig import Rig, new_progress, plain_rig


@pytest.fixture
def on_gpu(request):
    return request.config.getoption("--gpu")


@pytest.fixture
def gpu(on_gpu):
    return Gpu("cuda") if on_gpu else TracingGpu()


@pytest.fixture(params=["float32", pytest.param("float16", marks=pytest.mark.exhaustive), "bfloat16"])
def dtype(request, on_gpu):
    if request.param == "bfloat16" and not on_gpu:
        pytest.skip("the interpreter cannot multiply bfloat16")
    return request.param


@pytest.fixture
def triton_rig(gpu):
    def make(dtype="float32", **options):
        return Rig(CudaBackend(gpu, dtype=dtype, threads=1, progress=new_progress(), **options))

    return make


@pytest.fixture
def plain():
    return plain_rig()
