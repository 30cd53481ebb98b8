"""Small random vision models written by transformers, images for them, and transformers' own way to run them."""

import base64
import functools
import importlib
import inspect
import io
import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.checkpoints import (
    DELTA_NET,
    GEMMA_4,
    GEMMA_4_UNIFIED,
    SHAPE,
    byte_level_tokenizer,
    edit_tensors,
    reference_model,
    save_random,
)

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE = 4  # the placeholder's id
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_TORCHVISION = ("torchvision", "torchvision.transforms", "torchvision.transforms.v2")
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_CLIP = {
    "hidden_size": 54,
    "intermediate_size": 71,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "initializer_range": 0.1,
}
_QWEN_ENCODER = {"depth": 2, "num_heads": 3, "initializer_range": 0.1}


def _template(image):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        f"{{% if part.type == 'image' %}}{image}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _qwen(encoder):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 4]}
    text = {name: value for name, value in SHAPE.items() if name != "head_dim"} | {
        "hidden_size": 108,
        "rope_scaling": rope,
    }
    ids = {"image_token_id": IMAGE, "video_token_id": 5, "vision_start_token_id": 6, "vision_end_token_id": 7}
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 50176}
    return {"text_config": text, "vision_config": _QWEN_ENCODER | encoder, **ids}, processor, _QWEN_TOKENS, QWEN_IMAGE


def _qwen3(text, sections, **encoder):
    sizes = {"hidden_size": 60, "intermediate_size": 83, "out_hidden_size": 102, "num_position_embeddings": 25}
    settings, processor, *rest = _qwen(sizes | encoder)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    return settings | {"text_config": SHAPE | text | {"rope_parameters": rope}}, processor | {"patch_size": 16}, *rest


_GEMMA_ENCODER = _CLIP | {"head_dim": 12, "num_key_value_heads": 1, "patch_size": 4, "position_embedding_size": 200}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
_GEMMA_4_IMAGES = (
    {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
    ["<|image|>", "<|image>", "<image|>"],
    "<|image|>",
)
# It has the runs of line breaks that Gemma's has.
_GEMMA_3_TOKENS = ["<image_soft_token>", "<start_of_image>", "<end_of_image>", *("\n" * count for count in range(2, 6))]
FAMILIES = {
    "qwen3_vl_moe": _qwen3(_EXPERTS | {"num_hidden_layers": 3}, [6, 3, 3], deepstack_visual_indexes=[0, 1]),
    "gemma3": (
        {
            "text_config": SHAPE | {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _CLIP | {"image_size": 72, "patch_size": 12, "vision_use_head": False},
            "mm_tokens_per_image": 9,
            "image_token_index": IMAGE,
            "boi_token_index": 5,
            "eoi_token_index": 6,
        },
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 72, "width": 72}, "image_seq_length": 9},
        _GEMMA_3_TOKENS,
        "\n<start_of_image>",
    ),
    "gemma4_unified": (
        {
            "text_config": SHAPE | GEMMA_4_UNIFIED,
            "vision_config": {"patch_size": 4, "mm_embed_dim": 54, "output_proj_dims": 54, "mm_posemb_size": 70},
            "audio_config": {"audio_embed_dim": 32},
            "image_token_id": IMAGE,
        },
        _GEMMA_4_IMAGES[0] | {"image_processor_type": "Gemma4UnifiedImageProcessor"},
        *_GEMMA_4_IMAGES[1:],
    ),
    "mistral3": (
        {
            "text_config": SHAPE | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _CLIP | {"hidden_size": 60, "image_size": 280, "patch_size": 14, "model_type": "pixtral"},
            "image_token_index": IMAGE,
        },
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 140}, "patch_size": 14},
        ["[IMG]", *(f"<SPECIAL_{at}>" for at in range(5, 12)), "[IMG_BREAK]", "[IMG_END]"],  # 12 and 13, as in Tekken
        "[IMG]",
    ),
    "qwen3_vl": _qwen3({"num_hidden_layers": 3}, [6, 3, 3], deepstack_visual_indexes=[0, 1]),
    "qwen3_5": _qwen3(DELTA_NET | {"head_dim": 56}, [3, 2, 2]),
    "gemma4": (
        {
            "text_config": SHAPE | GEMMA_4 | {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2},
            "vision_config": _GEMMA_ENCODER | {"use_clipped_linears": True, "standardize": True},
            "image_token_id": IMAGE,
        },
        *_GEMMA_4_IMAGES,
    ),
    "idefics3": (
        {
            "text_config": SHAPE | {"model_type": "llama"},
            "vision_config": _CLIP | {"image_size": 72, "patch_size": 12},
            "image_token_id": IMAGE,
            "scale_factor": 2,
            "pad_token_id": 0,
        },
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 144},
            "max_image_size": {"longest_edge": 72},
        },
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>"],
        "<image>",
    ),
    "llava": (
        {
            "text_config": SHAPE | {"model_type": "llama"},
            "vision_config": _CLIP | {"model_type": "clip_vision_model", "image_size": 70, "patch_size": 14},
            "image_token_index": IMAGE,
        },
        {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 70},
            "crop_size": {"height": 70, "width": 70},
        },
        ["<image>"],
        "<image>",
    ),
    "qwen2_vl": _qwen({"embed_dim": 60, "hidden_size": 108, "mlp_ratio": 2}),
    "qwen2_5_vl": _qwen(
        {
            "hidden_size": 60,
            "intermediate_size": 83,
            "out_hidden_size": 108,
            "window_size": 84,
            "fullatt_block_indexes": [1],
        }
    ),
}


def save_vision_model(folder, model_type, **changes):
    """`changes` are merged into the config's sections."""
    settings, processor, tokens, image_text = FAMILIES[model_type]
    settings = settings | {name: settings[name] | entries for name, entries in changes.items()}
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    byte_level_tokenizer(tokens, _template(image_text)).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    save_random(folder, lambda: transformers.AutoModelForImageTextToText.from_config(config))
    if model_type == "gemma3":  # the published names have a level that transformers no longer saves
        stored = safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())
        old = {name: re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name) for name in stored}
        edit_tensors(folder, dict.fromkeys(stored) | {old[name]: tensor for name, tensor in stored.items()})
    return str(folder)


def vision_reference(name):
    return reference_model(name, transformers.AutoModelForImageTextToText)


def reference_inputs(folder, text, images, **options):
    """The ids and the other inputs, from transformers' own processor."""
    on_pil = {"use_fast": False} if transformers.__version__.startswith("4.") else {"backend": "pil"}
    config, tokenizer = (
        transformers.AutoConfig.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    if config.model_type == "gemma4_unified":
        return _unified_inputs(folder, tokenizer, text, images)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder, **on_pil)
    if config.model_type == "idefics3":
        tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        inputs = transformers.Idefics3Processor(pixels, tokenizer, tokens)(text=text, images=[images], **options)
    elif config.model_type == "llava":
        processor = transformers.LlavaProcessor(pixels, tokenizer, 14, "default", num_additional_image_tokens=1)
        inputs = processor(text=text, images=images)
    elif config.model_type == "mistral3":
        processor = _without_torchvision("pixtral.processing_pixtral").PixtralProcessor(pixels, tokenizer, 14, 2)
        inputs = processor(text=text, images=images, **options)
    elif config.model_type == "gemma3":
        names = dict(zip(("image_token", "boi_token", "eoi_token"), _GEMMA_3_TOKENS, strict=False))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
        inputs = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=9)(
            images=[images], text=text, **options
        )
    elif config.model_type == "gemma4":  # its processor needs torchvision too
        inputs, pieces = dict(pixels(images=images, **options)), text.split("<|image|>")
        runs = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in inputs["num_soft_tokens_per_image"]]
        inputs["input_ids"] = [tokenizer.encode("".join(map(str.__add__, pieces, [*runs, ""])))]
    else:  # Qwen's processor needs torchvision, for videos
        inputs, pieces = dict(pixels(images=images, **options)), text.split("<|image_pad|>")
        runs = ["<|image_pad|>" * (int(np.prod(grid)) // 4) for grid in inputs["image_grid_thw"]]
        inputs["input_ids"] = [tokenizer.encode("".join(map(str.__add__, pieces, [*runs, ""])))]
    kept = ("pixel_values", "image_grid_thw", "image_position_ids", "image_sizes")
    ids = list(map(int, inputs["input_ids"][0]))
    return ids, {name: torch.tensor(np.asarray(inputs[name])) for name in kept if name in inputs}


@functools.cache
def _without_torchvision(module):
    """One of transformers' modules that imports torchvision, for the parts that do not use it."""
    with mock.patch.dict(sys.modules, dict.fromkeys(_TORCHVISION, mock.MagicMock())):
        return importlib.import_module(f"transformers.models.{module}")


def _unified_inputs(folder, tokenizer, text, images):
    """Its image processor needs torchvision to resize as Gemma 4's does, and then merges patches without it."""
    merge = _without_torchvision("gemma4_unified.image_processing_gemma4_unified").patches_merge
    small, patches, positions = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)(images=images), [], []
    pieces, counts = text.split("<|image|>"), list(map(int, small["num_soft_tokens_per_image"]))
    for at, count in enumerate(counts):
        own = (torch.tensor(small[name][at][None, : 9 * count]) for name in ("pixel_values", "image_position_ids"))
        merged, places = merge(*own, count)
        patches.append(torch.nn.functional.pad(merged, (0, 0, 0, 70 - count)))
        positions.append(torch.nn.functional.pad(places, (0, 0, 0, 70 - count), value=-1))
    runs = [f"<|image>{'<|image|>' * count}<image|>" for count in counts]
    ids = tokenizer.encode("".join(map(str.__add__, pieces, [*runs, ""])))
    return ids, {"pixel_values": torch.cat(patches), "image_position_ids": torch.cat(positions)}


def with_image_mask(model, token_ids, inputs):
    """Adds the input from which a model tells where its images are."""
    is_image = (torch.tensor([token_ids]) == IMAGE).int()
    if model.config.model_type == "gemma4_unified":
        # Its forward alone lets full attention see ahead too, unlike this mask of its own, vLLM and llama.cpp.
        rows = torch.zeros(1, len(token_ids), 1)
        return inputs | {
            "attention_mask": model.create_masks_for_generate(model.config, rows, None, None, None, is_image)
        }
    taken = inspect.signature(model.forward).parameters
    return inputs | {name: is_image for name in ("mm_token_type_ids", "token_type_ids") if name in taken}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def disc(colour, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse([size[0] // 4, size[1] // 6, size[0] * 3 // 4, size[1] * 5 // 6], fill=colour)
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def about(*images, text="What is it?", **extras):
    """A prompt for the small Qwen2-VL."""
    return {"prompt": QWEN_IMAGE * len(images) + text, "multi_modal_data": {"image": list(images)}, **extras}
