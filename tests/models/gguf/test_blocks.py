import gguf
import numpy as np
import pytest

from outlast.models.loading.gguf.blocks import BLOCK_TYPES
from tests.support.formats import NAMES, random_matrix


@pytest.mark.parametrize("name", NAMES)
def test_the_integers_and_scales_give_the_makers_weights(name):
    quantized, rows, expected = random_matrix(name, 40, 768)
    assert rows.values.max() < 2**quantized.bits
    np.testing.assert_allclose(rows.floats(quantized), expected, rtol=3e-7, atol=0)


def test_every_type_that_the_gguf_package_decodes_is_known():
    decoded = {kind.name: gguf.GGML_QUANT_SIZES[kind] for kind in gguf.quants._type_traits if kind.name != "BF16"}
    assert decoded.items() <= {name: (kind.inputs, kind.size_bytes) for name, kind in BLOCK_TYPES.items()}.items()
