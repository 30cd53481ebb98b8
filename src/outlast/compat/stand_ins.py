"""Names that vLLM's clients import and that have no counterpart in Outlast's own interface."""

import uuid
from typing import Any, ClassVar, NoReturn

from outlast.common import checks
from outlast.frontend.hub.model_files import find_tokenizer
from outlast.frontend.hub.repository import Repository
from outlast.frontend.thinking import PARSER_NAMES
from outlast.frontend.tokenization.gguf_tokenizer import gguf_tokenizer
from outlast.models.loading.gguf.header import read_header


class ReasoningParserManager:
    """A stub that lists the parsers' names and refuses to build one. Without it ms-swift asks for a newer vLLM."""

    reasoning_parsers: ClassVar[dict[str, None]] = dict.fromkeys(PARSER_NAMES)

    @classmethod
    def get_reasoning_parser(cls, name: str) -> NoReturn:
        checks.unsupported("vllm.reasoning", "parser classes for callers. Its server separates the reasoning")


def random_uuid() -> str:
    return uuid.uuid4().hex


def get_tokenizer(
    tokenizer_name: str,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    **options: Any,
) -> Any:
    from transformers import AutoTokenizer

    path = find_tokenizer(Repository(str(tokenizer_name), revision, download_dir, trust_remote_code))
    if path.is_file():
        return gguf_tokenizer(read_header(path))
    return AutoTokenizer.from_pretrained(str(path), trust_remote_code=trust_remote_code, **options)


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None = None, tools: Any = None, model_config: object = None
) -> str | None:
    if chat_template or not tokenizer.chat_template:
        return chat_template
    template: str = tokenizer.get_chat_template(tools=tools)
    return template
