"""Each format's grammar against its parser: whatever the grammar lets through reads as valid calls."""

import functools
import json
import random
from types import SimpleNamespace

import jsonschema
import llguidance
import numpy as np
import pytest

from outlast.frontend.replies import formats
from tests.frontend.replies.test_round_trip import PARSER_OF, TEMPLATES, TYPED
from tests.support.calls import expecting, read, streamed, template, written

EOS = 256
DSML = "\uff5cDSML\uff5c"
ODD = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 5, "maximum": 9}]},
        "word": {"enum": ["", "None", "it's", None]},
        "tag": {"const": "</parameter></arg_value></param>"},
        "text": {"type": ["string", "null"]},
        "sure": {"type": "boolean"},
    },
    "required": ["word"],
    "additionalProperties": False,
}
UNSPLIT = {"type": "object", "properties": {"a b": {"const": 1}}, "required": ["a b"], "additionalProperties": False}
SCHEMAS = {"odd": ODD, "odd.2": UNSPLIT, "clock": {"type": "object", "properties": {}, "additionalProperties": False}}
VARIANTS = [(parser, "") for parser in {form: name for name, form in formats.BY_NAME.items()}.values()]
VARIANTS += [("mistral", "[ARGS]"), ("gigachat3", "<|function_call|>")]


class Bytes:
    """A vocabulary of single bytes, an end token and some markers."""

    eos_token_id, bos_token_id = EOS, None

    def __init__(self, markers):
        self.markers = {marker: at for at, marker in enumerate(markers, EOS + 1)}
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<eos>", *map(str.encode, markers)]
        self.special_token_ids = list(range(EOS, len(self.tokens)))

    def __call__(self, text):
        return list(text)

    def encode(self, text):
        ids = []
        while text:
            marker = max(filter(text.startswith, self.markers), key=len, default=None)
            ids += [self.markers[marker]] if marker else text[0].encode()
            text = text[len(marker or text[0]) :]
        return ids


@functools.cache
def vocabulary(markers):
    tokens = Bytes(markers)
    return tokens, llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens), slices=[])


def matcher_for(expected, *, has_tokens=True):
    tokens, tokenizer = vocabulary(expected.call_format().markers if has_tokens else ())
    grammar = expected.grammar(SimpleNamespace(marker_id=tokens.markers.get), None)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return tokens, matcher


def accepts(expected, text):
    tokens, matcher = matcher_for(expected)
    return matcher.consume_tokens(tokens.encode(text)) and matcher.is_accepting()


def random_reply(tokens, matcher, draw):
    """Where any text is allowed, it writes what could mislead a parser, and soon a tag that may end the text."""
    fragments = ["null", "1", '"', "'", "\n", "\\", ")", "', text=", "<parameter=sure>", "</function></tool_call>"]
    fragments += ["</parameter>", "</arg_value>", "</param>", f"</{DSML}parameter>", '"', "'"] * 2
    ids = []
    while not matcher.is_stopped():
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        more = tokens.encode(draw.choice(fragments)) if len(allowed) > 90 else [int(draw.choice(allowed))]
        more = more[: matcher.validate_tokens(more)]
        assert matcher.consume_tokens(more), matcher.get_error()
        ids += more
    return b"".join(tokens.tokens[at] for at in ids if at != EOS).decode()


@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "text"])
@pytest.mark.parametrize(("parser", "source"), VARIANTS)
def test_a_random_model_makes_only_valid_forced_calls(parser, source, has_tokens):
    expected, draw = expecting(parser, schemas=SCHEMAS, choice="required", source=source), random.Random(0)
    tokens, matcher = matcher_for(expected, has_tokens=has_tokens)
    called = set()
    for _ in range(20):
        text = random_reply(tokens, matcher.deep_copy(), draw)
        blocks = streamed(expected, [text])
        assert {kind for kind, _, _ in blocks} == {"call"}, text
        for _, name, arguments in blocks:
            assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(json.loads(arguments)), text
            called.add(name)
    assert called == set(SCHEMAS)


# Gemma's grammar asks for JSON, and the templates of the others left out write ids, indents or unquoted strings.
AS_TRAINED = [names[0] for parser, names in TEMPLATES.items() if parser not in ("gemma4", "granite", "pythonic")]


@pytest.mark.parametrize("name", [*AS_TRAINED, "GLM-4.6", "Qwen3-Coder", "LFM2.5-VL", "GigaChat3-10B-A1.8B"])
def test_a_strict_tool_allows_text_and_the_valid_calls_that_its_template_writes(name):
    expected, arguments = expecting(PARSER_OF[name], source=template(name), strict=True), TYPED | {"to": "Ada"}
    text = written(name, [("ship", arguments)]).removesuffix("<|message_sep|>\n\n")
    text = text if "gpt-oss" in name or "GigaChat3-" in name else text.strip().replace("    ", "")
    assert accepts(expected, text), text
    assert read(expected, text) == [("ship", arguments)]
    assert accepts(expected, "No call.")
    assert not accepts(expected, text.replace("0.5", "heavy"))


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_xml", "<tool_call>\n<function=clock>\n<parameter=zone>\n1\n</parameter>\n</function>\n</tool_call>"),
        ("glm47", "<tool_call>clock<arg_key>zone</arg_key><arg_value>1</arg_value></tool_call>"),
        (
            "deepseek_v4",
            (
                '<#tool_calls>\n<#invoke name="clock">\n'
                + '<#parameter name="zone" string="false">1</#parameter>\n</#invoke>\n</#tool_calls>'
            ).replace("#", DSML),
        ),
        ("lfm2", "<|tool_call_start|>[clock(zone=1)]<|tool_call_end|>"),
        ("olmo3", "<function_calls>clock(zone=1)</function_calls>"),
    ],
)
def test_a_tool_that_is_not_strict_takes_any_arguments(parser, text):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "clock"}}]}}
    expected = expecting(parser, choice=choice)
    assert accepts(expected, text)
    assert read(expected, text) == [("clock", {"zone": 1})]
    assert not accepts(expected, text.replace("clock", "ship"))


def test_functionary_addresses_its_text_to_all():
    expected = expecting("functionary_v32", strict=True)
    texts = ("all\nSo", "all\nSo>>>clock\n{}", "clock\n{}", "So", "all\nSo>>>ship\n{}")
    assert [accepts(expected, text) for text in texts] == [True, True, True, False, False]


def test_a_call_that_the_grammar_took_for_text_is_text():
    expected, text = expecting("qwen3_xml", strict=True), "<function=ship><parameter=count>x</parameter></function>"
    assert accepts(expected, text)
    assert read(expected, text) == [text]
