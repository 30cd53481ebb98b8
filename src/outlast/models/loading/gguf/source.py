"""Describes GGUF files as the transformers model that they were converted from."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import StoredTensor
from outlast.common.logs import gib
from outlast.models.loading.gguf.architectures import ARCHITECTURES
from outlast.models.loading.gguf.blocks import BLOCK_TYPES
from outlast.models.loading.gguf.header import Header, size_bytes
from outlast.models.loading.gguf.metadata import Metadata
from outlast.models.loading.gguf.mmproj import Vision, projector_type, read_mmproj
from outlast.models.loading.gguf.projectors import PROJECTORS
from outlast.models.loading.gguf.tensors import Tensors
from outlast.models.loading.gguf.text_config import Entries

_OTHER_KINDS = {
    "adapter": "is a LoRA adapter, and not a model: merge it into its base model with llama-export-lora",
    "mmproj": "is an mmproj file, which holds only a vision encoder: name the model's own file beside it",
    "imatrix": "is an importance matrix, and not a model: name the model's own file",
}
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_SOFT_TOKEN = "<image_soft_token>"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class GgufModel:
    config: dict[str, Any]  # as config.json would have it
    tensors: dict[str, StoredTensor]  # by their names in transformers
    generation_config: dict[str, Any]
    image_processor_config: dict[str, Any] | None  # None for a model that takes no images
    notice: str  # one line for the start, or nothing


def describe_gguf(headers: Sequence[Header], mmproj: Header | None = None, *, dummy: bool = False) -> GgufModel:
    """`headers` has those of a split file's parts, in order. For a `dummy` model, no tensor is read."""
    first = headers[0]
    architecture, tensors = _architecture(first), Tensors(first.path, _joined(headers), has_values=not dummy)
    config = ARCHITECTURES[architecture].config(Metadata(first, f"{architecture}."), tensors)
    dtype = _DTYPES.get(max(tensors.stored.values(), key=size_bytes).dtype)
    ARCHITECTURES[architecture].name_tensors(config, tensors)
    named, processor, notices = tensors.finish(), None, []
    if mmproj:
        encoder = Tensors(mmproj.path, mmproj.tensors)
        if isinstance(vision := _vision(first, config, Metadata(mmproj, "clip."), encoder), Vision):
            (config, processor), named = vision, named | encoder.finish()
        else:
            notices.append(f"The model takes no images, since {vision}.")
    config |= {"quantization_config": {"quant_method": "gguf"}} | ({"dtype": dtype} if dtype else {})
    notice = " ".join([*notices, _expansion_notice(named.values())]).strip()
    return GgufModel(config, named, _generation_config(first), processor, notice)


def _architecture(header: Header) -> str:
    general = Metadata(header, "general.")
    if (kind := str(general.get("type", "model"))) in _OTHER_KINDS:
        _refuse(header, _OTHER_KINDS[kind])
    if (architecture := str(general.get("architecture"))) == "clip":
        _refuse(header, _OTHER_KINDS["mmproj"])
    if architecture not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        _refuse(header, f"has the architecture {architecture[:40]!r}, which Outlast does not run: pick one of {known}")
    Metadata(header, "prism.").refuse_unread({})  # weights with a Hadamard transform folded in
    return architecture


def _joined(headers: Sequence[Header]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for index, header in enumerate(headers):
        split = Metadata(header, "split.")
        number, count = split.size("no", 0, low=0), split.size("count", 1, low=0) or 1
        if (number, count) != (index, len(headers)):
            _refuse(header, f"is part {number + 1} of {count}, and was found as part {index + 1} of {len(headers)}")
        if doubled := tensors.keys() & header.tensors.keys():
            _refuse(header, f"repeats {min(doubled)} from an earlier part: take all the parts from one model")
        tensors |= header.tensors
    if not tensors:
        _refuse(headers[0], "has no tensors, and at most a vocabulary: name a file with the model's weights")
    return tensors


def _vision(model: Header, text: Entries, metadata: Metadata, tensors: Tensors) -> Vision | str:
    """Returns the reason instead if this vision encoder cannot run. The text model still can."""
    if metadata.get("has_vision_encoder", False) is not True:
        return f"{metadata.path} has no vision encoder"
    kind, architecture = projector_type(metadata, tensors), model.metadata["general.architecture"]
    if not (projector := PROJECTORS.get(kind)) or architecture not in projector.model_types:
        return f"Outlast does not run the {kind[:40]!r} vision encoder in {metadata.path} with {architecture} models"
    if (width := tensors.shape(projector.last_matrix)[projector.output_axis]) != text["hidden_size"]:
        raise InvalidInputError(
            f"{metadata.path} is for a model with {width} hidden dimensions, and {model.path} has "
            f"{text['hidden_size']}: take both files from the same model.",
            "model",
        )
    tokens = model.metadata.get("tokenizer.ggml.tokens")
    tokens = tokens if isinstance(tokens, list) else []
    if lacking := [token for token in projector.tokens.values() if token not in tokens]:
        return f"its vocabulary lacks {lacking[0]}"
    ids = {name: tokens.index(token) for name, token in projector.tokens.items()}
    if architecture == "gemma3":  # the converter often cuts this token off, and the family then uses another
        ids["image_token_id"] = tokens.index(_SOFT_TOKEN) if _SOFT_TOKEN in tokens else text["vocab_size"]
    if architecture == "gemma4":
        text = text | {"pad_token_id": Metadata(model, "tokenizer.ggml.").size("padding_token_id", 0, low=0)}
        if not text["hidden_size_per_layer_input"]:  # the file does not say, but only E2B and E4B are causal
            text["use_bidirectional_attention"] = "vision"
    config, processor = read_mmproj(projector, metadata, tensors)
    return Vision({"model_type": projector.model_types[architecture], "text_config": text} | ids | config, processor)


def _generation_config(header: Header) -> dict[str, Any]:
    tokenizer, sampling = Metadata(header, "tokenizer.ggml."), Metadata(header, "general.sampling.")
    ids = [tokenizer.size(key, low=0) for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in tokenizer]
    if isinstance(listed := tokenizer.get("eos_token_ids", []), list):  # Ollama's
        ids += tokenizer.sizes("eos_token_ids", len(listed), 0)
    config: dict[str, Any] = {"eos_token_id": list(dict.fromkeys(ids))}
    if "top_k" in sampling:
        config["top_k"] = sampling.size("top_k", low=-1)
    return config | {name: sampling.number(key) for key, name in _SAMPLING.items() if key in sampling}


def _expansion_notice(tensors: Iterable[StoredTensor]) -> str:
    """Says what the tensors cost that cannot stay at their stored size."""
    types, stored_bytes, held_bytes = set(), 0, 0.0
    for tensor in tensors:
        pieces = (tensor.conversion and tensor.conversion.pieces) or (tensor,)
        dtypes = sorted({piece.dtype for piece in pieces})
        if any(piece.conversion for piece in pieces if piece is not tensor):
            continue  # latent attention's heads, each of one type
        if len(dtypes) > 1 and BLOCK_TYPES.keys() & dtypes:  # one matrix of two types is read as floats
            bits = 32.0
        elif tensor.dtype in BLOCK_TYPES and BLOCK_TYPES[tensor.dtype].is_expanded:
            quantized = BLOCK_TYPES[tensor.dtype].quantized
            bits = (
                quantized.bits + (1 + quantized.has_minimums) * 8 / quantized.group + 1 / 8
            )  # with scales and factors
        else:
            continue
        types.add(" fused with ".join(dtypes))
        stored_bytes += sum(map(size_bytes, pieces))
        held_bytes += math.prod(tensor.shape) * bits / 8
    if not types:
        return ""
    return (
        f"The {', '.join(sorted(types))} tensors are expanded without loss: they take {gib(stored_bytes)} in the file "
        f"and about {gib(int(held_bytes))} in memory."
    )


def _refuse(header: Header, problem: str) -> NoReturn:
    raise InvalidInputError(f"{header.path} {problem}.", "model")
