"""A random model knows no format, so whatever is right in its answers is the grammar's doing."""

import asyncio
import json
import re

import jsonschema
import pydantic
import pytest
from tokenizers import normalizers

from outlast import LLM, EngineGenerateError, InvalidInputError, SamplingParams, StructuredOutputsParams, run_batch
from outlast.frontend.replies.reply import ReplyFormat
from outlast.frontend.replies.tools import ToolUse
from tests.support import answer, run_all
from tests.support.agents import WEATHER, hermes_call
from tests.support.checkpoints import BLOCK_BYTES, EOS, byte_level_tokenizer, save_model
from tests.support.jobs import read_rows, write_rows


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    legs: list[bool] = pydantic.Field(min_length=1, max_length=3)


def is_weather(text):
    return jsonschema.Draft202012Validator(WEATHER).is_valid(json.loads(text))


CHOICES = ["yes", "yes, but", 'a/"b"\n', "日本"]
CONSTRAINTS = {
    "schema": ({"json": WEATHER}, is_weather),
    "schema as text": ({"json": json.dumps(WEATHER)}, is_weather),
    "pydantic": ({"json": Pet, "disable_additional_properties": True}, Pet.model_validate_json),
    "compact": ({"json": WEATHER, "disable_any_whitespace": True}, re.compile(r"\S+").fullmatch),
    "regex": ({"regex": r"[0-9]{2}/[é-ë]{1,3}"}, re.compile(r"[0-9]{2}/[é-ë]{1,3}").fullmatch),
    "choice": ({"choice": CHOICES}, CHOICES.__contains__),
    "lark": ({"grammar": 'start: "(" start ")" | "x" | "y"'}, lambda text: text.count("(") == text.count(")")),
    "gbnf": ({"grammar": 'root ::= digit "+" digit\ndigit ::= [0-9]'}, re.compile(r"\d\+\d").fullmatch),
}


def constrained(constraint, **more):
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **{"max_tokens": 500} | more)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_every_answer_is_valid_and_a_free_neighbour_is_untouched(llm, name):
    (constraint, is_valid), free = CONSTRAINTS[name], SamplingParams(seed=1)
    params = [constrained(constraint, temperature=heat, n=8, seed=1) for heat in (0.5, 2)]
    *results, neighbour = llm.generate(["A"] * 3, [*params, free], use_tqdm=False)
    outputs = [output for result in results for output in result.outputs]
    assert [output.text for output in outputs if output.finish_reason != "stop" or not is_valid(output.text)] == []
    assert neighbour.outputs == llm.generate("A", free, use_tqdm=False)[0].outputs


def test_blank_space_is_bounded(llm):
    blanks = {llm.get_tokenizer().encode(each, add_special_tokens=False)[0]: 100 for each in " \n"}
    [result] = llm.generate("A", constrained({"json": WEATHER}, logit_bias=blanks, temperature=0), use_tqdm=False)
    assert is_weather(result.outputs[0].text)


def test_any_object(llm):
    closers = {llm.get_tokenizer().encode(each, add_special_tokens=False)[0]: 4 for each in '"}]'}
    [result] = llm.generate("A", constrained({"json_object": True}, logit_bias=closers, n=8, seed=0), use_tqdm=False)
    assert {type(json.loads(output.text)) for output in result.outputs} == {dict}


def test_a_complete_answer_ends_despite_min_tokens_and_ignore_eos(llm):
    [result] = llm.generate("A", constrained({"choice": ["a"]}, min_tokens=9, ignore_eos=True), use_tqdm=False)
    assert (result.outputs[0].text, result.outputs[0].token_ids[1:]) == ("a", [EOS])


def test_beams_keep_to_the_grammar(llm):
    params = constrained({"choice": CHOICES}, use_beam_search=True, n=3, temperature=0)
    texts = [output.text for output in llm.generate("A", params, use_tqdm=False)[0].outputs]
    assert len(texts) == 3
    assert set(texts) <= set(CHOICES)


def test_a_request_with_no_token_left_fails_alone(engine):
    stuck, other = run_all(
        engine, [("A", constrained({"regex": "a"}, allowed_token_ids=[EOS])), ("A", SamplingParams())]
    )
    assert isinstance(stuck, InvalidInputError)
    assert other.finished


TWINS = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}  # always a miss
PAIR = TWINS | {"prefixItems": [{"const": 0}]}  # never one


@pytest.mark.parametrize(
    "more", [{}, {"n": 3}, {"detokenize": False}, {"use_beam_search": True, "n": 2, "temperature": 0}], ids=str
)
def test_an_answer_that_misses_its_schema_fails_alone(llm, more):
    params = [constrained({"json": schema, "disable_any_whitespace": True}, **more) for schema in (TWINS, PAIR)]
    with pytest.raises(EngineGenerateError, match=r"does not match its schema.*uniqueItems") as caught:
        llm.generate(["A", "A"], params, use_tqdm=False)
    failed, valid = caught.value.outputs
    assert (failed, valid.outputs[0].finish_reason) == (None, "stop")


def test_an_answer_that_is_cut_short_is_not_validated(llm):
    results = llm.generate(
        ["A"] * 2, [constrained({"json": TWINS}, **cut) for cut in ({"max_tokens": 2}, {"stop": ","})]
    )
    assert [result.outputs[0].finish_reason for result in results] == ["length", "stop"]


def test_a_stream_reports_no_choice_as_finished_before_it_is_validated(llm):
    reasons = set()
    with pytest.raises(EngineGenerateError, match="uniqueItems"):
        reasons.update(
            each.finish_reason for out in llm.stream("A", constrained({"json": TWINS}, n=4)) for each in out.outputs
        )
    assert reasons <= {None}


def test_slow_validation_holds_up_no_other_request_and_can_be_aborted(engine):
    word, ended = "a" * 60 + "b", []
    slow = {"const": word, "not": {"pattern": r"^(?=a)(a|aa)+\1$"}}

    async def run(name, schema, then=None):
        try:
            async for output in engine.generate("A", constrained({"json": schema}), name):
                if then and output.outputs[0].text == json.dumps(word):  # all that is left is to validate it
                    then, _ = None, await then()
            ended.append((name, output.outputs[0].finish_reason))
        except EngineGenerateError as error:
            ended.append((name, str(error)))

    async def main():
        await asyncio.gather(run("warm", PAIR), run("up", PAIR))
        ended.clear()
        await run("slow", slow, lambda: run("other", PAIR))
        await run("dropped", slow, lambda: engine.abort("dropped"))

    asyncio.run(main())
    too_slow = "The answer could not be validated against its schema: it takes more than 0.4 s or 1 GiB."
    assert ended == [("other", "stop"), ("slow", too_slow), ("dropped", "abort")]


@pytest.mark.slow
def test_the_same_answers_after_preemption_and_a_killed_worker(engine, new_engine, faults):
    jobs = [([5 + at], constrained({"regex": r"([a-z] [0-9]{2};){12}"}, seed=at, n=2, logprobs=1)) for at in range(4)]
    faults.add("SIGKILL", position=20)
    cramped = new_engine(kv_cache_memory_bytes=8 * BLOCK_BYTES)
    assert list(map(answer, run_all(cramped, jobs))) == list(map(answer, run_all(engine, jobs)))
    assert cramped.stats().preemptions > 0
    assert cramped.stats().restarts["killed"] == 1


@pytest.mark.slow
def test_steps_that_overlap_see_every_token(tiny):
    with LLM(tiny, backend="torch") as llm:
        [result] = llm.generate("A", constrained({"json": WEATHER}, n=4, seed=0), use_tqdm=False)
    assert all(is_weather(output.text) for output in result.outputs)


@pytest.mark.slow
def test_a_model_with_more_rows_than_its_tokenizer(tmp_path):
    with LLM(save_model(tmp_path, vocab_size=600)) as llm:
        [result] = llm.generate("A", constrained({"regex": ".{20}"}, n=20, seed=0), use_tqdm=False)
    assert {len(output.text) for output in result.outputs} == {20}


@pytest.mark.slow
def test_a_batch_job_and_its_rows(tiny, tmp_path):
    rows = [{"prompt": "A"}, {"prompt": "B", "guided_choice": ["x"]}, {"prompt": "C", "guided_regex": "("}]
    rows.append({"prompt": "D", "guided_json": TWINS})
    source, out = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    with pytest.raises(InvalidInputError, match="structured_outputs cannot be enforced"):
        run_batch(source, out, model=tiny, structured_outputs={"regex": "("})
    run_batch(source, out, model=tiny, max_tokens=500, structured_outputs={"json": WEATHER})
    shared, own, bad, missed = read_rows(out)
    assert is_weather(shared["response"])
    assert own["response"] == "x"
    assert "cannot be enforced" in bad["error"]
    assert ("uniqueItems" in missed["error"], "response" in missed) == (True, False)


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """Its tokenizer has special tokens, markers that are not special, HTML as Gemma's has, and Qwen's normalizer."""
    folder, tokenizer = tmp_path_factory.mktemp("tagged"), byte_level_tokenizer(["<filename>", "[INST]"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<b>", "</b>"])
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    save_model(folder, vocab_size=600)
    tokenizer.save_pretrained(folder)
    with LLM(str(folder)) as llm:
        yield llm


@pytest.mark.parametrize("text", ["<filename>", "a [INST]</s>", "<think>a</think>", "<b>a</b>", "e\u0301 <b>"])
def test_a_grammar_whose_text_spells_an_added_token(tagged, text):
    cases = [
        ({"regex": f"{re.escape(text)}[a-z]{{3}}"}, lambda got: got[:-3] == text),
        ({"choice": [text, f"{text}<|im_end|>"]}, lambda got: got.removesuffix("<|im_end|>") == text),
        ({"json": {"const": {text: text}}}, lambda got: json.loads(got) == {text: text}),
        ({"json": {"enum": [f"a{text}", f"b{text}"]}}, lambda got: json.loads(got)[1:] == text),
        ({"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)} [0-9]"}, lambda got: got[:-1] == text),
    ]
    params = [constrained(constraint, n=4, seed=0) for constraint, _ in cases]
    for (_, is_valid), result in zip(cases, tagged.generate(["A"] * len(cases), params, use_tqdm=False), strict=True):
        assert [output.text for output in result.outputs if not is_valid(output.text)] == []


def test_a_structural_tag_has_its_markers_as_tokens_and_in_its_text(tagged):
    def generate(schema):
        tag = {"type": "tag", "begin": "[INST]f", "content": {"type": "json_schema", "json_schema": schema}}
        form = {"type": "triggered_tags", "triggers": ["[INST]"], "tags": [tag | {"end": "</tool_call>"}]}
        constraint = {"structural_tag": {"format": form | {"stop_after_first": True}}, "disable_any_whitespace": True}
        return tagged.generate("A", constrained(constraint, logit_bias={opener: 100}))[0].outputs[0]

    opener, closer = tagged.get_tokenizer().convert_tokens_to_ids(["[INST]", "</tool_call>"])
    output = generate(PAIR)
    assert (output.text, output.token_ids[0], output.token_ids[-2]) == ("[INST]f[0,1]</tool_call>", opener, closer)
    with pytest.raises(EngineGenerateError, match="uniqueItems"):
        generate(TWINS)


def test_a_string_may_hold_the_token_of_a_tag_and_no_control_token(tagged):
    bold, name, think = tagged.get_tokenizer().convert_tokens_to_ids(["<b>", "<filename>", "<think>"])
    constraint = {"json": {"type": "string", "maxLength": 12}}
    params = constrained(constraint, logit_bias={bold: 50, name: 100, think: 100}, temperature=0)
    assert tagged.generate("A", params, use_tqdm=False)[0].outputs[0].text == '"<b><b><b><b>"'


def test_a_call_has_its_markers_as_tokens_and_its_arguments_as_text(tagged):
    schema = {"type": "object", "properties": {"x": {"const": "<filename><tool_call><b>"}}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema | {"additionalProperties": False}}}
    expected = ReplyFormat(tool_use=ToolUse.of([tool], "required", False), tool_parser="hermes")
    grammar = expected.grammar(tagged._engine.tokenizer, None)
    [output] = tagged.generate("A", constrained({"grammar": grammar}), use_tqdm=False)[0].outputs
    assert output.text == hermes_call("f", '{"x": "<filename><tool_call><b>"}')
    markers = tagged.get_tokenizer().convert_tokens_to_ids(["<tool_call>", "</tool_call>"])
    assert [token_id for token_id in output.token_ids if token_id in markers] == markers
