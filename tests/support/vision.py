"""Small random vision models written by transformers, images for them, and transformers' own way to run them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.checkpoints import DELTA_NET, GEMMA_4, SHAPE, byte_level_tokenizer, reference_model, save_random

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE = 4  # the placeholder's id
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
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
FAMILIES = {
    "qwen3_vl": _qwen3({"num_hidden_layers": 3}, [6, 3, 3], deepstack_visual_indexes=[0, 1]),
    "qwen3_5": _qwen3(DELTA_NET | {"head_dim": 56}, [3, 2, 2]),
    "gemma4": (
        {
            "text_config": SHAPE | GEMMA_4 | {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2},
            "vision_config": _GEMMA_ENCODER | {"use_clipped_linears": True, "standardize": True},
            "image_token_id": IMAGE,
        },
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        ["<|image|>", "<|image>", "<image|>"],
        "<|image|>",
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


def save_vision_model(folder, model_type):
    settings, processor, tokens, image_text = FAMILIES[model_type]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    byte_level_tokenizer(tokens, _template(image_text)).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return save_random(folder, lambda: transformers.AutoModelForImageTextToText.from_config(config))


def vision_reference(name):
    return reference_model(name, transformers.AutoModelForImageTextToText)


def reference_inputs(folder, text, images, **options):
    """The ids and the other inputs, from transformers' own processor."""
    on_pil = {"use_fast": False} if transformers.__version__.startswith("4.") else {"backend": "pil"}
    pixels, tokenizer = (
        transformers.AutoImageProcessor.from_pretrained(folder, **on_pil),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type == "idefics3":
        tokens = (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2
        inputs = transformers.Idefics3Processor(pixels, tokenizer, tokens)(text=text, images=[images], **options)
    elif config.model_type == "llava":
        processor = transformers.LlavaProcessor(pixels, tokenizer, 14, "default", num_additional_image_tokens=1)
        inputs = processor(text=text, images=images)
    elif config.model_type == "gemma4":  # its processor needs torchvision too
        inputs, pieces = dict(pixels(images=images, **options)), text.split("<|image|>")
        runs = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in inputs["num_soft_tokens_per_image"]]
        inputs["input_ids"] = [tokenizer.encode("".join(map(str.__add__, pieces, [*runs, ""])))]
    else:  # Qwen's processor needs torchvision, for videos
        inputs, pieces = dict(pixels(images=images, **options)), text.split("<|image_pad|>")
        runs = ["<|image_pad|>" * (int(np.prod(grid)) // 4) for grid in inputs["image_grid_thw"]]
        inputs["input_ids"] = [tokenizer.encode("".join(map(str.__add__, pieces, [*runs, ""])))]
    kept = ("pixel_values", "image_grid_thw", "image_position_ids")
    return list(inputs["input_ids"][0]), {name: torch.tensor(np.array(inputs[name])) for name in kept if name in inputs}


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
