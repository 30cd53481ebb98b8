"""Quantizes a small checkpoint in place, and gives the dequantized model as its reference.

compressed-tensors writes its own format here. GPTQ and AWQ are written from their descriptions; the libraries for
those are too large for every run, so tests/models/test_quantized_by_libraries.py uses them.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.checkpoints import edit_config, edit_tensors, reference_model

SHAPE = {
    "hidden_size": 192,
    "intermediate_size": 320,
    "head_dim": 32,
    "initializer_range": 0.06,
    "dtype": torch.float16,
}


def _words(values, bits, order=None):
    """Packs along the last axis."""
    values = np.pad(values, [(0, 0), (0, -values.shape[-1] % (32 // bits))])
    fields = values.reshape(*values.shape[:-1], -1, 32 // bits).astype(np.uint32)[..., order or slice(None)]
    return torch.from_numpy((fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32))


def _round(linear, bits, group, sym, act_order, rng):
    weight, top = linear.weight.numpy(), 2**bits - 1
    index = np.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
    index = rng.permutation(index) if act_order else index
    largest = np.stack([abs(weight[:, index == at]).max(1) for at in range(index.max() + 1)], axis=1)
    scales = (2 * largest / top).astype(np.float16)
    zeros = np.full(scales.shape, 2 ** (bits - 1)) + (0 if sym else rng.integers(-2, 3, scales.shape))
    if not sym:
        zeros[3], zeros[4] = 0, top  # these wrap in the first version of GPTQ
    values = np.clip(np.rint(weight / scales[:, index]) + zeros[:, index], 0, top)
    linear.weight[:] = torch.from_numpy((values - zeros[:, index]) * scales[:, index])
    return values, zeros, torch.from_numpy(scales.T.copy()), torch.from_numpy(index).int()


def _linears(model, also=()):
    """With a stand-in for each expert's, as the quantizing libraries name them."""
    linears = {name: part for name, part in model.named_modules() if isinstance(part, torch.nn.Linear)}
    for name, experts in model.named_modules():
        for at, stacked in enumerate(getattr(experts, "gate_up_proj", ()) if name.endswith("experts") else ()):
            weights = zip(("gate", "up", "down"), (*stacked.chunk(2), experts.down_proj[at]), strict=True)
            linears |= {f"{name}.{at}.{part}_proj": SimpleNamespace(weight=weight) for part, weight in weights}
    del linears["lm_head"]
    return linears | {name: model.get_submodule(name) for name in also}


def as_gptq(folder, *, separate_config=False, **given):
    settings = {"bits": 4, "group_size": 64, "desc_act": False, "sym": True} | given
    model, rng, tensors = reference_model(folder), np.random.default_rng(0), {}
    for name, linear in _linears(model, ["lm_head"] * settings.get("lm_head", 0)).items():
        rules = {pattern: own for pattern, own in settings.get("dynamic", {}).items() if name.endswith(pattern[4:])}
        if any(pattern.startswith("-:") for pattern in rules):
            continue
        own = settings | next(iter(rules.values()), {})
        values, zeros, scales, index = _round(linear, own["bits"], own["group_size"], own["sym"], own["desc_act"], rng)
        stored_zeros = _words(zeros.T, own["bits"]).contiguous()
        if settings.get("checkpoint_format") != "gptq_v2":  # as GPTQModel does it, so a zero of 0 borrows from the next
            stored_zeros -= {4: 0x11111111, 8: 0x01010101}[own["bits"]]
        tensors |= {
            f"{name}.weight": None,
            f"{name}.qweight": _words(values, own["bits"]).T.contiguous(),
            f"{name}.qzeros": stored_zeros,
            f"{name}.scales": scales,
            f"{name}.g_idx": index,
        }
        if separate_config:  # as AutoGPTQ did
            tensors[f"{name}.bias"] = torch.zeros(len(values), dtype=torch.float16)
    edit_tensors(folder, tensors)
    if separate_config:
        Path(folder, "quantize_config.json").write_text(json.dumps(settings))
        Path(folder, "model.safetensors").rename(Path(folder, "gptq_model-4bit-64g.safetensors"))
    else:
        edit_config(folder, quantization_config=settings | {"quant_method": "gptq"})
    return model


def as_awq(folder):
    model, rng, tensors, order = reference_model(folder), np.random.default_rng(0), {}, [0, 2, 4, 6, 1, 3, 5, 7]
    for name, linear in _linears(model).items():
        values, zeros, scales, _ = _round(linear, 4, 64, False, False, rng)
        packed = {"qweight": _words(values.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales}
        tensors |= {f"{name}.weight": None} | {f"{name}.{part}": value.contiguous() for part, value in packed.items()}
    edit_tensors(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"})
    return model


def _as_modules(linears):
    """Copies under the same names, since the library knows no stacks of experts."""
    root = torch.nn.Module()
    for name, linear in linears.items():
        *path, last = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        outputs, inputs = linear.weight.shape
        is_table = isinstance(linear, torch.nn.Embedding)
        copy = torch.nn.Embedding(outputs, inputs) if is_table else torch.nn.Linear(inputs, outputs, bias=False)
        copy.weight = torch.nn.Parameter(linear.weight.half(), requires_grad=False)
        parent.add_module(last, copy)
    return root


def as_compressed_tensors(folder, activations=None, *, also=(), ignore=(), others=None, **weights):
    """`others` has the weights' arguments for further targets."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    expected = reference_model(folder)
    model = _as_modules(linears := _linears(expected, also))
    groups = {
        target: quantization.QuantizationScheme(targets=[target], weights=own, input_activations=activations)
        for target, own in ({"Linear": weights} | (others or {})).items()
    }
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups=groups, ignore=ignore))
    for name, linear in model.named_modules():
        if not hasattr(linear, "quantization_scheme"):
            continue
        arguments = linear.quantization_scheme.weights
        grouped = linear.weight.float().reshape(*torch.atleast_2d(linear.weight_scale).shape, -1)
        scales, zeros = calculate_qparams(grouped.amin(-1), grouped.amax(-1), arguments)
        linear.weight_scale.data[:], linear.weight_zero_point.data[:] = scales, zeros
        values = quantization.quantize(linear.weight, linear.weight_scale, linear.weight_zero_point, arguments)
        linears[name].weight[:] = quantization.dequantize(
            values.float(), linear.weight_scale.float(), linear.weight_zero_point, arguments
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    edit_tensors(folder, {f"{name}.weight": None for name in linears} | model.state_dict())
    compressor.update_config(folder)
    return expected


def as_mxfp4(folder):
    """Random bits in gpt-oss's experts, which transformers expands for the reference."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, tensors = reference_model(folder), {}
    for name, weights in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weights.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
            weights[:] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            tensors |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(folder, tensors)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return model
