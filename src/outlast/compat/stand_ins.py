"""Names that vLLM's clients import and that have no counterpart in Outlast's own interface."""

import uuid
from dataclasses import dataclass
from typing import Any

from outlast.common import checks
from outlast.inputs.model_files import Repository


@dataclass
class LoRARequest:
    """Programs import and build this whether or not they use adapters. Sending one is refused."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    lora_local_path: str | None = None

    def __post_init__(self) -> None:
        checks.integer("lora_int_id", self.lora_int_id, 1)


class _Refused:
    """Can be imported and built. A request that carries one is refused."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class PoolingParams(_Refused):
    pass


class StructuredOutputsParams(_Refused):
    pass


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

    folder = Repository(str(tokenizer_name), revision, download_dir, trust_remote_code).folder()
    return AutoTokenizer.from_pretrained(str(folder), trust_remote_code=trust_remote_code, **options)


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None = None, tools: Any = None, model_config: object = None
) -> str | None:
    if chat_template or not tokenizer.chat_template:
        return chat_template
    template: str = tokenizer.get_chat_template(tools=tools)
    return template
