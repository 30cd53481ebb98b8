"""Refuses a config.json with a key that changes the model's mathematics, and that its family does not read.

A key that adds, removes or reshapes weights needs no rule here, since the checkpoint's tensors then fail to match.
What is left are scales, caps, positions, windows, routing and the like, which are told by the words in their names.
Any other key is taken for bookkeeping, of which fine-tuning tools write a great deal.

A family knows the keys that it reads and those in its `defaults`. So a new family needs a line in `_IMPLIED` only if
its published configs have a key with such a word that it has no use for.
"""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.config import Config
from outlast.models.decoder import Decoder
from outlast.models.families import built_in_path, built_in_types
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention
from outlast.models.loading.quantized import format_name
from outlast.models.registry import describe
from outlast.models.vision import VisionFamily

_Entries: TypeAlias = Iterator[tuple[str, Any]]


def _words(*lines: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(' '.join(lines).split())})(?![a-z])", re.IGNORECASE)


_MATHEMATICS = _words(
    "m?rope rotary nope alibi yarn theta position_embedding_type",
    "scales? scaled scaling scalar multiplier mup softcap softcapping cap clip clamp logits?",
    "attention attn window sliding swa sparse causal bidirectional",
    "[a-z]*norms? normalization eps epsilon residual act activation swiglu",
    "router routing routed scoring topk gate gating loops?",
)
_HARMLESS = _words(
    "dropout pdrop drop noise jitter loss coef init initializer grad gradient lr rescale_prenorm",  # training
    "implementation flash sdpa xformers kernels? fused dtype fp32 upcast cache",  # how the same result is computed
    "output_attentions output_router_logits logits_to_keep token_id token_index context_window sbert",  # the interface
    "heads head_dim bias",  # the tensors' shapes show these
    "mtp nextn audio video",  # parts that only draft tokens, or are never loaded
)
_FACTOR = re.compile(r"(?!.*att).*(scale|scaling|multiplier|factor)$")  # for which 1 changes nothing
_SWITCHED_ON = ("is_causal", "causal", "causal_attention", "use_rope")  # for which false is the change
# Configs state these under two names.
_REPEATED = _words("eps epsilon"), _words("act activation"), _words("window"), _words("theta base_freq")
# These give way to layer_types, and otherwise matter only with a window.
_OF_WINDOWS = re.compile(r"(_?|use_)sliding_window(_pattern)?|max_window_layers|full_attention_interval|full_attn_idxs")
# Each kind of RoPE scaling reads some of these, and transformers ignores the rest too.
_OF_ROPE = {"type", "rope_type", "factor", "finetuned", "max_position_embeddings", "original_max_position_embeddings"}
_OF_ROPE |= {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "low_freq_factor", "high_freq_factor"}
_ATTENTION_TYPES = ("full_attention", "sliding_attention", "attention")

_IMPLIED: dict[str, dict[str, tuple[Any, ...] | None]] = {
    "": {"position_embedding_type": ("rope",), "normalization_function": ("rmsnorm",)},
    "gemma3": {"_sliding_window_pattern": None},  # transformers 4 saves it and never reads it
    "gpt2": {"summary_activation": None},
    "granitemoehybrid": {"rope_theta": None},
    "nemotron_h": {"rope_theta": None},
    "phi3": {"full_attn_mod": (1,)},
    "qwen3": {"use_qk_norm": (True,)},
    "qwen3_5": {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")},
    "qwen3_next": {"attn_output_gate": (True,)},
    "qwen4": {"attn_output_gate": (True,)},
}
"""By the start of a model_type: keys that go unread, with the values that say what is computed anyway. None is any."""


def refuse_unread_keys(source: ModelSource) -> None:
    """A user's family is left alone, since it may read its config in any way. GGUF metadata has its own check."""
    if source.family not in map(built_in_path, built_in_types()) or format_name(source.config) == "gguf":
        return
    family, model = describe(source)
    assert family
    for name, value in _unread_entries(family, model):
        raise InvalidInputError(
            f"config.json has {name} = {reprlib.repr(value)}, which Outlast does not implement for "
            f"{source.config.get('model_type')} models. If it is not needed, set it to null with hf_overrides.",
            "model",
        )


def known_keys(family: Family) -> set[str]:
    """Valid once the family has described its model."""
    return family.config.read.union(*(vars(kind).get("defaults", ()) for kind in type(family).__mro__))


def _unread_entries(family: Family | VisionFamily, model: Decoder) -> _Entries:
    whole, text = family.source.config, family.text if isinstance(family, VisionFamily) else family
    given, known = whole.get("text_config") or whole, known_keys(text)
    if isinstance(family, VisionFamily):
        known |= family.config.read
        outer = {name: value for name, value in whole.items() if name not in given}  # some are saved in both
        yield from _unread(outer, known, text.config)
        own = family.vision_config
        for name, value in _unread(whole.get("vision_config") or {}, own.read.union(family.vision_defaults), own):
            if model.tower:
                yield f"vision_config.{name}", value
    yield from _unread(given, known, text.config)
    yield from _unknown_layer_types(given.get("layer_types"), model)


def _unread(given: Mapping[str, Any], known: set[str], config: Config) -> _Entries:
    for name, value in given.items():
        if name == "rope_scaling" and isinstance(value, Mapping):
            yield from _unread_in_rope(value, known)
        elif name not in known and _may_matter(name, value) and not _is_implied(name, value, given, config):
            yield name, value


def _unread_in_rope(scaling: Mapping[str, Any], known: set[str]) -> _Entries:
    """Every key here is about the mathematics, whatever its name."""
    kind = scaling.get("rope_type") or scaling.get("type")
    if "rope_scaling" not in known and kind not in (None, "default", "axial"):
        yield "rope_scaling", scaling
    for name, value in scaling.items():
        if value and name not in known and name not in _OF_ROPE and not (value == 1 and _FACTOR.match(name)):
            yield f"rope_scaling.{name}", value


def _may_matter(name: str, value: Any) -> bool:
    if value is None or not _MATHEMATICS.search(name) or _HARMLESS.search(name):
        return False
    if name in _SWITCHED_ON:
        return not value
    return bool(value) and not (value == 1 and value is not True and _FACTOR.match(name))


def _is_implied(name: str, value: Any, given: Mapping[str, Any], config: Config) -> bool:
    if _OF_WINDOWS.fullmatch(name):
        window = given.get("sliding_window")
        covers_all = not isinstance(window, int) or window >= config.size("max_position_embeddings", 2**31 - 1)
        if given.get("layer_types") or covers_all or given.get("use_sliding_window") is False:
            return True
    for words in (words for words in _REPEATED if words.search(name) and not isinstance(value, bool)):
        if any(config.get(other) == value for other in sorted(config.read) if words.search(other)):
            return True
    model_type = str(given.get("model_type"))
    listed = (keys[name] for start, keys in _IMPLIED.items() if name in keys and model_type.startswith(start))
    return any(values is None or value in values for values in listed)


def _unknown_layer_types(types: object, model: Decoder) -> _Entries:
    """A family gives plain attention to a layer whose type it does not know."""
    if isinstance(types, list) and len(types) == len(model.layers):
        for index, (kind, layer) in enumerate(zip(types, model.layers, strict=True)):
            if (
                isinstance(layer.attention, Attention)
                and not layer.attention.cache.index
                and kind not in _ATTENTION_TYPES
            ):
                yield f"layer_types[{index}]", kind
