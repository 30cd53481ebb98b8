"""Tool call formats, by the names that --tool-call-parser takes."""

from outlast.frontend.chat.abilities import knows_tools
from outlast.frontend.replies.formats.base import Format
from outlast.frontend.replies.formats.gemma4 import Gemma4
from outlast.frontend.replies.formats.harmony import Harmony
from outlast.frontend.replies.formats.hermes import Hermes
from outlast.frontend.replies.formats.llama3 import Llama3
from outlast.frontend.replies.formats.mistral import Mistral
from outlast.frontend.replies.formats.qwen_xml import QwenXml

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


def name_for(template: str) -> str | None:
    """Detects the name of the tool call format that a chat template uses."""
    if not knows_tools(template):
        return "hermes"  # which `chat/history.py` then explains in the prompt
    names = ("openai", "gemma4", "qwen3_xml", "hermes", "mistral", "llama3_json")
    return next((name for name in names if all(hint in template for hint in BY_NAME[name].template_hints)), None)
