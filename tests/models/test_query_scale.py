"""The query scale that grows with the position, against transformers' Ministral 3."""

from dataclasses import replace

import pytest

from outlast.models import Family
from tests.support.checkpoints import IS_OLD_TRANSFORMERS, reference_model, save_model
from tests.support.divergence import FLOAT32_LIMIT, float32_error

pytestmark = [pytest.mark.slow, pytest.mark.skipif(IS_OLD_TRANSFORMERS, reason="it has no Ministral 3")]

ROPE = {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}


class Growing(Family):
    def rotary(self, index):
        return replace(super().rotary(index), query_growth=0.3, query_period=16)


def test_queries_grow_as_in_transformers(tmp_path):
    """tests/backends and tests/cuda compare the other backends with this one."""
    folder = save_model(tmp_path, "ministral3", rope_parameters=ROPE | {"rope_theta": 1e4})
    reference, family = reference_model(folder), f"{__file__}:Growing"
    assert float32_error(folder, reference, model_family="outlast.models:Family") > 100 * FLOAT32_LIMIT
    assert float32_error(folder, reference, model_family=family) < FLOAT32_LIMIT
