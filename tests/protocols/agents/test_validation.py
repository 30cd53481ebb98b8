"""What a grammar cannot hold is validated on every route, and one odd tool does not block the others."""

import json

import anthropic
import openai
import pytest

from outlast import LLM, SamplingParams, run_batch
from outlast.frontend.chat.template import Chat
from outlast.frontend.replies.tools import ToolUse
from tests.support.agents import NOTE, TEMPLATES, hermes_call, tools
from tests.support.jobs import read_rows, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # the client, of completions

TAGS = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}, "required": ["tags"]}
VALID, REPEATED = '{"tags": [1, 2]}', '{"tags": [1, 1]}'
QUESTION = [{"role": "user", "content": "Tags?"}]
ASK = {"model": "m", "messages": QUESTION}
MISS = "at tags, .*uniqueItems"


def function(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


@pytest.fixture(params=["completions", "chat", "chat call", "responses", "responses call", "messages", "messages call"])
def route(request, client, messages_client):
    """A function that makes one request, and the reply to script around a JSON value."""
    form = {"name": "tags", "schema": TAGS}
    create, fields = {
        "completions": (
            client.completions.create,
            {"prompt": "A", "max_tokens": 99, "extra_body": {"guided_json": TAGS}},
        ),
        "chat": (
            client.chat.completions.create,
            ASK | {"response_format": {"type": "json_schema", "json_schema": form}},
        ),
        "chat call": (client.chat.completions.create, ASK | {"tools": [function("tag", TAGS, strict=True)]}),
        "responses": (client.responses.create, {"input": "A", "text": {"format": {"type": "json_schema", **form}}}),
        "responses call": (
            client.responses.create,
            {"input": "A", "tools": [{"type": "function", "name": "tag", "parameters": TAGS, "strict": True}]},
        ),
        "messages": (
            messages_client.messages.create,
            ASK | {"max_tokens": 200, "output_config": {"format": {"type": "json_schema", "schema": TAGS}}},
        ),
        "messages call": (
            messages_client.messages.create,
            ASK | {"max_tokens": 200, "tools": [{"name": "tag", "input_schema": TAGS}], "tool_choice": {"type": "any"}},
        ),
    }[request.param]
    thought = "" if request.param == "completions" else "<think>\nHm.\n</think>\n\n"
    return (
        lambda **more: create(**{"model": "m"} | fields | more),
        lambda value: thought + (hermes_call("tag", value) if "call" in request.param else value),
    )


def test_a_miss_is_an_error(route, say):
    create, reply = route
    say(reply(VALID), reply(REPEATED))
    assert "tags" in create().model_dump_json()
    with pytest.raises((openai.InternalServerError, anthropic.InternalServerError), match=MISS):
        create()


def test_a_miss_ends_a_stream_with_an_error_and_no_finish(route, say):
    def streamed():
        text = create(stream=True).response.read().decode()
        return any(end in text for end in ends), "(uniqueItems)" in text

    ends = ('"finish_reason":"', '"stop_reason":"', '"response.completed"')
    create, reply = route
    say(reply(VALID), reply(REPEATED))
    assert [streamed(), streamed()] == [(True, False), (False, True)]


def test_a_miss_fails_its_line_of_a_batch_file(tiny, tmp_path):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    bodies = [
        {"prompt": "A", "max_tokens": 200, "guided_json": twins | {"uniqueItems": each}} for each in (False, True)
    ]
    rows = [
        {"custom_id": str(at), "method": "POST", "url": "/v1/completions", "body": b} for at, b in enumerate(bodies)
    ]
    run_batch(write_rows(tmp_path / "in.jsonl", rows), out := tmp_path / "out.jsonl", model=tiny)
    valid, missed = read_rows(out)
    assert json.loads(valid["response"]["body"]["choices"][0]["text"]) == [1, 1]
    assert (missed["response"]["status_code"], "uniqueItems" in str(missed)) == (500, True)


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"properties": {"size": {"$ref": "other.json"}}}, "at size, .*other.json"), ({"type": "array"}, "of an object")],
)
def test_an_odd_tool_fails_only_where_it_is_called(client, say, parameters, cause):
    odd, named = function("odd", parameters, strict=True), f"tool \\W+odd\\W+ cannot be enforced: .*{cause}"
    both = ASK | {"tools": [odd, *tools("clock")]}
    for choice in ("auto", "required"):
        say(hermes_call("clock", "{}"), hermes_call("odd", "{}"))
        [call] = client.chat.completions.create(**both, tool_choice=choice).choices[0].message.tool_calls
        assert call.function.name == "clock"
        with pytest.raises(openai.InternalServerError, match=named):
            client.chat.completions.create(**both, tool_choice=choice)
    for fields in (both | {"tool_choice": {"type": "function", "function": {"name": "odd"}}}, ASK | {"tools": [odd]}):
        with pytest.raises(openai.BadRequestError, match=named):
            client.chat.completions.create(**fields)


def test_a_call_is_not_validated_as_an_answer_nor_a_free_one_at_all(client, say):
    say(hermes_call("tag", REPEATED))
    reply = client.chat.completions.create(**ASK, tools=[function("tag", TAGS)], extra_body={"guided_json": TAGS})
    assert reply.choices[0].message.tool_calls[0].function.arguments == REPEATED


def test_a_structural_tag_as_a_response_format(client, say):
    form = {"type": "structural_tag", "structures": [{"begin": "<f=tag>", "schema": TAGS, "end": "</f>"}]}
    fields = ASK | {"extra_body": {"response_format": form | {"triggers": ["<f="]}}}
    say(f"So <f=tag>{VALID}</f>.", f"<f=tag>{REPEATED}</f>", "<f=other>")
    assert client.chat.completions.create(**fields).choices[0].message.content == f"So <f=tag>{VALID}</f>."
    with pytest.raises(openai.InternalServerError, match=MISS):
        client.chat.completions.create(**fields)
    with pytest.raises(openai.BadRequestError, match="token"):  # the grammar has none that the script wants
        client.chat.completions.create(**fields)


def test_structured_outputs_config_applies_to_arguments(llm, tiny):
    def arguments(model):
        listed = [function("note", NOTE | {"properties": {"text": {"const": "a"}}})]
        chat = Chat(messages=QUESTION, tools=listed, parses_reply=True, tool_use=ToolUse.of(listed, "required", False))
        comma = model.get_tokenizer().encode(",", add_special_tokens=False)[0]
        request = model._engine.processor.prepare(chat, SamplingParams())
        grammar = json.loads(request.sequence.grammar)["grammars"][0]["lark_grammar"]
        params = SamplingParams(structured_outputs={"grammar": grammar}, logit_bias={comma: 100}, max_tokens=90, seed=0)
        return model.generate("A", params)[0].outputs[0].text.partition('"arguments": ')[2]

    config = {"disable_additional_properties": True, "disable_any_whitespace": True}
    with LLM(tiny, structured_outputs_config=config) as closed:
        assert arguments(closed).startswith('{"text": "a"}')
    assert arguments(llm).startswith('{"text": "a", "')


@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
@pytest.mark.parametrize("kind", ["json", "choice", "call", "strict call", "unmarked call"])
def test_a_grammar_takes_each_familys_gap_after_reasoning(client, say, gap, kind):
    strict = {"tools": [function("tag", TAGS, strict=True)]}
    answer, fields = {
        "json": (VALID, {"guided_json": TAGS}),
        "choice": (VALID, {"guided_choice": [VALID, REPEATED]}),
        "call": (hermes_call("tag", VALID), strict | {"tool_choice": "required"}),
        "strict call": (hermes_call("tag", VALID), strict),
        "unmarked call": (
            f'{{"name": "tag", "parameters": {VALID}}}',
            strict | {"chat_template": TEMPLATES["llama 3"] + "<think>\n"},
        ),
    }[kind]
    say(f"{'' if kind == 'unmarked call' else '<think>'}Hm.</think>{gap}{answer}")
    choice = client.chat.completions.create(**ASK, extra_body=fields).choices[0]
    assert (choice.message.content or choice.message.tool_calls[0].function.arguments) == VALID


@pytest.mark.parametrize("constraint", [{"regex": "\na"}, {"choice": ["\na"]}, {"grammar": 'start: "\\na"'}])
def test_an_answers_own_line_break_is_not_taken_for_the_gap(client, say, constraint):
    say("<think>Hm.</think>\n\n\na", "<think>Hm.</think>\na")
    request = ASK | {"extra_body": {"structured_outputs": constraint}}
    assert client.chat.completions.create(**request).choices[0].message.content == "\na"
    with pytest.raises(openai.BadRequestError, match="No token is left"):  # the grammar forbids the script
        client.chat.completions.create(**request)
