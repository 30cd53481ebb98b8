"""Files that mix block types, against transformers on the weights as the gguf package dequantizes them."""

import itertools
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from outlast.models.loading.gguf.header import read_header
from outlast.models.loading.gguf.source import describe_gguf
from tests.models.gguf.test_text_families import assert_matches, save
from tests.models.test_invariance import JOBS
from tests.support import answer, run_all
from tests.support.checkpoints import edit_tensors, reference_model
from tests.support.converter import convert, rewrite
from tests.support.divergence import divergence
from tests.support.formats import random_blocks

pytestmark = pytest.mark.slow

TYPES = ("Q6_K", "Q4_K", "Q5_K", "Q2_K", "IQ4_XS", "Q3_K", "Q5_1", "IQ2_XS", "MXFP4", "NVFP4", "Q4_0")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
MODELS = {
    "llama 3.1": WIDE,
    "qwen3_5_moe_text": WIDE
    | {"intermediate_size": ..., "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    | {"linear_num_value_heads": 8, "linear_value_head_dim": 64, "num_experts_per_tok": 3},
}
NVFP4_SCALE = 2.0**-9


def save_mixed(tmp_path, variant):
    """Fills a checkpoint with dequantized random blocks, converts it, and finds each row's blocks again by its values.

    So the converter alone decides where a row goes. Returns the checkpoint and the file.
    """
    folder, rng = save(tmp_path / "model", variant, dtype=torch.float32, **MODELS[variant]), np.random.default_rng(0)
    types, cycle, blocks_of, changes = {}, itertools.cycle(TYPES), {}, {}
    for name, tensor in sorted(safetensors.torch.load_file(Path(folder, "model.safetensors")).items()):
        if name.endswith(("layernorm.weight", "model.norm.weight")):  # the blocks' weights are large
            changes[name] = tensor / 8 - (0.9 if "qwen" in variant else 0)
        if tensor.ndim != 2 or name.endswith("gate.weight"):
            continue
        stack = re.sub(r"experts\.\d+", "experts", name)
        kind = types[stack] = types.get(stack) or ("Q4_K" if "out_proj" in name else next(cycle))
        blocks = random_blocks(kind, *tensor.shape, rng)
        rows = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]) * (NVFP4_SCALE if kind == "NVFP4" else 1)
        blocks_of |= {row.tobytes(): (kind, block) for row, block in zip(rows, blocks, strict=True)}
        if "out_proj" in name:  # its blocks are made in the file's order of heads. A mistake here would lose its rows
            rows = rows.reshape(-1, 4, 2, 64).swapaxes(1, 2).reshape(rows.shape)
        changes[name] = torch.tensor(rows)
    edit_tensors(folder, changes)
    tensors, floats = {}, convert(folder, tmp_path / "floats.gguf")
    for tensor in gguf.GGUFReader(floats).tensors:
        if tensor.data.ndim > 1 and not re.search("gate_inp|conv1d", tensor.name):
            kinds, blocks = zip(
                *(blocks_of[row.tobytes()] for row in tensor.data.reshape(-1, tensor.shape[0])), strict=True
            )
            tensors[tensor.name] = kinds[0], np.array(blocks).reshape(*tensor.data.shape[:-1], -1)
            if kinds[0] == "NVFP4":
                tensors[tensor.name.replace(".weight", ".scale")] = np.full(tensor.data.shape[:-2] or 1, NVFP4_SCALE)
    return folder, rewrite(floats, tmp_path / "mixed.gguf", tensors=tensors)


@pytest.mark.parametrize("variant", MODELS)
def test_mixed_types_match_transformers_and_are_batch_invariant(tmp_path, faults, new_engine, variant):
    folder, path = save_mixed(tmp_path, variant)
    model = describe_gguf([read_header(path)])
    assert {tensor.dtype for tensor in model.tensors.values()} == {"F32", *TYPES}
    assert model.notice.startswith("The IQ2_XS tensors are expanded without loss")
    assert_matches(path, reference := reference_model(folder))
    assert divergence(path, reference) < 1e-4  # integer kernels round their inputs
    alone = list(map(answer, run_all(new_engine(path, enable_prefix_caching=False, max_num_seqs=1), JOBS)))
    engine = new_engine(path, max_num_batched_tokens=37, num_threads=3)
    faults.add("SIGKILL", position=100)
    assert list(map(answer, run_all(engine, JOBS))) == alone
    assert engine.stats().restarts["killed"] == 1
