"""Has GPTQModel or AutoAWQ quantize a checkpoint, and save what it dequantizes that to. Runs in their environment.

format_writers.py gptq|awq SETTINGS_JSON FLOAT_FOLDER QUANTIZED_FOLDER
"""

import json
import sys

import torch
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


if __name__ == "__main__":
    kind, settings, source, target = sys.argv[1:]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    dequantized = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    {"gptq": with_gptqmodel, "awq": with_autoawq}[kind](json.loads(settings), source, target, dequantized)
    dequantized.save_pretrained(f"{target}-dequantized")
