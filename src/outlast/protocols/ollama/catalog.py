"""Describes a model as /api/tags, /api/show and /api/ps do."""

import contextlib
import hashlib
import math
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.frontend.hub.gguf_names import tag_of
from outlast.frontend.settings import Settings
from outlast.frontend.thinking import GRANITE
from outlast.models.loading.quantized import format_name
from outlast.models.registry import describe
from outlast.protocols.service import Service

VERSION = "0.32.0"  # of Ollama, by which its clients decide which features to use


def can_think(service: Service) -> bool:
    tokenizer, tags = service.engine.tokenizer, service.engine.tokenizer.thinking_tags
    has_tags = tags == GRANITE or tokenizer.marker_id(tags.open) is not None or "think>" in _template(service)
    return has_tags or service.engine.settings.expects_reasoning


class Card:
    """What does not change about a model. Building one takes time in proportion to its tensors."""

    def __init__(self, service: Service) -> None:
        self._service, settings = service, service.engine.settings
        source = settings.worker.model
        self._parameters = sum(weight.size for weight in describe(source)[1].weights())
        self._config = source.config | (source.config.get("text_config") or {})
        self._family = str(source.config.get("model_type", "unknown"))
        self._capabilities = _capabilities(service)
        self._digest = hashlib.sha256(repr((source.config, source.versions)).encode()).hexdigest()
        self._size_bytes = sum(size for size, *_ in filter(None, source.versions.values()))
        modified_ns = max((mtime for _, mtime, *_ in filter(None, source.versions.values())), default=0)
        self._modified_at = datetime.fromtimestamp(modified_ns / 1e9, UTC)
        self._details = {
            "parent_model": "",
            "format": "gguf" if settings.files.gguf_file else "safetensors",
            "family": self._family,
            "families": [self._family],
            "parameter_size": _abbreviated(self._parameters),
            "quantization_level": _quantization(settings),
            "context_length": settings.worker.max_model_len,
            "embedding_length": self._config.get("hidden_size"),
        }

    def listed(self, name: str) -> dict[str, Any]:
        return self._entry(name) | {"modified_at": self._modified_at, "capabilities": self._capabilities}

    def running(self, size_bytes: int | None, expires_at: datetime) -> dict[str, Any]:
        """Without `size_bytes`, the size of the model's files stands for its memory."""
        worker, size = self._service.engine.settings.worker, size_bytes or self._size_bytes
        return self._entry(self._service.names[0]) | {
            "size": size,
            "size_vram": size if worker.backend == "cuda" else 0,
            "expires_at": expires_at,
            "context_length": worker.max_model_len,
        }

    def shown(self, *, verbose: bool) -> dict[str, Any]:
        settings = self._service.engine.settings
        shape = {
            "context_length": settings.worker.max_model_len,
            "embedding_length": self._config.get("hidden_size"),
            "block_count": self._config.get("num_hidden_layers"),
            "attention.head_count": self._config.get("num_attention_heads"),
            "attention.head_count_kv": self._config.get("num_key_value_heads"),
            "vocab_size": settings.vocab_size,
        }
        general = {
            "general.architecture": self._family,
            "general.basename": self._service.names[0],
            "general.parameter_count": self._parameters,
        }
        renamed = {"repetition_penalty": "repeat_penalty", "max_tokens": "num_predict"}
        defaults = (f"{renamed.get(name, name)} {value}" for name, value in settings.sampling_defaults.items())
        tensors = settings.worker.model.tensors.items() if verbose else ()
        return {
            "parameters": "\n".join(defaults),
            "template": _template(self._service),
            "details": self._details,
            "model_info": general | {f"{self._family}.{name}": value for name, value in shape.items() if value},
            "tensors": [{"name": name, "type": tensor.dtype, "shape": tensor.shape} for name, tensor in tensors],
            "capabilities": self._capabilities,
            "modified_at": self._modified_at,
        }

    def _entry(self, name: str) -> dict[str, Any]:
        tagged = name if ":" in name else f"{name}:latest"
        digest = hashlib.sha256(f"{self._digest}{name}".encode()).hexdigest()
        return {"name": tagged, "model": tagged, "size": self._size_bytes, "digest": digest, "details": self._details}


def _template(service: Service) -> str:
    with contextlib.suppress(InvalidInputError):
        return service.engine.tokenizer.chat_template(service.options.chat_template, with_tools=False)
    return ""


def _capabilities(service: Service) -> list[str]:
    if "generate" not in (tasks := service.engine.settings.tasks):
        return ["embedding"] if "embed" in tasks else []  # Ollama has no word for a reranker or a classifier
    processor, fills_in = service.engine.processor, False
    with contextlib.suppress(InvalidInputError):
        fills_in = bool(processor.infill)
    has = {
        "completion": True,
        "tools": _template(service) and service.options.enable_auto_tool_choice,  # any template can be given tools
        "thinking": can_think(service),
        "vision": processor.images and service.engine.settings.max_images,
        "insert": fills_in,
    }
    return [name for name, is_there in has.items() if is_there]


def _quantization(settings: Settings) -> str:
    source, gguf_file = settings.worker.model, settings.files.gguf_file
    if named := settings.worker.quantization or (tag_of(gguf_file.name) if gguf_file else format_name(source.config)):
        return named.upper()
    values: Counter[str] = Counter()
    for tensor in source.tensors.values():
        values[tensor.dtype] += math.prod(tensor.shape)
    return max(values, key=values.__getitem__, default="unknown")


def _abbreviated(count: int) -> str:
    size, letter = (1e9, "B") if count >= 1e9 else (1e6, "M") if count >= 1e6 else (1e3, "K")
    return f"{count / size:.1f}{letter}"
