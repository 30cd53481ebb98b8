"""The request fields of vLLM and llama.cpp that no route uses. Each is refused, or is logged once as ignored."""

from typing import Any, NamedTuple

from outlast.common import checks
from outlast.common.logs import warn_ignored
from outlast.frontend import sampling_params


class Missing(NamedTuple):
    """The feature that a field needs and Outlast lacks, and the values that turn it off, which clients often send."""

    what: str
    neutral: tuple[Any, ...] = (0, "", [], {})

    def allows(self, value: Any) -> bool:
        is_negative = isinstance(value, int | float) and value < 0
        return value in self.neutral or (is_negative and OFF_BELOW_ZERO in self.neutral)


OFF_BELOW_ZERO = object()
_DEFAULT_SAMPLERS = (  # of today's llama.cpp and of earlier ones, by name and by letter
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "edskypmxt",
    "edkypmxt",
)

REFUSED = {
    **{name: Missing(what) for name, what in sampling_params.UNSUPPORTED.items()},
    "prompt_embeds": Missing("prompt embeddings"),
    "suffix": Missing("fill-in-the-middle in a chat. Use /v1/completions"),
    "functions": Missing("older form of tools"),
    "media_io_kwargs": Missing("options for reading media"),
    "return_weight_versions": Missing("updates of weights while it serves"),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), Missing("transfer of caches between servers")),
    **dict.fromkeys(("mcp_servers", "container"), Missing("tools that run on the server")),
    **dict.fromkeys(("enable_response_messages", "previous_input_messages"), Missing("raw harmony messages")),
    # llama.cpp's
    "mirostat": Missing("Mirostat sampling"),
    "typical_p": Missing("locally typical sampling", (1,)),
    "tfs_z": Missing("tail-free sampling", (1,)),
    "top_n_sigma": Missing("top-n-sigma sampling", (0, OFF_BELOW_ZERO)),
    "xtc_probability": Missing("XTC sampling"),
    "dry_multiplier": Missing("DRY penalty"),
    "dynatemp_range": Missing("dynamic temperature"),
    "adaptive_target": Missing("adaptive-p sampling", (OFF_BELOW_ZERO,)),
    "min_keep": Missing("least number of tokens for a sampler to keep", (0, 1)),
    "samplers": Missing("choice of the samplers' order", ("", [], *_DEFAULT_SAMPLERS)),
    "n_cmpl": Missing("other name for n", (1,)),
    "n_probs": Missing("other name for logprobs"),
    "return_tokens": Missing("other name for return_token_ids"),
    "post_sampling_probs": Missing("probabilities after sampling"),
    "n_indent": Missing("stop at a smaller indentation"),
    "t_max_predict_ms": Missing("time limit on an answer. Use max_tokens", (0, OFF_BELOW_ZERO)),
    "response_fields": Missing("choice of a reply's fields"),
    "lora": Missing("scaled or mixed adapters. Name one as the model"),
    **dict.fromkeys(("grammar_lazy", "grammar_triggers"), Missing("grammars that wait for a trigger")),
    "preserved_tokens": Missing("choice of special tokens to show. Use skip_special_tokens"),
    "reasoning_format": Missing("other place for reasoning than its own field", ("auto", "deepseek")),
    "reasoning_control": Missing("way to end the reasoning of a running request"),
    **dict.fromkeys(
        (
            "reasoning_budget_start_tag",
            "reasoning_budget_end_tag",
            "reasoning_budget_end_tags",
            "reasoning_budget_message",
        ),
        Missing("other way to open or close reasoning than the model's own tags"),
    ),
}

IGNORED = frozenset(
    (
        *sampling_params.IGNORED,
        # Labels, and hints for a hosted service
        *("user", "session_id", "safety_identifier", "metadata", "service_tier", "max_tool_calls"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        # For vLLM's plugins, slow tokenizers and /render routes
        *("vllm_xargs", "guided_decoding_backend", "spaces_between_special_tokens"),
        *("return_token_offsets", "mm_payload", "return_mm_kwargs"),
        # Settings of llama.cpp's samplers, which are off unless a field above turns them on
        *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        # llama.cpp's caching, context shifting, speculation and diagnostics
        *("cache_prompt", "n_cache_reuse", "id_slot", "n_keep", "n_discard", "backend_sampling"),
        *(f"speculative.{name}" for name in ("n_max", "n_min", "p_min", "type")),
        *(f"speculative.ngram_{name}" for name in ("size_n", "size_m", "min_hits")),
        *("verbose", "timings_per_token", "return_progress", "sse_ping_interval"),
    )
)


def account_for_unused(extra_fields: dict[str, Any] | None) -> None:
    """Refuses or logs each unused field. Unknown fields are skipped silently, as in vLLM and llama.cpp."""
    for name, value in (extra_fields or {}).items():
        if value is None:
            continue
        if name in IGNORED:
            warn_ignored(f"The request field {name}")
        elif (missing := REFUSED.get(name)) and not missing.allows(value):
            checks.unsupported(name, missing.what)
