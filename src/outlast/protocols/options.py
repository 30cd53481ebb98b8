"""The options that shape requests and responses. Each field is also a flag."""

from dataclasses import dataclass

from outlast.api.options import option, with_vllm_flags


@dataclass
@with_vllm_flags(
    ignored="""
        cohere_format= cohere_is_reasoning_model enable_log_deltas enable_server_load_tracking fingerprint_value=
        log_error_stack sse_keep_alive_interval=
    """,
    refused={
        "such way to rewrite a request. default_chat_template_kwargs sets a template's defaults": """
            anthropic_disabled_thinking_effort=auto exclude_tools_when_tool_choice_none reasoning_effort_map=
            tool_strict_level=auto
        """,
        "such field in its replies": "enable_per_request_metrics fingerprint_mode=none",
        "routes for disaggregated serving": "enable_prompt_token_ids enable_scale_out",
        "forced usage. A stream asks for it with stream_options.include_usage": "enable_force_include_usage",
        "log of answers": "enable_log_outputs",
        "limit in tokens for /tokenize. --max-body-bytes bounds it": "max_tokenize_tokens=",
        "plug-in tool parsers": "tool_parser_plugin=",
        "tools of its own": "tool_server=",
    },
)
class RouteOptions:
    """The options that the server shares with jobs in OpenAI's batch format."""

    chat_template: str | None = option(None, str, "A Jinja file, or the template itself, in place of the model's.")
    trust_request_chat_template: bool = option(False, bool, "Let a request bring its own chat template.")
    trust_request_mm_kwargs: bool = option(True, bool, "Let a request bring mm_processor_kwargs. Default: on.")
    tool_call_parser: str | None = option(
        None, str, "hermes, qwen3_xml, pythonic or another format. Default: the template's."
    )
    enable_auto_tool_choice: bool = option(True, bool, "Let the model choose whether to call a tool. Default: on.")
    response_role: str = option("assistant", str, "The role of a chat's reply.")
    return_tokens_as_token_ids: bool = option(False, bool, "In logprobs, write tokens as token_id:N by default.")
