"""Has GPTQModel, AutoAWQ or ModelOpt quantize a checkpoint, and save what it dequantizes that to.

Runs in their environment: format_writers.py gptq|awq|modelopt SETTINGS_JSON FLOAT_FOLDER QUANTIZED_FOLDER
"""

import json
import re
import sys

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def with_gptqmodel(settings, source, target, reference):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(source, QuantizeConfig(**settings, act_group_aware=False, device="cpu"))
    samples = torch.randint(4, 500, (4, 1, 256))
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples])
    model.save(target)
    for name, module in GPTQModel.load(target, device="cpu", backend=BACKEND.TORCH).model.named_modules():
        if hasattr(module, "qweight"):
            reference.get_submodule(name).weight[:] = module.dequantize_weight().T


def with_autoawq(settings, source, target, reference):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, group = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16), settings["group_size"]
    for name, linear in list(model.named_modules()):
        if isinstance(linear, torch.nn.Linear) and name != "lm_head":
            grouped = linear.weight.unflatten(1, (-1, group))
            scales = (grouped.amax(-1) - grouped.amin(-1)) / 14  # it rounds without clamping
            zeros = (-grouped.amin(-1) / scales).ceil()
            packed = WQLinear_GEMM.from_linear(
                linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
            )
            model.set_submodule(name, packed)
            reference.get_submodule(name).weight[:] = dequantize_gemm(
                packed.qweight, packed.qzeros, packed.scales, 4, group
            ).T
    model.config.quantization_config = {"quant_method": "awq", "bits": 4, "version": "gemm", **settings}
    model.save_pretrained(target)
    AutoTokenizer.from_pretrained(source).save_pretrained(target)


def _weight_in(model, name):
    """ModelOpt saves a module for each expert, and transformers stacks them."""
    if not (match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)):
        return model.get_parameter(name)
    experts, at = model.get_submodule(match[1]), int(match[2])
    return experts.down_proj[at] if match[3] == "down" else experts.gate_up_proj[at].chunk(2)[match[3] == "up"]


def with_modelopt(settings, source, target, reference):
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, experts_implementation="eager")
    quantization.quantize(model, getattr(quantization, settings), lambda model: model(torch.randint(4, 500, (4, 64))))
    export.export_hf_checkpoint(model, export_dir=target)
    AutoTokenizer.from_pretrained(source).save_pretrained(target)
    tensors = load_file(f"{target}/model.safetensors")
    for name in (name.removesuffix("_scale") for name in tensors if name.endswith(".weight_scale")):
        weight, codes, scale = _weight_in(reference, name), tensors[name], tensors[f"{name}_scale"]
        if codes.dtype == torch.uint8:
            kind, terms = NVFP4QTensor, {"double_scale": tensors[f"{name}_scale_2"], "block_sizes": {-1: 16}}
        elif scale.ndim == 4:
            kind, scale, terms = FP8QTensor, scale[:, 0, :, 0], {"block_sizes": {-1: 128, -2: 128}}
        else:
            kind, scale, terms = FP8QTensor, scale.reshape(-1, 1), {}
        weight[:] = kind(weight.shape, torch.float32, codes).dequantize(scale=scale, **terms)


if __name__ == "__main__":
    kind, settings, source, target = sys.argv[1:]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    dequantized = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    writers = {"gptq": with_gptqmodel, "awq": with_autoawq, "modelopt": with_modelopt}
    writers[kind](json.loads(settings), source, target, dequantized)
    dequantized.save_pretrained(f"{target}-dequantized")
