import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.frontend.replies import formats
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.replies.tools import ToolUse
from outlast.frontend.thinking import GEMMA, HARMONY, THINK, Thinking
from tests.support.agents import DIALECTS, MARKERS, SCHEMAS, TEMPLATES, hermes_call, tools
from tests.support.calls import abilities_of, streamed

WEATHER, NOTE = {"city": "007", "days": 2}, {"text": 'a "}" </tool_call> \\ é\nb'}
W, N = (json.dumps(each, ensure_ascii=False) for each in (WEATHER, NOTE))
BOTH = [("weather", WEATHER), ("note", NOTE)]
XML_WEATHER = "<function=weather>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
XML_NOTE = f"<function=note>\n<parameter=text>\n{NOTE['text']}\n</parameter>\n</function>"
CASES = [
    ("hermes", f"Let me see.\n{hermes_call('weather', W)}\n{hermes_call('note', N)}", ["Let me see.", *BOTH]),
    ("hermes", f'<tool_call>{{"arguments": {W}, "name": "weather"}}', BOTH[:1]),
    ("hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(W)}}}</tool_call> Done', [BOTH[0], "Done"]),
    ("hermes", '<tool_call>{"name": "clock"}</tool_call>', [("clock", {})]),
    ("hermes", "<tool_call>no JSON</tool_call>", ["<tool_call>no JSON</tool_call>"]),
    ("hermes", " 1 < 2 and <tool_\n", [" 1 < 2 and <tool_\n"]),
    (
        "qwen xml",
        f"So\n\n<tool_call>\n{XML_WEATHER}\n</tool_call>\n<tool_call>\n{XML_NOTE}\n</tool_call>",
        ["So", *BOTH],
    ),
    ("qwen xml", "<tool_call><function=clock></function></tool_call>", [("clock", {})]),
    ("llama 3", f'{{"name": "weather", "parameters": {W}}}; {{"name": "note", "arguments": {N}}}', BOTH),
    ("llama 3", f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {W}}}', BOTH[:1]),
    ("llama 3", '{"name": "Ada", "age": 36}', ['{"name": "Ada", "age": 36}']),
    ("mistral", f'[TOOL_CALLS] [{{"name": "weather", "arguments": {W}}}, {{"name": "note", "arguments": {N}}}]', BOTH),
    ("new mistral", f"Well[TOOL_CALLS]weather[ARGS]{W}[TOOL_CALLS]note[CALL_ID]abc[ARGS]{N}", ["Well", *BOTH]),
    ("mistral", "[TOOL_CALLS] nothing [1]", ["[TOOL_CALLS] nothing [1]"]),
    (
        "gemma 4",
        f'So<|tool_call>call:weather{{city:<|"|>007<|"|>,days:2}}<tool_call|><|tool_call>call:note{N}<tool_call|>',
        ["So", *BOTH],
    ),
    (
        "gemma 4",
        '<|tool_call>call:a:b{x:[{<|"|>k<|"|>:None},[],true,-1.5], 1: <|"|>"}\n<|"|>}<tool_call|>',
        [("a:b", {"x": [{"k": None}, [], True, -1.5], "1": '"}\n'})],
    ),
    ("gemma 4", "<|tool_call>nothing", ["<|tool_call>nothing"]),
    (
        "harmony",
        "<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{W}",
        ["So", BOTH[0]],
    ),
    ("harmony", f" to=functions.note<|channel|>commentary json<|message|>{N}", BOTH[1:]),
    ("harmony", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>fin", ["Hm"]),
    ("harmony", " to be<|end|>", [" to be"]),
]
FRAGMENTS = [*MARKERS, *'{}[]":,;\\ \n<>a', '{"name": "note"', ', "arguments": ', W, N, XML_WEATHER, "<function=note>"]
FRAGMENTS += ["<parameter=text>", "</parameter>", "</function>", '<tool_call>{"name": "note", "arguments": {']
FRAGMENTS += [*DIALECTS["gemma 4"][0], *DIALECTS["harmony"][0], "<|tool_call>call:f{", " to=f", "analysis", "thought\n"]


def expectation(template, thinking=Thinking.OFF, parallel=True):
    use = ToolUse.of(tools(*SCHEMAS), "auto", parallel)
    text, tags = TEMPLATES.get(template) or DIALECTS[template][1], {"gemma 4": GEMMA, "harmony": HARMONY}
    return ReplyFormat.of(thinking, tags.get(template, THINK), use, text, abilities_of(text), None)


def meaning(reply):
    return [(block.name, json.loads(block.text)) if block.name else block.text for block in reply.blocks]


@pytest.mark.parametrize(("template", "text", "expected"), CASES, ids=range(len(CASES)))
def test_each_format_whole_and_cut_in_two_anywhere(template, text, expected):
    assert meaning(Reply.whole(expectation(template), text)) == expected
    whole = streamed(expectation(template), [text])
    assert streamed(expectation(template), list(text)) == whole
    assert all(streamed(expectation(template), [text[:at], text[at:]]) == whole for at in range(len(text) + 1))


@pytest.mark.parametrize("template", ["hermes", "qwen xml", "llama 3", "mistral", *DIALECTS])
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join), st.sampled_from(Thinking), st.data())
@pytest.mark.slow
def test_any_text_reads_alike_under_any_split(template, text, thinking, data):
    cuts, expected = sorted(data.draw(st.lists(st.integers(0, len(text))))), expectation(template, thinking)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert streamed(expected, pieces) == streamed(expected, list(text) or [""]) == streamed(expected, [text])


@pytest.mark.parametrize(
    ("template", "text", "so_far"),
    [
        ("hermes", '<tool_call>{"name": "note", "arguments": {"text": "Dear', '{"text": "Dear'),
        ("qwen xml", "<tool_call><function=note><parameter=text>\nDear", '{"text": "Dear'),
    ],
)
def test_arguments_come_as_they_are_written(template, text, so_far):
    assert "".join(event.text for event in Reply(expectation(template)).feed(text, last=False)) == so_far


@pytest.mark.parametrize("example", ["<tool_call>f<key>k</key></tool_call>", "<call><function=f><parameter=p>"])
def test_a_format_that_only_looks_like_ours_is_not_taken_for_it(example):
    assert formats.own_name_for("{{ tools }}" + example) is None


def test_one_call_only_if_parallel_calls_are_off():
    assert meaning(Reply.whole(expectation("hermes", parallel=False), CASES[0][1])) == CASES[0][2][:2]


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        (Thinking.OPTIONAL, "<think>\nHm.\n</think>\n\n Yes", "Hm.", " Yes"),
        (Thinking.OPTIONAL, " No <think>x</think>", "", " No <think>x</think>"),
        (Thinking.OPTIONAL, "<think>never closed", "never closed", ""),
        (Thinking.BEGUN, "Hm.</think>Yes", "Hm.", "Yes"),
        (Thinking.BEGUN, "<think>Hm.</think>Yes", "Hm.", "Yes"),
        (Thinking.OFF, "<think>x</think>{}", "", "<think>x</think>{}"),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    reply = Reply.whole(ReplyFormat(thinking), text)
    assert (reply.joined("reasoning"), reply.joined("text")) == (reasoning, content)
