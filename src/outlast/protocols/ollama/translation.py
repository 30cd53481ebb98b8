"""Translates Ollama's options and messages into a chat request."""

from typing import Any

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_ignored, warn_once
from outlast.protocols import unused_fields
from outlast.protocols.ollama.bodies import AnswerBody, Message, Options
from outlast.protocols.ollama.catalog import can_think
from outlast.protocols.schemas import ChatBody
from outlast.protocols.service import Service

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}  # Ollama's, for a model that has none of its own
# The operator settles these when the server starts, or they tune what Outlast does not have.
_MEANINGLESS = frozenset(
    (
        *("num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv", "use_mmap", "use_mlock"),
        *("num_keep", "draft_num_predict", "penalize_newline", "logits_all", "vocab_only", "embedding_only"),
    )
)


def account_for_options(options: Options | None) -> None:
    """Refuses or logs each option that does not work."""
    extra = {name: value for name, value in ((options and options.model_extra) or {}).items() if value is not None}
    unused_fields.account_for_unused(extra)
    for name in extra.keys() - unused_fields.REFUSED.keys() - unused_fields.IGNORED:
        if name == "num_ctx":
            warn_once("The option num_ctx is ignored: a request may use all of the context that --max-model-len sets.")
        elif name in _MEANINGLESS:
            warn_ignored(f"The option {name}")
        else:  # its name is the client's text, and could fill the log
            warn_once("A request has an option that Ollama does not have either. Such options are ignored.")


def as_chat(service: Service, body: AnswerBody, messages: list[Message], **fields: Any) -> ChatBody:
    account_for_options(options := body.options or Options())
    if body.shift:
        checks.unsupported("shift", "context shifting. An answer ends where the context does")
    if (body.model_extra or {}).get("_debug_render_only"):
        checks.unsupported("_debug_render_only", "such mode. /tokenize shows a chat's prompt")
    if body.think and not can_think(service):
        raise InvalidInputError(f"The model `{service.names[0]}` does not support thinking.", "think")
    own = service.engine.settings.sampling_defaults
    given: dict[str, Any] = {name: value for name, value in _DEFAULTS.items() if name not in own}
    given |= {name: value for name in Options.model_fields if (value := getattr(options, name)) is not None}
    if (most := given.pop("num_predict", None)) is not None:
        given["n_predict"] = most if most > 0 else -1
    return ChatBody.model_construct(
        model=body.model,
        messages=list(map(_message, messages)),
        stream=body.stream is not False,
        json_schema={} if body.format == "json" else None if body.format == "" else body.format,
        reasoning_effort=body.think if isinstance(body.think, str) else None,
        chat_template_kwargs=None if body.think is None else {"enable_thinking": bool(body.think)},
        **given | fields,
    )


def logprobs_of(service: Service, body: AnswerBody) -> int | None:
    most = service.engine.settings.max_logprobs
    top = checks.integer("top_logprobs", body.top_logprobs or 0, *([0] if most == -1 else [0, most]))
    return top if body.logprobs else None


def _message(message: Message) -> dict[str, Any]:
    # An image is always its own bytes, so nothing is ever fetched.
    urls = (each if each.startswith("data:") else f"data:image;base64,{each}" for each in message.images or ())
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    return {
        "role": message.role.lower(),
        "content": [*parts, *([message.content] if message.content else ())],
        "reasoning": message.thinking or None,
        "tool_calls": list(map(_call, message.tool_calls or ())),
        "name": message.tool_name or None,
        "tool_call_id": message.tool_call_id or None,
    }


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = checks.mapping("tool_calls", call.get("function"))
    return {"id": call.get("id"), "function": {"name": function.get("name"), "arguments": function.get("arguments")}}


def prompt_room(service: Service) -> int:
    """The length to which a conversation that has outgrown the context is cut. The rest is for the answer."""
    return min(service.engine.model_config.max_model_len, service.engine.executor.cache_tokens) * 3 // 4
