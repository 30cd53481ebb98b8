"""Quantizes a small checkpoint in place, and gives the dequantized model as its reference.

compressed-tensors writes its own format here. transformers quantizes to FP8. The layouts of GPTQ, AWQ and ModelOpt are
written from their descriptions; the libraries for those are too large for every run, so
tests/models/test_quantized_by_libraries.py uses them.
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import edit_config, edit_tensors, reference_model
from tests.support.published import model_configs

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


def _in_blocks(weight, block):
    """[rows of blocks, columns of blocks, *block], padded with zeros."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % block[1], 0, -weight.shape[0] % block[0]))
    return padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).transpose(1, 2)


def as_preset(folder, name, **given):
    """One of compressed-tensors' preset schemes, such as FP8_BLOCK."""
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(name, ["Linear"])
    return as_compressed_tensors(folder, scheme.input_activations, **scheme.weights.model_dump(), **given)


def as_compressed_tensors(folder, activations=None, *, also=(), ignore=(), others=None, **weights):
    """`others` has the weights' arguments for further targets."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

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
        if arguments.block_structure:
            grouped = _in_blocks(linear.weight.float(), arguments.block_structure).flatten(2)
        else:
            grouped = linear.weight.float().reshape(*torch.atleast_2d(linear.weight_scale).shape, -1)
        if (overall := getattr(linear, "weight_global_scale", None)) is not None:
            overall.data[:] = generate_gparam(grouped.min(), grouped.max())
        for suffix in ("input_scale", "input_global_scale"):
            getattr(linear, suffix, torch.ones(1)).data.fill_(3)
        scales, zeros = calculate_qparams(grouped.amin(-1), grouped.amax(-1), arguments, overall)
        linear.weight_scale.data[:], linear.weight_zero_point.data[:] = scales, zeros
        zeros = linear.weight_zero_point
        values = quantization.quantize(linear.weight, linear.weight_scale, zeros, arguments, global_scale=overall)
        linears[name].weight[:] = quantization.dequantize(
            values.float(), linear.weight_scale.float(), zeros, arguments, global_scale=overall
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    edit_tensors(folder, {f"{name}.weight": None for name in linears} | model.state_dict())
    compressor.update_config(folder)
    return expected


def _fp8(weight, block, scale_fmt="float"):
    """The codes, the scales and their product, all by transformers. It takes only whole blocks, hence the padding."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    outputs, inputs = weight.shape[-2:]
    block = [size or whole for size, whole in zip(block, (outputs, inputs), strict=True)]
    padded = torch.nn.functional.pad(weight, (0, -inputs % block[1], 0, -outputs % block[0]))
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt=scale_fmt))
    codes, scales = Fp8Quantize(quantizer).convert({"weight": padded}).values()
    floats = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return codes[..., :outputs, :inputs].contiguous(), scales, floats[..., :outputs, :inputs]


def as_fp8(folder, block=(128, 128), suffix="weight_scale_inv", *, stacked=False, model=None, **settings):
    """The plain layout. A block size of None spans the matrix."""
    model, tensors = model or reference_model(folder), {}
    stored = load_file(Path(folder, "model.safetensors"))
    weights = {f"{name}.weight": linear.weight for name, linear in _linears(model).items()}
    if stacked:
        tensors = {name: None for name in weights if ".experts." in name}
        weights = {name: each for name, each in model.named_parameters() if name in weights or ".experts." in name}
    for name, weight in weights.items():
        if name not in stored and not stacked:  # transformers renames some modules as it saves them
            [name] = (other for other, each in stored.items() if torch.equal(each.float(), weight))
        tensors[name], scales, weight[:] = _fp8(weight, block, settings.get("scale_fmt", "float"))
        prefix = name.removesuffix("weight") if weight.ndim == 2 else f"{name}_"
        tensors[prefix + (suffix if weight.ndim == 2 else "scale_inv")] = scales if block[0] else scales.squeeze()
        if settings.get("activation_scheme") == "static":
            tensors[f"{prefix}activation_scale"] = torch.full(weight.shape[:-2], 3.0)
    edit_tensors(folder, tensors)
    stated = {"quant_method": "fp8", "weight_block_size": block if all(block) else None}
    edit_config(folder, quantization_config=stated | settings)
    return model


def _nvfp4(weight):
    """By compressed-tensors, whose global scale is the inverse of ModelOpt's."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, grouped = quantization.preset_name_to_scheme("NVFP4", []).weights, weight.unflatten(1, (-1, 16))
    overall = generate_gparam(weight.min(), weight.max())
    scales, _ = calculate_qparams(grouped.amin(-1), grouped.amax(-1), arguments, overall)
    values = quantization.quantize(weight, scales, None, arguments, global_scale=overall)
    weight[:] = quantization.dequantize(values, scales, None, arguments, global_scale=overall)
    scales, overall = scales.to(torch.float8_e4m3fn), 1 / overall.squeeze()
    return {"weight": pack_fp4_to_uint8(values), "weight_scale": scales, "weight_scale_2": overall}


def as_modelopt(folder, published, *, nvfp4=(), also=(), stacked=False):
    """Modules with a word of `nvfp4` in their names get NVFP4, and others FP8. The settings are a published model's."""
    model, tensors = reference_model(folder), {}
    for name, linear in _linears(model, also).items():
        if any(word in name for word in nvfp4):
            parts = _nvfp4(linear.weight)
        else:
            codes, scale, linear.weight[:] = _fp8(linear.weight, (None, None))
            parts = {"weight": codes, "weight_scale": scale.squeeze()}
        parts["input_scale"] = torch.tensor(3.0)
        if name.endswith(("k_proj", "v_proj")):
            parts[f"{name[-6]}_scale"] = torch.tensor(3.0)
        tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}
    for name, stack in model.named_parameters():
        if stacked and ".experts." in name:
            experts = [_nvfp4(weight) for weight in stack]
            tensors |= {other: None for other in tensors if re.search(r"\.experts\.\d", other)}
            for suffix in experts[0]:
                tensors[f"{name}_{suffix}".removesuffix("_weight")] = torch.stack([each[suffix] for each in experts])
            tensors[f"{name}_input_scale"] = torch.tensor(3.0)
    edit_tensors(folder, tensors)
    config = json.loads((model_configs() / f"{published}_config.json").read_text())
    edit_config(folder, quantization_config=config.get("quantization_config", ...))
    shutil.copy(model_configs() / f"{published}_hf_quant_config.json", Path(folder, "hf_quant_config.json"))
    return model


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
