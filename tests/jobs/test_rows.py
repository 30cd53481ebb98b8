import asyncio
import base64
import dataclasses
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from outlast import EngineArgs, InvalidInputError, SamplingParams, run_batch
from outlast.jobs.job import run_job
from outlast.jobs.options import BatchOptions
from tests.support import vision
from tests.support.checkpoints import edit_tensors
from tests.support.jobs import read_rows, write_rows
from tests.support.web import serving

GREEDY = SamplingParams(temperature=0, max_tokens=6)


def user(content):
    return {"role": "user", "content": content}


def text_of(llm, messages, params=GREEDY):
    return llm.chat(messages, params, use_tqdm=False)[0].outputs[0].text


def test_each_row_keeps_its_columns_and_gets_its_answer_or_its_error(tiny, llm, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    rows = [
        {"id": "007", "prompt": "Hello", "response": "mine"},
        {"messages": [system, user("Hello"), {"role": "assistant", "content": "the label"}]},
        {"prompt": "Hello", "temperature": 1, "seed": 5, "n": 2, "max_tokens": 3},
        {"messages": json.dumps([user("An <image> tag is text")]), "images": []},
        '{"prompt": broken}',
        {"prompt": "word " * 3000},
        {"prompt": "Hello", "temperature": -1},
        {"prompt": "Hello", "images": ["a.png"]},
        {"prompt": 7},
        {"id": 1},
        {"prompt": "Hello", "logprobs": 2},
        {"prompt": "\ud83d"},
    ]
    causes = [
        "not valid JSON",
        "maximum context",
        "temperature",
        "text only",
        "string",
        "nothing in",
        "logprobs",
        "surrogate",
    ]

    async def from_a_notebook():
        return run_batch(write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out", tiny, temperature=0, max_tokens=6)

    summary, out = asyncio.run(from_a_notebook()), read_rows(tmp_path / "out")
    [hello] = llm.chat([user("Hello")], GREEDY, use_tqdm=False)
    added = {"outlast_response": hello.outputs[0].text, "finish_reason": "length", "completion_tokens": 6}
    assert out[0] == rows[0] | added | {"prompt_tokens": len(hello.prompt_token_ids)}
    assert out[1]["outlast_response"] == text_of(llm, [system, user("Hello")])
    [both] = llm.chat([user("Hello")], SamplingParams(seed=5, n=2, max_tokens=3), use_tqdm=False)
    assert out[2]["outlast_response"] == [each.text for each in both.outputs]
    assert out[3]["outlast_response"] == text_of(llm, [user("An <image> tag is text")])
    for number, cause, row, got in zip(range(5, 13), causes, rows[4:], out[4:], strict=True):
        error = got.pop("error")
        assert error.startswith(f"Line {number}: ")
        assert cause in error
        assert got == (row if isinstance(row, dict) else {})
    assert (summary.rows, summary.failed_rows, summary.first_error[:6]) == (12, 8, "Line 5")


def test_the_model_gets_every_column_of_the_prompt_or_the_row_fails(tiny, llm, tmp_path):
    alpaca = {"system": "Be brief.", "instruction": "Translate to French", "input": "Good morning", "output": "Bonjour"}
    rows = [alpaca, alpaca | {"image": "a.png"}, alpaca | {"system": None}]
    job, options = (
        (write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out", tiny),
        {"temperature": 0, "max_tokens": 6},
    )
    run_batch(*job, **options, system_prompt="Be kind.")
    whole, with_image, without_system = read_rows(tmp_path / "out")
    for row, system in ((whole, "Be brief."), (without_system, "Be kind.")):
        messages = [{"role": "system", "content": system}, user("Translate to French\nGood morning")]
        [direct] = llm.chat(messages, GREEDY, use_tqdm=False)
        assert (row["response"], row["prompt_tokens"]) == (direct.outputs[0].text, len(direct.prompt_token_ids))
    assert "text only, and the row has 'image'" in with_image["error"]

    run_batch(*job, **options, raw_prompts=True, ignore_columns=["image"], overwrite=True)
    *with_system, raw = read_rows(tmp_path / "out")
    assert all("system needs a chat template" in row["error"] for row in with_system)
    assert (
        raw["response"] == llm.generate("Translate to French\nGood morning", GREEDY, use_tqdm=False)[0].outputs[0].text
    )


def test_raw_prompts_from_another_column_with_sampling_columns_as_data(tiny, llm, tmp_path):
    (tmp_path / "in.csv").write_text("City;Temperature\nOslo;-4\n")
    options = {"prompt_column": "city", "raw_prompts": True, "row_sampling": False, "temperature": 0, "max_tokens": 6}
    run_batch(tmp_path / "in.csv", tmp_path / "out", tiny, **options)
    assert read_rows(tmp_path / "out")[0]["response"] == llm.generate("Oslo", GREEDY, use_tqdm=False)[0].outputs[0].text


def test_a_shared_system_prompt_is_computed_once_and_equal_rows_sample_differently(tiny, tmp_path):
    (tmp_path / "in.txt").write_text("Hello\n" * 40)
    summary = run_batch(tmp_path / "in.txt", tmp_path / "out", tiny, system_prompt="Be brief. " * 40, max_tokens=8)
    rows = read_rows(tmp_path / "out")
    assert (
        summary.prompt_tokens - summary.cached_tokens <= rows[0]["prompt_tokens"] + 16 * 39 < summary.prompt_tokens / 8
    )
    assert len({row["response"] for row in rows}) > 35


@pytest.mark.slow
def test_images_in_every_form_and_a_retry_of_the_missing_one(tiny_qwen_vl, seeing, tmp_path):
    red, blue = (vision.saved(vision.disc(colour)) for colour in ("red", "blue"))
    (tmp_path / "[1] red.png").write_bytes(red)

    def expected(*parts):
        return text_of(seeing, [user([{"image": part} if isinstance(part, bytes) else part for part in parts])])

    with serving(lambda request: (200, {}, blue)) as url:
        rows = [
            {"prompt": "What?", "images": "[1] red.png"},
            {"messages": [user("Is <image> like <image>?")], "images": [f"{url}/blue", {"path": "[1] red.png"}]},
            {"prompt": "And <image>?", "images": [vision.data_url(red), {"bytes": base64.b64encode(blue).decode()}]},
            {"messages": [user([{"type": "text", "text": "What?"}, {"type": "image"}])], "image": "[1] red.png"},
            {"prompt": "What?", "images": ["later.png"]},
            {"prompt": "<image><image>", "images": ["[1] red.png"]},
        ]
        job = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out", tiny_qwen_vl
        options = {"temperature": 0, "max_tokens": 6, "allow_private_media_urls": True}
        assert run_batch(*job, **options).failed_rows == 2
    assert "later.png' does not exist" in read_rows(tmp_path / "out")[4]["error"]
    (tmp_path / "later.png").write_bytes(blue)
    assert run_batch(*job, **options).computed_rows == 0
    summary = run_batch(*job, **options, retry_errors=True)
    assert (summary.computed_rows, summary.first_error) == (2, "Line 6: The row has 2 <image> tags and 1 images.")
    assert [row.get("response") for row in read_rows(tmp_path / "out")] == [
        expected(red, "What?"),
        expected("Is ", blue, " like ", red, "?"),
        expected(red, "And ", blue, "?"),
        expected("What?", red),
        expected(blue, "What?"),
        None,
    ]

    table = pa.Table.from_pylist(
        [{"messages": [user("<image>What?")], "images": [{"bytes": blue, "path": "gone.png"}]}]
    )
    pq.write_table(table, tmp_path / "in.parquet")
    run_batch(tmp_path / "in.parquet", tmp_path / "out", tiny_qwen_vl, **options, overwrite=True)
    assert read_rows(tmp_path / "out")[0]["response"] == expected(blue, "What?")


def test_another_job_is_refused_and_the_same_one_under_other_names_is_not(tiny, reference, tmp_path):
    source, output = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hello " * 20}]), tmp_path / "out"
    same = {"input_file": source, "output_file": output, "model": tiny, "max_tokens": 4, "max_model_len": 16}
    assert run_batch(**same).failed_rows == 1
    before, model = output.read_bytes(), shutil.copytree(tiny, tmp_path / "model")
    moved = {"model": model, "input_file": shutil.copy(source, tmp_path / "copy.json"), "max_num_seqs": 3}
    assert run_batch(**same | moved).computed_rows == 0

    later = dataclasses.make_dataclass("Later", [("mood", str, "calm")], bases=(EngineArgs,))
    with pytest.raises(InvalidInputError, match="job: --mood was unset and is now wild\\."):  # any new option counts
        run_job(source, output, later(tiny, "wild", max_model_len=16), BatchOptions(max_tokens=4))

    edit_tensors(model, {"model.norm.weight": reference.model.norm.weight.bfloat16() * 2})
    for change, cause in [
        ({"model": model}, "the model has changed"),
        ({"input_file": write_rows(tmp_path / "b.jsonl", [{"prompt": "Hullo " * 20}])}, "the input has changed"),
        ({"max_tokens": 5}, "--max-tokens was 4 and is now 5"),
        ({"temperature": 0}, "--temperature was unset and is now 0"),
        ({"reasoning_parser": "qwen3"}, "--reasoning-parser was unset and is now qwen3"),
        ({"ignore_columns": ["System"]}, "--ignore-columns"),
        ({"default_chat_template_kwargs": {"enable_thinking": False}}, "--default-chat-template-kwargs"),
        ({"structured_outputs_config": {"disable_any_whitespace": True}}, "--structured-outputs-config"),
        ({"override_generation_config": {"max_new_tokens": 2}}, "max-new-tokens was unset and is now 2"),
        ({"seed": 1}, "--seed"),
        ({"quantization": "int8"}, "--quantization"),
        ({"max_model_len": 512}, "--max-model-len"),
        ({"overwrite": True, "kv_cache_memory_bytes": 1}, "kv_cache_memory_bytes"),
        ({"overwrite": True, "top_p": 7}, "top_p"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            run_batch(**same | change)
        assert output.read_bytes() == before
    assert run_batch(**same | {"max_model_len": 512}, retry_errors=True).failed_rows == 0


def test_an_empty_input_gives_an_empty_output(tiny, tmp_path):
    assert run_batch(write_rows(tmp_path / "in.csv", [""]), tmp_path / "new" / "out", tiny).rows == 0
    assert (tmp_path / "new" / "out").read_bytes() == b""
