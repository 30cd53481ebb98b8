"""The ways in which models write tool calls."""

from outlast.inputs.history import knows_tools
from outlast.replies.formats.base import Format
from outlast.replies.formats.gemma4 import Gemma4
from outlast.replies.formats.harmony import Harmony
from outlast.replies.formats.hermes import Hermes
from outlast.replies.formats.llama3 import Llama3
from outlast.replies.formats.mistral import Mistral
from outlast.replies.formats.qwen_xml import QwenXml

BY_NAME: dict[str, type[Format]] = {
    "hermes": Hermes,
    "qwen3_json": Hermes,
    "qwen3_xml": QwenXml,
    "qwen3_coder": QwenXml,
    "llama3_json": Llama3,
    "mistral": Mistral,
    "gemma4": Gemma4,
    "openai": Harmony,
}


def of_template(template: str) -> type[Format] | None:
    if not knows_tools(template):
        return Hermes  # as `inputs.history` tells the model
    kinds = (Harmony, Gemma4, QwenXml, Hermes, Mistral, Llama3)
    return next((kind for kind in kinds if all(sign in template for sign in kind.signs)), None)
