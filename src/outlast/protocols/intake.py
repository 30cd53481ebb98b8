"""Turns a chat or completion body into a running `Generation`. Other protocols translate to a chat body first."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.frontend.chat.messages import MAX_MESSAGES
from outlast.frontend.chat.template import Chat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.request import Prompt
from outlast.frontend.sampling_params import RequestOutputKind, SamplingParams
from outlast.frontend.structured import constraint_in
from outlast.protocols.checkpoint import Checkpoint
from outlast.protocols.custom_tools import as_function
from outlast.protocols.generation import Generation
from outlast.protocols.schemas import ChatBody, CompletionBody, GenerationBody, SamplingFields, TokenizeBody
from outlast.protocols.service import Caller, Service
from outlast.protocols.unused_fields import account_for_unused

MAX_SEQUENCES = 4096  # prompts times choices, in one request
_DEFAULT_REPEAT_LAST_N = 64
_PENALTIES_OFF = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


async def start(
    service: Service,
    caller: Caller,
    body: GenerationBody,
    id_prefix: str,
    make_prompts: Callable[[], Sequence[Prompt]],
    checkpoint: Checkpoint | None = None,
    **own: Any,
) -> Generation:
    """Validates and submits a request, so errors precede any response. `own` holds route-specific sampling fields."""
    engine, model = service.engine, service.model_name(body.model)
    adapter, share = service.adapters.get(model), service.share_of(caller)
    request_id = caller.reply_id(id_prefix, body.request_id)

    def translate() -> tuple[Sequence[Prompt], SamplingParams, str]:
        field, constraint = constraint_in(vars(body)) or ("", None)
        prompts, params = make_prompts(), _sampling_params(service, body, own | {"structured_outputs": constraint})
        if (sequences := len(prompts) * params.width) > MAX_SEQUENCES:
            checks.refuse("prompt", f"at most {MAX_SEQUENCES:,} sequences, counting each of n", sequences)
        for prompt in prompts:
            prompt.request_id, prompt.share, prompt.priority = request_id, share, body.priority or 0
            prompt.cache_salt, prompt.cache_owner, prompt.lora_request = body.cache_salt, caller.cache_owner, adapter
        if checkpoint:
            checkpoint.restore_prompt(engine.processor.render(prompts[0]))
        return prompts, params, field

    prompts, params, field = await asyncio.to_thread(translate)
    is_echo_only = isinstance(body, CompletionBody) and body.max_tokens == 0
    requests = await engine.processor.prepare_call(
        prompts, params, caller.on_fetched, constraint_field=field, needs_room=not is_echo_only
    )
    if checkpoint:
        requests = [checkpoint.restore_request(requests[0], engine.model_config.vocab_size)]
    service.check_health()
    streams = [caller.cleanup.enter_context(contextlib.closing(engine.submit(request))) for request in requests]
    if checkpoint:
        checkpoint.note(prompts[0], streams[0])
    return Generation(request_id, model, streams, requests[0].output, is_echo_only=is_echo_only)


async def start_chat(
    service: Service,
    caller: Caller,
    body: ChatBody,
    id_prefix: str,
    *,
    loaded_tools: Sequence[dict[str, Any]] = (),
    checkpoint: Checkpoint | None = None,
    **own: Any,
) -> Generation:
    """`loaded_tools` may be called too. A message defines them, so the prompt does not list them."""

    def make_prompts() -> list[Chat]:
        chat, options = chat_of(service, body), service.options
        tools = checks.listed("tools", [*(chat.tools or ()), *loaded_tools], MAX_MESSAGES)
        use = ToolUse.of(tools, body.tool_choice, body.parallel_tool_calls)
        if use and not (use.is_required or options.enable_auto_tool_choice):
            message = "tool_choice is auto, and the server has --no-enable-auto-tool-choice."
            raise InvalidInputError(message, "tool_choice")
        chat.parses_reply, chat.tool_use, chat.tool_parser = True, use, options.tool_call_parser
        return [chat]

    return await start(service, caller, body, id_prefix, make_prompts, checkpoint, **own)


def chat_of(service: Service, fields: ChatBody | TokenizeBody) -> Chat:
    account_for_unused(fields.model_extra)
    effort, options = fields.reasoning_effort, service.options
    variables: dict[str, Any] = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    variables |= fields.chat_template_kwargs or {}
    template = variables.pop("chat_template", fields.chat_template)
    if template is not None and not options.trust_request_chat_template:
        message = "A request may bring its own chat_template only if the server has --trust-request-chat-template."
        raise InvalidInputError(message, "chat_template")
    if fields.mm_processor_kwargs and not options.trust_request_mm_kwargs:
        raise InvalidInputError("The server has --no-trust-request-mm-kwargs.", "mm_processor_kwargs")
    continues, opens = bool(fields.continue_final_message), fields.add_generation_prompt
    return Chat(
        messages=fields.messages or [],
        template=template or options.chat_template,
        template_kwargs=variables,
        add_generation_prompt=not continues if opens is None else opens,
        continue_final_message=continues,
        tools=list(map(as_function, checks.listed("tools", fields.tools or (), MAX_MESSAGES))) or None,
        documents=fields.documents,
        image_options=fields.mm_processor_kwargs,
        add_special_tokens=bool(fields.add_special_tokens),
    )


def _sampling_params(service: Service, body: GenerationBody, own: dict[str, Any]) -> SamplingParams:
    account_for_unused(body.model_extra)
    if body.stream_options and not body.stream:
        raise InvalidInputError("stream_options needs stream to be true.", "stream_options")
    given = {name: getattr(body, name) for name in SamplingFields.model_fields}
    if body.max_completion_tokens is not None:
        given["max_tokens"] = checks.integer("max_completion_tokens", body.max_completion_tokens, 1)
    given |= _llama_cpp_fields(body) | own
    if given["logprob_token_ids"] and given.pop("logprobs", None) is None:
        raise InvalidInputError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
    kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    fallbacks = {"max_tokens": 16 if isinstance(body, CompletionBody) else None}
    params = service.engine.processor.default_params(fallbacks, output_kind=kind, **given)
    if (params.max_tokens or 0) >= service.engine.model_config.max_model_len:
        params.max_tokens = None  # only the context limits it
    return params


def _llama_cpp_fields(body: GenerationBody) -> dict[str, Any]:
    """The fields of `SamplingParams` that the body sets under llama.cpp's names."""
    fields: dict[str, Any] = {}
    if body.n_predict not in (None, -1):
        fields["max_tokens"] = checks.integer("n_predict", body.n_predict, 1)
    elif {body.n_predict, body.max_tokens, body.max_completion_tokens} - {None} == {-1}:  # which means no limit
        fields["max_tokens"] = sys.maxsize
    if body.repeat_penalty is not None and body.repetition_penalty is None:
        fields["repetition_penalty"] = checks.number("repeat_penalty", body.repeat_penalty, 0, low_allowed=False)
    if body.repeat_last_n is not None:
        count = checks.integer("repeat_last_n", body.repeat_last_n, -1, sys.maxsize)
        fields |= {"penalty_window": count if count > 0 else sys.maxsize} | ({} if count else _PENALTIES_OFF)
    elif body.repeat_penalty not in (None, 1):
        fields["penalty_window"] = _DEFAULT_REPEAT_LAST_N
    for name in ("thinking_budget_tokens", "reasoning_budget_tokens"):
        if (budget := getattr(body, name)) not in (None, -1):
            fields["thinking_token_budget"] = checks.integer(name, budget, 0)
    return fields
