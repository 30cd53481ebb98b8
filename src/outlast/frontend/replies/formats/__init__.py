"""Tool call formats, by the names that --tool-call-parser takes. Where vLLM has a name for one, it is that name."""

from outlast.frontend.chat.abilities import Abilities
from outlast.frontend.replies.formats import (
    deepseek,
    dsml,
    functionary,
    gemma4,
    harmony,
    json_calls,
    mistral,
    pythonic,
    xml_calls,
)
from outlast.frontend.replies.formats.base import Format

# In the order in which they are tried on a template, since some templates have the hints of a later format too.
_NAMES: dict[type[Format], tuple[str, ...]] = {
    harmony.Harmony: ("openai",),
    gemma4.Gemma4: ("gemma4",),
    gemma4.FunctionGemma: ("functiongemma",),
    xml_calls.QwenXml: ("qwen3_xml", "qwen3_coder", "qwen4", "granite_toolcall_parser"),
    xml_calls.Glm: ("glm47", "glm45"),
    xml_calls.MiniCpm: ("minicpm5",),
    xml_calls.Functionary31: ("functionary_v31",),
    functionary.Functionary32: ("functionary_v32",),
    json_calls.Apriel: ("apriel",),
    json_calls.Hermes: ("hermes", "qwen3_json", "granite4"),
    json_calls.Granite3: ("granite",),
    json_calls.Nemotron: ("nemotron_json",),
    json_calls.Functools: ("functools",),
    json_calls.Phi4Mini: ("phi4_mini_json",),
    json_calls.GigaChat: ("gigachat3",),
    json_calls.Xlam: ("xlam",),
    mistral.Mistral: ("mistral",),
    deepseek.DeepSeekV3: ("deepseek_v3",),
    deepseek.DeepSeekV31: ("deepseek_v31",),
    dsml.DeepSeekV32: ("deepseek_v32",),
    dsml.DeepSeekV4: ("deepseek_v4",),
    pythonic.Lfm2: ("lfm2",),
    pythonic.Olmo3: ("olmo3",),
    pythonic.Pythonic: ("pythonic",),
    json_calls.Llama3: ("llama3_json",),
}
BY_NAME = {name: form for form, names in _NAMES.items() for name in names}


def name_for(template: str, can: Abilities) -> str | None:
    """Returns the name of the format that a prompt from this chat template asks for."""
    return own_name_for(template) if can.tools else can.call_style


def second_name_for(template: str, can: Abilities, first: str) -> str | None:
    """Calls that a template cannot write are shown in `call_style`, so the model may answer in that or in its own."""
    names = () if can.calls else (can.call_style, own_name_for(template))
    return next((name for name in names if name and BY_NAME[name] is not BY_NAME[first]), None)


def own_name_for(template: str) -> str | None:
    """Returns the name of the format that a chat template shows, even if it never lists the tools."""
    found = (names[0] for form, names in _NAMES.items() if all(hint in template for hint in form.template_hints))
    return next(found, None)
