"""The request fields of vLLM and llama.cpp that no route uses. Each is refused, or is logged once as ignored."""

from typing import Any, NamedTuple

from outlast.common import checks
from outlast.common.logs import warn_ignored
from outlast.frontend import sampling_params


class Lack(NamedTuple):
    """What Outlast lacks for a field, and the values that ask for nothing. Clients send those by default."""

    what: str
    neutral: tuple[Any, ...] = (0, "", [], {})

    def allows(self, value: Any) -> bool:
        return value in self.neutral or (
            OFF_BELOW_ZERO in self.neutral and isinstance(value, int | float) and value < 0
        )


OFF_BELOW_ZERO = object()
_DEFAULT_SAMPLERS = (  # of today's llama.cpp and of earlier ones, by name and by letter
    ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "edskypmxt",
    "edkypmxt",
)

REFUSED = {
    **{name: Lack(what) for name, what in sampling_params.UNSUPPORTED.items()},
    "prompt_embeds": Lack("prompt embeddings"),
    "suffix": Lack("fill-in-the-middle"),
    "functions": Lack("older form of tools"),
    "media_io_kwargs": Lack("options for reading media"),
    "return_weight_versions": Lack("updates of weights while it serves"),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), Lack("transfer of caches between servers")),
    **dict.fromkeys(("mcp_servers", "container"), Lack("tools that run on the server")),
    **dict.fromkeys(("enable_response_messages", "previous_input_messages"), Lack("raw harmony messages")),
    # llama.cpp's
    "mirostat": Lack("Mirostat sampling"),
    "typical_p": Lack("locally typical sampling", (1,)),
    "tfs_z": Lack("tail-free sampling", (1,)),
    "top_n_sigma": Lack("top-n-sigma sampling", (0, OFF_BELOW_ZERO)),
    "xtc_probability": Lack("XTC sampling"),
    "dry_multiplier": Lack("DRY penalty"),
    "dynatemp_range": Lack("dynamic temperature"),
    "adaptive_target": Lack("adaptive-p sampling", (OFF_BELOW_ZERO,)),
    "min_keep": Lack("least number of tokens for a sampler to keep", (0, 1)),
    "samplers": Lack("choice of the samplers' order", ("", [], *_DEFAULT_SAMPLERS)),
    "n_cmpl": Lack("other name for n", (1,)),
    "n_probs": Lack("other name for logprobs"),
    "return_tokens": Lack("other name for return_token_ids"),
    "post_sampling_probs": Lack("probabilities after sampling"),
    "n_indent": Lack("stop at a smaller indentation"),
    "t_max_predict_ms": Lack("time limit on an answer. Use max_tokens", (0, OFF_BELOW_ZERO)),
    "response_fields": Lack("choice of a reply's fields"),
    "lora": Lack("scaled or mixed adapters. Name one as the model"),
    **dict.fromkeys(("grammar_lazy", "grammar_triggers"), Lack("grammars that wait for a trigger")),
    "preserved_tokens": Lack("choice of special tokens to show. Use skip_special_tokens"),
    "reasoning_format": Lack("other place for reasoning than its own field", ("auto", "deepseek")),
    "reasoning_control": Lack("way to end the reasoning of a running request"),
    **dict.fromkeys(
        (
            "reasoning_budget_start_tag",
            "reasoning_budget_end_tag",
            "reasoning_budget_end_tags",
            "reasoning_budget_message",
        ),
        Lack("other way to open or close reasoning than the model's own tags"),
    ),
}

IGNORED = frozenset(
    (
        *sampling_params.MEANINGLESS,
        # Labels, and hints for a hosted service
        *("user", "session_id", "safety_identifier", "metadata", "service_tier", "max_tool_calls"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        # For vLLM's plugins, slow tokenizers and /render routes
        *("vllm_xargs", "guided_decoding_backend", "spaces_between_special_tokens"),
        *("return_token_offsets", "mm_payload", "return_mm_kwargs"),
        # Settings of llama.cpp's samplers, which are off unless a field above turns them on
        *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "adaptive_decay"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        # Its caching, context shifting, speculation and diagnostics
        *("cache_prompt", "n_cache_reuse", "id_slot", "n_keep", "n_discard", "backend_sampling"),
        *(f"speculative.{name}" for name in ("n_max", "n_min", "p_min", "type")),
        *(f"speculative.ngram_{name}" for name in ("size_n", "size_m", "min_hits")),
        *("verbose", "timings_per_token", "return_progress", "sse_ping_interval"),
    )
)


def account_for_unused(extra_fields: dict[str, Any] | None) -> None:
    """A field that neither server knows is passed over, as both of them do."""
    for name, value in (extra_fields or {}).items():
        if value is None:
            continue
        if name in IGNORED:
            warn_ignored(f"The request field {name}")
        elif (lack := REFUSED.get(name)) and not lack.allows(value):
            checks.unsupported(name, lack.what)
