"""Request bodies. Null means unset. `SamplingParams` checks the ranges, and unused_fields.py the other fields."""

from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt

from outlast.common.errors import InvalidInputError
from outlast.frontend.sampling_params import MAX_TOKEN_IDS
from outlast.protocols.unused_fields import account_for_unused

Item = TypeVar("Item")
ListOf: TypeAlias = Annotated[list[Item], Field(fail_fast=True)]  # a million bad items make one error
TokenIds: TypeAlias = ListOf[StrictInt]
Objects: TypeAlias = ListOf[dict[str, Any]]
MAX_JSON_VALUES = 1_000_000  # parsing holds the GIL, and this many take well under a second


def read_json(body: bytes) -> Any:
    if body.count(b",") + body.count(b"[") + body.count(b"{") > MAX_JSON_VALUES:
        raise InvalidInputError(f"The body has more than {MAX_JSON_VALUES:,} commas and opening brackets.")
    try:
        return pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise InvalidInputError(
            f"The body is not valid JSON: {error}. Strings may hold no lone surrogate, numbers at most 4,300 digits, "
            "and values may nest 200 deep."
        ) from None


def _as_biases(given: Any) -> Any:
    """Converts llama.cpp's forms of logit_bias: a list of pairs, and false to ban a token."""
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        given = {str(token): bias for token, bias in given}
    return {key: -100 if bias is False else bias for key, bias in given.items()} if isinstance(given, dict) else given


class ModelBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None


class SamplingFields(BaseModel):
    """The fields that `SamplingParams` has under the same name."""

    n: int | None = None
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | ListOf[str] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=MAX_TOKEN_IDS), BeforeValidator(_as_biases)] | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: ListOf[str] | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    logprob_token_ids: TokenIds | None = None
    thinking_token_budget: int | None = None
    repetition_detection: dict[str, Any] | None = None
    stream_interval: int | None = None
    skip_reading_prefix_cache: bool | None = None


class LlamaCppFields(BaseModel):
    n_predict: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget_tokens: int | None = None


class ConstraintFields(BaseModel):
    response_format: dict[str, Any] | None = None
    structured_outputs: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    guided_whitespace_pattern: str | None = None
    json_schema: Any = None
    grammar: Any = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(SamplingFields, LlamaCppFields, ConstraintFields, ModelBody):
    max_completion_tokens: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    priority: int | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(GenerationBody):
    prompt: str | TokenIds | ListOf[str] | ListOf[TokenIds] | None = None
    suffix: str | None = None
    logprobs: int | None = None


class TemplateFields(BaseModel):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Objects | None = None
    documents: Objects | None = None
    reasoning_effort: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class ChatBody(GenerationBody, TemplateFields):
    messages: Objects
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    return_prompt_text: bool | None = None


class TranslatedBody(GenerationBody):
    """A body that is translated into a `ChatBody`. It takes the same sampling and constraint fields."""

    n: Literal[1] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def as_chat(self, **fields: Any) -> ChatBody:
        account_for_unused(self.model_extra)
        shared = {name: getattr(self, name) for name in TranslatedBody.model_fields}
        return ChatBody.model_construct(**shared | {name: value for name, value in fields.items() if value is not None})


class TokenizeBody(TemplateFields, ModelBody):
    prompt: str | None = None
    messages: Objects | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    response_format: dict[str, Any] | None = None  # as in a chat request, it leaves the prompt as it is


class DetokenizeBody(ModelBody):
    tokens: TokenIds


class AdapterBody(BaseModel):
    lora_name: str
    lora_path: str | None = None
    base_model_name: str | None = None  # on a server with several models
