"""Tools, and small chat templates that teach each format of calls."""

import contextlib
import os

from transformers import AutoTokenizer

from benchmarks.launch import launch
from tests.support import faults, puppet
from tests.support.checkpoints import byte_level_tokenizer, save_model

MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>")
HERMES = """\
{% for tool in tools or () %}{{ tool.function.name }} {{ tool.function.parameters | tojson }}
{% endfor %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning %}<think>
{{ m.reasoning }}
</think>

{% endif %}{{ m.content }}{% for call in m.tool_calls or () %}{% if m.content or not loop.first %}{{ '\\n' }}{% endif %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif opens_thinking %}<think>
{% endif %}{% endif %}"""


def _showing(example):
    return f"{{{{ (tools or ()) | length }}}} tools, as in {example}. {{{{ messages[-1].content }}}}"


TEMPLATES = {
    "hermes": HERMES,
    "qwen xml": _showing("<tool_call><function=f><parameter=p>"),
    "llama 3": _showing('<|start_header_id|>{"name": "f", "parameters": {}}'),
    "mistral": _showing("[TOOL_CALLS][]"),
    "new mistral": _showing("[TOOL_CALLS]f[ARGS]{}"),
    "no tools": "{{ messages[-1].content }}",
}
# Models whose tokenizers tell their way of reasoning: their markers, and a template.
DIALECTS = {
    "gemma 4": (
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        _showing("<|tool_call>call:f{}"),
    ),
    "harmony": (
        ("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"),
        "{% for tool in tools or () %}{{ 'functions.' + tool.function.description }}{% endfor %}"
        "{% for m in messages %}<|channel|>{{ m.thinking }}{{ m.content }}{% endfor %}<|start|>assistant",
    ),
}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Zürich", "007"]}, "days": {"$ref": "#/$defs/few"}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"few": {"type": "integer", "minimum": 1, "maximum": 9}},
}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
CLOCK = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"weather": WEATHER, "note": NOTE, "clock": CLOCK}


def tools(*names, **more):
    return [{"type": "function", "function": {"name": name, "parameters": SCHEMAS[name], **more}} for name in names]


def hermes_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def save_agent_model(folder, markers=MARKERS, template=HERMES, **shape):
    """Saves a model with markers as special tokens, which a reply's text leaves out unless a parser needs them."""
    save_model(folder, **shape)
    byte_level_tokenizer(markers, template).save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def serving_puppet(folder, *flags):
    """Yields a server, and the puppet that tells its model what to say."""
    actor = puppet.Puppet(folder / "script", AutoTokenizer.from_pretrained(folder))
    paths = [str(faults.INJECTION), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {puppet.VARIABLE: str(actor.script), "PYTHONPATH": os.pathsep.join(paths)}
    with launch(folder, *flags, "--enable-prompt-tokens-details", env=env) as server:
        yield server, actor
