"""With --card these tests use a real GPU. Without it the same kernels run in Triton's interpreter."""

import pytest

from outlast.backends.cuda.backend import CudaBackend
from outlast.backends.cuda.card import Card
from tests.cuda.tracing import TracingCard
from tests.support.rig import Rig, new_progress, plain_rig


@pytest.fixture
def on_card(request):
    return request.config.getoption("--card")


@pytest.fixture
def card(on_card):
    return Card("cuda") if on_card else TracingCard()


@pytest.fixture(params=["float32", pytest.param("float16", marks=pytest.mark.exhaustive), "bfloat16"])
def dtype(request, on_card):
    if request.param == "bfloat16" and not on_card:
        pytest.skip("the interpreter cannot multiply bfloat16")
    return request.param


@pytest.fixture
def triton_rig(card):
    def make(dtype="float32", **options):
        return Rig(CudaBackend(card, dtype=dtype, threads=1, progress=new_progress(), **options))

    return make


@pytest.fixture
def plain():
    return plain_rig()
