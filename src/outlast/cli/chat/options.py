"""The chat's own options, beside the engine's. Each field is also a flag."""

from dataclasses import dataclass

from outlast.api.options import count, nonblank, option
from outlast.common.errors import InvalidInputError

# The engine's arguments that a request to a server can carry.
REMOTE_ENGINE_ARGS = ("model", "seed", "default_chat_template_kwargs")


@dataclass
class ChatOptions:
    url: str | None = option(None, nonblank, "Chat with a running server, such as localhost:8000, and load no model.")
    api_key: str | None = option(None, nonblank, "That server's key. Default: VLLM_API_KEY.")
    system_prompt: str | None = option(None, str, "Opens the conversation.")
    temperature: float | None = option(None, float, "0 is greedy. Default: the server's, the model's, or else 0.6.")
    max_tokens: int | None = option(None, count, "The longest answer. Default: to the end of the context.")
    history: bool = option(True, bool, "Keep what you type for the Up key, across launches. Default: on.")

    def __post_init__(self) -> None:
        if self.api_key and not self.url:
            raise InvalidInputError("--api-key needs --url.", "api_key")
