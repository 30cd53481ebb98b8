"""What a published template writes for a call reads back as that call."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.frontend import thinking
from outlast.frontend.replies import formats
from tests.support.calls import expecting, read, template, written
from tests.support.published import llama_cpp_source, vllm_source

TEMPLATES = {
    "hermes": (
        *("Bielik-11B-v3.0-Instruct", "MiMo-VL", "Qwen-QwQ-32B", "Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B"),
        *("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"),
        *("Reka-Edge", "ibm-granite-granite-4.0", "ibm-granite-granite-4.1", "vllm hermes"),
    ),
    "qwen3_xml": ("Qwen3.5-4B", "Qwen3-Coder", "LFM3", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "StepFun3.5-Flash"),
    "glm47": (
        *("GLM-4.7-Flash", "GLM-4.6", "Spark2.5", "inclusionai-ling-3.0-flash"),
        *("poolside-Laguna-S-2.1", "poolside-Laguna-XS-2.1", "poolside-Laguna-XS.2"),
    ),
    "llama3_json": tuple(f"meta-llama-Llama-{size}-Instruct" for size in ("3.1-8B", "3.2-3B", "3.3-70B")),
    "mistral": (
        *("mistralai-Ministral-3-14B-Reasoning-2512", "unsloth-mistral-Devstral-Small-2507"),
        *("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407", "vllm mistral"),
    ),
    "gemma4": ("google-gemma-4-31B-it", "vllm gemma4"),
    "openai": ("openai-gpt-oss-120b", "llm-jp-llm-jp-4.1-8b-thinking"),
    "lfm2": ("LFM2.5-8B-A1B", "LFM2.5-VL"),
    "pythonic": ("vllm llama3.2_pythonic", "vllm toolace"),
    "granite": ("vllm granite",),
    "nemotron_json": ("NVIDIA-Nemotron-Nano-v2",),
    "deepseek_v3": ("vllm deepseekr1", "vllm deepseekv3", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"),
    "deepseek_v31": ("vllm deepseekv31", "deepseek-ai-DeepSeek-V3.1"),
    "deepseek_v32": ("deepseek-ai-DeepSeek-V3.2",),
    "deepseek_v4": ("deepseek-ai-DeepSeek-V4", "deepseek-ai-DeepSeek-V4-Flash-0731"),
    "gigachat3": ("GigaChat3.1-10B-A1.8B", "GigaChat3-10B-A1.8B"),
    "apriel": ("unsloth-Apriel-1.5", "Apriel-1.6-15b-Thinker-fixed"),
    "minicpm5": ("openbmb-MiniCPM5-1B",),
    "functionary_v31": ("meetkai-functionary-medium-v3.1",),
    "xlam": ("vllm xlam_qwen", "vllm xlam_llama"),
}
PARSER_OF = {name: parser for parser, names in TEMPLATES.items() for name in names}
ONE_CALL = ("llama3_json", "openai", "gigachat3")
# These write no call whose arguments are an object.
WRITE_NO_CALLS = {"LFM2-8B-A1B": "lfm2", "LFM2.5-Instruct": "lfm2", "ibm-granite-granite-3.3-2B-Instruct": "granite"}
WRITE_NO_CALLS |= dict.fromkeys(("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "llama-cpp-deepseek-r1"), "deepseek_v3")
WRITE_NO_CALLS |= {
    "fireworks-ai-llama-3-firefunction-v2": "functools",
    "meetkai-functionary-medium-v3.2": "functionary_v32",
}

TYPED = {"to": '"Ada"', "zip": "94107", "version": "3.10", "speed": "2", "count": 2, "weight": 0.5, "fragile": True}
NESTED = {"to": "true", "zip": None, "tags": ["a", "it's", '"]'], "place": {"street": "7", "floor": None}}
CODE = {"to": " if a < b:\n\tprint('é', f(x=\"}\"))\n", "zip": "", "version": '{"a": [1]}', "fragile": False}


def test_every_published_template_has_its_own_format_or_none():
    names = {path.stem for path in (llama_cpp_source() / "models" / "templates").glob("*.jinja")}
    detected = {name: parser for name in names if (parser := formats.own_name_for(template(name)))}
    assert detected == {name: parser for name, parser in (PARSER_OF | WRITE_NO_CALLS).items() if name in names}


@pytest.mark.parametrize("name", PARSER_OF)
def test_calls_read_back_with_no_flag(name):
    expected, parser = expecting(None, source=template(name)), PARSER_OF[name]
    assert parser in (expected.tool_parser, expected.second_parser)
    for arguments in (TYPED, NESTED, CODE):
        calls = [("ship", arguments), ("clock", {}), ("ship", {"to": "B"})][: 1 if parser in ONE_CALL else 3]
        if parser == "pythonic":  # these templates write no quotes around a string, so its own would pass for them
            calls[0] = "ship", arguments | {"to": "Ada King, London", "version": "3.10"}
        text = written(name, calls)
        assert read(expected, text, at_every_cut=name == TEMPLATES[parser][0] and arguments is NESTED) == calls, text


@pytest.mark.parametrize(
    "name",
    ["Qwen3.5-4B", "GLM-4.7-Flash", "openbmb-MiniCPM5-1B", "LFM2.5-8B-A1B", "vllm gemma4", "deepseek-ai-DeepSeek-V3.2"],
)
@settings(max_examples=60)
@given(st.lists(st.sampled_from([*"a1.,:=\"' \n<>{}[]()é", "true", "</parameter> a", "<parameter=x>", "</function>a"])))
def test_any_string_reads_back(name, pieces):
    text = "".join(pieces)
    if "LFM" in name:  # its template escapes nothing, so a quote before a bracket or a key ends the string
        text = text.replace("'", "'!")
    calls = [("ship", {"to": text, "count": 1})]
    assert read(expecting(None, source=template(name)), written(name, calls)) == calls


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("vllm functiongemma", {"to": "a, {b}\n", "zip": "94107"}), ("vllm gemma3_pythonic", {"to": "a", "count": 2})],
)
def test_templates_that_garble_other_arguments(name, arguments):
    """The first writes every value as a string, and the second no comma between arguments."""
    calls = [("ship", arguments), ("clock", {})]
    assert read(expecting(None, source=template(name)), written(name, calls)) == calls


def test_a_template_that_takes_arguments_as_text():
    name, calls = "meetkai-functionary-medium-v3.2", [("ship", CODE), ("clock", {})]
    expected, text = expecting(None, source=template(name)), written(name, [(n, json.dumps(a)) for n, a in calls])
    assert read(expected, text, at_every_cut=True) == calls
    assert read(expected, f"all\nTry\n>>> clock(){'>>>' + text}") == ["Try\n>>> clock()", *calls]


@pytest.mark.parametrize(
    ("source", "form"),
    [
        ("LFM2-8B-A1B", "<|tool_call_start|>[ship(to={}), clock()]<|tool_call_end|>"),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<tool_call>[{{"name": "ship", "arguments": {{"to": {}}}}}, {{"name": "clock"}}]',
        ),
        ("vllm phi4_mini", 'functools[{{"name": "ship", "arguments": {{"to": {}}}}}, {{"name": "clock"}}]'),
        (
            "tools <|tool|><|/tool|>",
            '<|tool_call|>[{{"name": "ship", "arguments": {{"to": {}}}}}, {{"name": "clock"}}]<|/tool_call|>',
        ),
        ("tools <functions> <function_calls>", "<function_calls>ship(to={})\nclock()</function_calls>"),
    ],
)
def test_formats_whose_templates_write_no_call_or_are_in_no_package(source, form):
    expected = expecting(None, source=source if source.startswith("tools") else template(source))
    text = form.format(json.dumps(CODE["to"]))
    assert read(expected, f"So.\n{text}") == ["So.", ("ship", {"to": CODE["to"]}), ("clock", {})]


@pytest.mark.parametrize(
    ("package", "names", "not_in_vllm"),
    [
        (
            "tool_parsers",
            formats.BY_NAME,
            {"apriel", "functionary_v31", "functionary_v32", "functools", "nemotron_json"},
        ),
        ("reasoning", thinking.PARSER_NAMES, set()),
    ],
)
def test_the_names_are_those_of_vllm(package, names, not_in_vllm):
    registry = (vllm_source() / "vllm" / package / "__init__.py").read_text()
    assert {name for name in names if f'"{name}": (' not in registry} == not_in_vllm
