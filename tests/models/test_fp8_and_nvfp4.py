"""FP8, NVFP4 and MXFP4 checkpoints, against the dequantization of transformers and compressed-tensors."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from outlast import LLM, EngineArgs
from outlast.api.resolving import settings
from outlast.backends.weights import E4M3, MXFP4, NVFP4, Matrix
from outlast.models.loading.dummy import reader_of
from outlast.models.loading.quantized import format_name, module, stated_format
from outlast.models.registry import describe
from tests.models import test_vision_families as vision
from tests.models.test_families import save
from tests.support.checkpoints import edit_config, save_model
from tests.support.divergence import FLOAT32_LIMIT, divergence, float32_error
from tests.support.published import model_configs
from tests.support.quantizers import SHAPE, as_compressed_tensors, as_fp8, as_modelopt, as_preset
from tests.support.vision import save_vision_model, vision_reference

pytestmark = pytest.mark.slow

FP8 = {"num_bits": 8, "type": "float"}
WHOLE, ALL = (None, None), ("proj",)
MIXED = {"re:.*k_proj": FP8 | {"strategy": "channel"}, "re:.*up_proj": {"num_bits": 4, "group_size": 64}}
DENSE = {
    "blocks": as_fp8,
    "blocks with ue8m0 scales": partial(as_fp8, scale_fmt="ue8m0"),
    "oblong blocks": partial(as_fp8, block=(48, 64)),
    "per tensor": partial(as_fp8, block=WHOLE, suffix="weight_scale", activation_scheme="static"),
    "fbgemm": partial(as_fp8, block=(1, None), suffix="weight_scale", quant_method="fbgemm_fp8"),
    **{name: partial(as_preset, name=name) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4")},
    "FP8 in groups": partial(as_compressed_tensors, **FP8, group_size=64),
    "NVFP4, FP8 and integers": partial(as_preset, name="NVFP4A16", others=MIXED, ignore=["re:.*v_proj"]),
    "ModelOpt FP8": partial(as_modelopt, published="Qwen--Qwen3-32B-FP8-Static-PerTensor"),
    "ModelOpt NVFP4, named only beside the config": partial(
        as_modelopt, published="nvidia--Qwen3-235B-A22B-NVFP4", nvfp4=ALL
    ),
    "ModelOpt mixed": partial(
        as_modelopt,
        published="nvidia--Qwen3.6-27B-NVFP4",
        nvfp4=("mlp", "lm_head", "embed"),
        also=["lm_head", "model.embed_tokens"],
    ),
}
EXPERTS = {
    "experts in blocks": as_fp8,
    "stacked experts in blocks": partial(as_fp8, stacked=True, activation_scheme="static"),
    "stacked experts per tensor": partial(as_fp8, block=WHOLE, stacked=True),
    "NVFP4 experts": partial(as_preset, name="NVFP4"),
    "ModelOpt experts": partial(as_modelopt, published="nvidia--Qwen3.6-35B-A3B-NVFP4", nvfp4=("experts",)),
    "ModelOpt stacked experts": partial(as_modelopt, published="nvidia--Qwen3.6-35B-A3B-NVFP4", stacked=True),
}


def write(folder, name):
    if name in DENSE:
        return DENSE[name](save_model(folder, **SHAPE))
    return EXPERTS[name](save(folder, "qwen3_moe", **SHAPE, moe_intermediate_size=128))


@pytest.mark.parametrize("name", [*DENSE, *EXPERTS])
def test_each_layout_matches_its_dequantized_reference(tmp_path, monkeypatch, name):
    monkeypatch.setattr(module, "_SLICE_ELEMENTS", 1)  # so that slices begin within blocks
    assert float32_error(tmp_path, write(tmp_path, name)) < FLOAT32_LIMIT


@pytest.mark.parametrize(
    "name", ["blocks", "NVFP4, FP8 and integers", "ModelOpt mixed", "stacked experts in blocks", "ModelOpt experts"]
)
def test_the_native_backend_matches_it_too(tmp_path, name):
    assert divergence(tmp_path, write(tmp_path, name)) < 5e-4


@pytest.mark.parametrize(
    "model_type",
    ["qwen3_5", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("gemma4", "gemma3", "mistral3"))],
)
def test_a_vision_encoder_in_fp8(tmp_path, model_type):
    reference = as_fp8(save_vision_model(tmp_path, model_type), model=vision_reference(tmp_path))
    stored = load_file(tmp_path / "model.safetensors")
    assert any("vis" in name and tensor.dtype == torch.float8_e4m3fn for name, tensor in stored.items())
    assert vision.divergence(tmp_path, model_type, reference) < 1e-3


def load(folder, **args):
    """Reads all quantized rows as a worker would, and returns their formats."""
    source = settings.resolve(EngineArgs(folder, **args)).worker.model
    _, model = describe(source)
    reader = reader_of(source, model, lambda share: None)
    segments = [each for weight in model.weights() if isinstance(weight, Matrix) for each in reader.segments(weight)]
    return {each.quantized for each in segments if each.quantized and list(reader.read_integers(each.matrix))}


def test_vllms_names_for_the_formats_are_accepted(tmp_path):
    write(tmp_path, "ModelOpt NVFP4, named only beside the config")
    assert load(tmp_path, quantization="modelopt_fp4") == load(tmp_path, quantization="modelopt") == {NVFP4}
    with pytest.raises(ValueError, match="the checkpoint is modelopt"):
        LLM(tmp_path, quantization="fp8")


def with_last(byte):
    def change(tensor):
        tensor.view(torch.uint8).view(-1)[-1] = byte
        return tensor

    return change


Q = "model.layers.1.self_attn.q_proj"
DAMAGE = {
    "blocks": [
        ("weight", with_last(0x7F), "q_proj.weight holds NaN"),
        ("weight", with_last(0xFF), "q_proj.weight holds NaN"),
        ("weight", lambda codes: codes.to(torch.float8_e5m2), "F8_E5M2 values"),
        ("weight", lambda codes: codes.to(torch.float8_e4m3fnuz), "F8_E4M3FNUZ values"),
        ("weight", lambda codes: codes.half(), "unexpected .*weight_scale_inv"),
        ("weight_scale_inv", lambda scales: None, "lacks .*q_proj.weight_scale"),
        ("weight_scale_inv", lambda scales: scales / 0, "weight_scale_inv holds NaN or infinity"),
        ("weight_scale_inv", lambda scales: scales.repeat(2, 2), r"is F32 \[4, 4\].*floats of shape \[2, 2\]"),
    ],
    "blocks with ue8m0 scales": [("weight_scale_inv", with_last(0xFF), "holds NaN")],
    "MXFP4": [("weight_scale", with_last(0xFF), "holds NaN")],
    "NVFP4": [
        ("weight_scale", with_last(0x7F), "weight_scale holds NaN"),
        ("weight_scale", with_last(0xB8), "a negative scale"),
        ("weight_global_scale", torch.zeros_like, "weight_global_scale holds 0"),
        ("weight_global_scale", lambda scale: None, "lacks .*weight_global_scale"),
    ],
    "ModelOpt NVFP4, named only beside the config": [
        ("weight_scale_2", lambda scale: None, "lacks .*weight_scale_2"),
        ("pre_quant_scale", lambda _: torch.ones(192), "unexpected .*pre_quant_scale"),
    ],
}


@pytest.mark.parametrize("name", DAMAGE)
def test_tensors_that_would_be_misread_are_refused(tmp_path, name):
    write(tmp_path, name)
    path = Path(tmp_path, "model.safetensors")
    intact = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for suffix, change, message in DAMAGE[name]:
        tensors = intact | {f"{Q}.{suffix}": change(intact.get(f"{Q}.{suffix}", torch.ones(1)).clone())}
        save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
        with pytest.raises(ValueError, match=message):
            load(tmp_path)


def schemes(*weights):
    groups = {str(at): {"weights": each} for at, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def test_block_sizes_that_the_scales_cannot_tell_apart_are_refused(tmp_path):
    write(tmp_path, "FP8_BLOCK")
    blocks = (FP8 | {"strategy": "block", "block_structure": sizes} for sizes in ("128x128", [96, 128]))
    edit_config(tmp_path, quantization_config=schemes(*blocks))
    with pytest.raises(ValueError, match="several block sizes"):
        load(tmp_path)


REFUSED = {
    "FP8 in the e5m2 format": {"quant_method": "fp8", "fmt": "e5m2"},
    "FP8 with ue5m3 scales": {"quant_method": "fp8", "scale_fmt": "ue5m3"},
    "blocks of 32 inputs .MXFP8": schemes(FP8 | {"strategy": "group", "group_size": 32}),
    "weight_block_size in config.json must be two integers": {"quant_method": "fp8", "weight_block_size": 128},
    "weight_block_size in config.json must be between": {"quant_method": "fp8", "weight_block_size": [0, 128]},
    "float values with zero points": schemes(FP8 | {"symmetric": False}),
    "4-bit float values in groups of 64": schemes({"num_bits": 4, "type": "float", "group_size": 64}),
    "each block of 8-bit int values": schemes({"strategy": "block"}),
    "ModelOpt's NVFP4_AWQ": {"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4_AWQ"}},
    "scales in the csf encoding": {"quant_algo": "NVFP4", "weight_scale_encoding": "csf"},
    "NVFP4 in groups of 32": {"quant_algo": "NVFP4", "group_size": 32},
}


@pytest.mark.parametrize("message", REFUSED)
def test_settings_that_would_be_misread_are_refused(message):
    with pytest.raises(ValueError, match=message):
        format_name({"quantization_config": REFUSED[message]})


def test_published_settings_state_the_format_in_their_models_name():
    stated, refused = {}, {}
    for path in model_configs().glob("*_config.json"):
        config, name = json.loads(path.read_text()), path.name.removesuffix("_config.json")
        if name.endswith("_hf_quant"):
            config = {"quantization_config": {"quant_method": "modelopt"} | config}
        try:
            stated[name] = stated_format(config) or stated_format(config.get("text_config", {}))
        except ValueError as error:
            refused[name.removesuffix("_hf_quant")] = str(error)
    assert list(refused) == ["nvidia--MiniMax-M3-NVFP4"]
    assert "MXFP8" in refused["nvidia--MiniMax-M3-NVFP4"]
    fp8 = {each.table for name, each in stated.items() if each and "FP8" in name}
    nvfp4 = [each for name, each in stated.items() if each and "NVFP4" in name]
    assert (fp8, stated["Qwen--Qwen3-32B-FP8"].group, stated["moonshotai--Kimi-K3"]) == ({E4M3}, 128, MXFP4)
    assert nvfp4.count(NVFP4) > 30
    assert all(each == NVFP4 or each.table == E4M3 for each in nvfp4)  # some have more layers in FP8
