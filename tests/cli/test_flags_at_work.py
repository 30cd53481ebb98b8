"""Flags of vLLM's that have a meaning here: each has its effect, or is refused."""

import inspect
import json
import logging
import subprocess
import sys

import httpx
import pytest
from PIL import Image

from outlast import LLM, EngineArgs, InvalidInputError, SamplingParams, StructuredOutputsParams
from outlast.api.resolving import settings
from outlast.common.logs import warn_once
from outlast.frontend.request import Prompt
from outlast.models.registry import describe
from tests.support import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def log(caplog, monkeypatch):
    warn_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("outlast"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("outlast"), "propagate", False)
    caplog.set_level(logging.INFO, "outlast")
    return caplog


@pytest.fixture(scope="module")
def configured(tiny):
    with LLM(
        tiny,
        default_chat_template_kwargs={"mood": "calm", "tone": "dry"},
        chat_template_content_format="openai",
        structured_outputs_config={"disable_any_whitespace": True, "backend": "xgrammar"},
        scheduling_policy="fcfs",
        enable_log_requests=True,
        max_log_len=5,
        attention_backend="FLASH_ATTN",
    ) as shared:
        yield shared


def test_template_defaults_and_content_format(configured):
    [result] = configured.chat(
        [{"role": "user", "content": "Hi"}],
        SamplingParams(max_tokens=1),
        chat_template="{{ mood }} {{ tone }} {{ messages[0].content[0].text }}",
        chat_template_kwargs={"tone": "warm"},
    )
    assert result.prompt == "calm warm Hi"


def test_structured_outputs_config_applies_to_every_schema(configured, llm):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 3, "maxItems": 3}
    [space] = llm.get_tokenizer().encode(" ", add_special_tokens=False)
    params = SamplingParams(max_tokens=99, logit_bias={space: 100}, structured_outputs=StructuredOutputsParams(schema))
    loose, compact = (each.generate("a", params)[0].outputs[0].text for each in (llm, configured))
    assert (" " in loose, " " in compact, len(json.loads(compact))) == (True, False, 3)


def test_fcfs_disregards_priority_and_the_log_is_cut(configured, llm, log):
    processors = llm._engine.processor, configured._engine.processor
    priorities = [
        each.prepare(Prompt("The river", priority=-3), SamplingParams()).sequence.priority for each in processors
    ]
    assert priorities == [-3, 0]
    assert "prompt: 'The r'," in log.text


def test_language_model_only_loads_no_vision_encoder_and_answers_alike(tiny_qwen_vl, seeing):
    chat, params = [{"role": "user", "content": "Hello"}], SamplingParams(temperature=0, max_tokens=8)
    with LLM(tiny_qwen_vl, language_model_only=True) as blind:
        assert describe(blind._engine.settings.worker.model)[1].tower is None
        assert blind.chat(chat, params)[0].outputs == seeing.chat(chat, params)[0].outputs
        with pytest.raises(InvalidInputError, match="allows 0"):
            blind.chat([{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (56, 56))}]}])


@pytest.mark.parametrize("given", [{"pipeline_parallel_size": 2}, {"data_parallel_size": 2}, {"cpu_offload_gb": 4}])
def test_some_mean_something_on_a_gpu_only(tiny, given, log):
    [name] = given
    assert name in inspect.signature(EngineArgs).parameters  # ms-swift passes only those
    with pytest.raises(InvalidInputError, match=f"{name}=.* is not supported"):
        settings.resolve(EngineArgs(tiny, **given), "cuda")
    for _ in range(2):
        settings.resolve(EngineArgs(tiny, **given), "native")
    assert log.text.count(f"{name} is ignored") == 1


@pytest.mark.parametrize(("name", "bits"), [("auto", 16), ("bfloat16", 16), ("int8", 8), ("fp8_e4m3", 8), ("nvfp4", 8)])
def test_the_kv_caches_type(tiny, name, bits, log):
    assert settings.resolve(EngineArgs(tiny, kv_cache_dtype=name), "native").worker.cache_bits == bits
    assert (f"kv_cache_dtype={name} runs as int{bits}" in log.text) == (name not in ("auto", "int8"))


@pytest.mark.parametrize(("name", "backend"), [("q8", "cuda"), ("q8", "native")])
def test_a_kv_cache_that_does_not_exist_is_refused(tiny, name, backend):
    with pytest.raises(InvalidInputError, match="kv_cache_dtype"):
        settings.resolve(EngineArgs(tiny, kv_cache_dtype=name), backend)


@pytest.mark.parametrize(
    "given",
    [
        {"tokenizer_mode": "mistral"},
        {"num_gpu_blocks_override": 10},
        {"scheduling_policy": "lifo"},
        {"structured_outputs_config": {"enable_in_reasoning": True}},
        {"structured_outputs_config": {"disable_any_whitespace": "False"}},
        {"structured_outputs_config": {"reasoning_parser": "unknown"}},
    ],
)
def test_refused_before_the_model_is_looked_for(given):
    with pytest.raises(InvalidInputError, match=r"is not supported|must be one of"):
        settings.resolve(EngineArgs("/no/model", **given), "native")


def test_the_lower_of_two_limits_holds(tiny):
    args = EngineArgs(tiny, max_num_seqs=8, max_num_active_seqs=4, max_num_scheduled_tokens=64)
    worker = settings.resolve(args, "native").worker
    assert (worker.max_sequences, worker.max_step_tokens) == (4, 64)


def test_a_unix_socket_and_paths_left_out_of_the_log(tiny, tmp_path):
    path = tmp_path / "s"
    flags = [f"--uds={path}", "--disable-access-log-for-endpoints=/health,/ping", "--no-enable-tokenizer-info-endpoint"]
    client = httpx.Client(transport=httpx.HTTPTransport(uds=str(path), retries=9), base_url="http://llm.example")
    with subprocess.Popen([sys.executable, "-m", "outlast", "serve", tiny, *flags], stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: b"Serving" in process.stderr.readline())
            assert [client.get(route).status_code for route in ("/health?x", "/tokenizer_info")] == [200, 404]
        finally:
            client.close()
            process.terminate()
        log = process.stderr.read()
    assert (b"/health" in log, b"/tokenizer_info" in log, path.exists()) == (False, True, False)
