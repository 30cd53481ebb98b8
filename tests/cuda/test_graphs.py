from unittest import mock

import pytest

from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import Sampling, SequenceParams
from tests.cuda.worker import answer, build_worker
from tests.models.test_families import save
from tests.support.checkpoints import save_model
from tests.support.quantizers import SHAPE, as_gptq

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "qwen3_5_moe_text"])
def test_a_replay_equals_an_eager_pass_at_the_same_padded_batch(gpu, on_gpu, tmp_path, model_type):
    """The batch shrinks from 6 to 1, through graphs of 6, 4, 2 and 1. Then two short prompts share a graph."""
    if model_type == "gemma2":
        as_gptq(save_model(tmp_path, model_type, **SHAPE, sliding_window=20), desc_act=True)
    elif model_type != "gpt2":
        save(tmp_path, model_type, num_experts=7, linear_num_value_heads=2, linear_value_head_dim=20)
    else:
        unused = dict.fromkeys(("head_dim", "intermediate_size", "num_key_value_heads"), ...)
        save_model(tmp_path, model_type, hidden_size=108, **unused)
    sampling = Sampling(temperature=1, top_p=0.9, repetition_penalty=1.2)
    adds = [
        Add(
            1 + n,
            [7 + n] * size,
            SequenceParams(prompt_length=size, max_length=size + 2 + n, sampling=sampling, logprobs=3),
        )
        for n, size in enumerate([1, 3, 14, 2, 5, 29])
    ]
    args = {"max_num_seqs": 6, "max_model_len": 64, "dtype": "bfloat16" if on_gpu else "float32"}
    short = [
        Add(7 + n, [n] * size, SequenceParams(prompt_length=size, max_length=9, logprobs=3))
        for n, size in enumerate([8, 7])
    ]
    eager = build_worker(gpu, tmp_path, enforce_eager=True, **args)
    expected = answer(eager, adds), answer(eager, short)
    graphed = build_worker(gpu, tmp_path, **args)
    with mock.patch.object(
        graphed.runner.model_pass.body, "_compute", wraps=graphed.runner.model_pass.body._compute
    ) as in_python:
        assert (answer(graphed, adds), answer(graphed, short)) == expected
    assert in_python.call_count == (not on_gpu), "only a prefill that no graph holds is launched from Python"
