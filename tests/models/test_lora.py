import contextlib
import copy
import os
import shutil
import signal
from pathlib import Path

import httpx
import openai
import pytest

from benchmarks.launch import launch
from outlast import LLM, LoRARequest, SamplingParams
from tests.models import test_families as families
from tests.support import answer, wait_until
from tests.support.adapters import save_adapter
from tests.support.checkpoints import reference_model, save_model
from tests.support.divergence import CHUNKED, PROMPT, SCORED, divergence_of
from tests.support.quantizers import SHAPE, as_gptq

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

KINDS = [
    {},
    {"r": 70, "use_rslora": True, "target_modules": ["v_proj", "up_proj", "lm_head", "embed_tokens"]},
    {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.down_proj": 9, "^model.layers.0.*o_proj": 7}},
]
GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("lora"), reference, seed, **kind) for seed, kind in enumerate(KINDS)]


@pytest.fixture(scope="module")
def requests(adapters):
    return [request for request, _ in adapters]


@pytest.fixture(scope="module")
def adapting(tiny):
    with LLM(tiny, enable_lora=True, max_lora_rank=70) as llm:
        yield llm


@pytest.mark.parametrize(("backend", "limit"), [("native", 3e-5), ("torch", 1e-9)])
def test_several_adapters_and_the_base_in_one_batch_match_peft(tiny, reference, adapters, backend, limit):
    requests, models = zip(*adapters, (None, reference), strict=True)
    with LLM(tiny, enable_lora=True, backend=backend, **CHUNKED) as llm:
        results = llm.generate([PROMPT[:45]] * 4, SCORED, lora_request=requests, use_tqdm=False)
    for result, request, model in zip(results, requests, models, strict=True):
        assert result.lora_request == request
        assert divergence_of(result, model) < limit
    assert min(divergence_of(result, reference) for result in results[:3]) > 1e-2


@pytest.mark.parametrize("base", ["gptq", "gpt2"])
def test_other_bases(tmp_path, base):
    if base == "gptq":
        model = as_gptq(save_model(tmp_path, **SHAPE), desc_act=True)
    else:
        model = reference_model(save_model(tmp_path, "gpt2", head_dim=..., num_key_value_heads=...))
    request, adapted = save_adapter(tmp_path / "lora", model)
    with LLM(tmp_path, enable_lora=True, **CHUNKED) as llm:
        assert divergence_of(llm.generate([PROMPT], SCORED, lora_request=request)[0], adapted) < 1e-3


EMBEDDINGS = {
    "qwen3": ["embed_tokens"],
    "gpt2": ["wte", "wpe"],
    "gemma4_text": ["embed_tokens", "embed_tokens_per_layer", "per_layer_model_projection"],
}


@pytest.mark.parametrize(
    ("variant", "backend", "limit"), [*((name, "native", 5e-5) for name in EMBEDDINGS), ("gemma4_text", "torch", 1e-9)]
)
def test_adapters_of_a_tied_embedding_and_of_its_head_match_peft(tmp_path, variant, backend, limit):
    base, own = reference_model(families.save(tmp_path, variant)), EMBEDDINGS[variant]
    kinds = [(own, False), (["lm_head"], False), ([*own, "lm_head"], False), (own, True)]
    adapters = [
        save_adapter(tmp_path / str(seed), base, seed, target_modules=modules, ensure_weight_tying=ties)
        for seed, (modules, ties) in enumerate(kinds)
    ]
    requests, models = zip(*adapters, (None, base), strict=True)
    with LLM(tmp_path, enable_lora=True, backend=backend, **CHUNKED) as llm:
        results = llm.generate([PROMPT[:45]] * 5, SCORED, lora_request=requests, use_tqdm=False)
    assert max(map(divergence_of, results, models)) < limit
    assert min(divergence_of(result, base) for result in results[:4]) > 1e-2


def test_an_adapter_that_brings_new_tokens_is_refused(adapting, reference, tmp_path):
    """PEFT would take the embedding that is saved with the adapter."""
    base = copy.deepcopy(reference)
    base.model.embed_tokens.weight[500] = base.model.embed_tokens.weight.mean(0)
    with pytest.raises(ValueError, match=r"has another model\.embed_tokens than the model, as at token 500"):
        adapting.generate("A", lora_request=save_adapter(tmp_path, base, target_modules=["embed_tokens"])[0])
    base.resize_token_embeddings(520)
    with pytest.raises(ValueError, match="was made for another model"):
        adapting.generate("A", lora_request=save_adapter(tmp_path, base, target_modules=["embed_tokens"])[0])


def test_the_same_bits_alone_with_one_slot_and_through_deaths(tiny, adapting, requests, faults):
    mixed = [*requests, None] * 2
    alone = [answer(adapting.generate([PROMPT[:70]], GREEDY, lora_request=each)[0]) for each in mixed]
    assert list(map(answer, adapting.generate([PROMPT[:70]] * 8, GREEDY, lora_request=mixed))) == alone
    faults.add("SIGKILL", position=85, times=3)
    with LLM(tiny, enable_lora=True, max_loras=1) as llm:
        assert list(map(answer, llm.generate([PROMPT[:70]] * 8, GREEDY, lora_request=mixed))) == alone
        assert llm.stats().restarts["killed"] == 3


def test_the_base_model_passes_a_request_that_waits_for_a_slot(tiny, requests):
    params = [SamplingParams(max_tokens=tokens, ignore_eos=True) for tokens in (300, 1, 1)]
    with LLM(tiny, enable_lora=True, max_loras=1) as llm:
        outputs = llm.stream(["A", "B", "C"], params, lora_request=[*requests[:2], None])
        assert [output.prompt for output in outputs if output.finished] == ["C", "A", "B"]


def test_the_prefix_cache_goes_by_an_adapters_files(adapting, requests, tmp_path):
    def run(request):
        [result] = adapting.generate([PROMPT[100:150]], GREEDY, lora_request=request)
        return result.num_cached_tokens, result.outputs[0].token_ids

    mine = LoRARequest(requests[0].lora_name, 1, shutil.copytree(requests[0].lora_path, tmp_path / "mine"))
    (_, plain), (first_hit, first), (second_hit, second) = run(None), run(mine), run(mine)
    assert (first_hit, second_hit, first) == (0, 48, second)
    shutil.copytree(requests[2].lora_path, mine.lora_path, dirs_exist_ok=True)  # trained further, under the same name
    assert run(mine) == (0, run(requests[2])[1])
    assert first != plain


def touch(folder, other):
    for path in Path(folder).iterdir():
        os.utime(path, (0, 0))


def replace_with_a_copy(folder, other):
    copied = shutil.copytree(folder, f"{folder}-copy", copy_function=shutil.copyfile)
    shutil.rmtree(folder)
    os.rename(copied, folder)


def train_further(folder, other):
    """In place, and with the size and the time that the file had."""
    path = Path(folder, "adapter_model.safetensors")
    stat = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


CHANGES = [
    (touch, None),
    (replace_with_a_copy, None),
    (train_further, "has changed since the request began"),
    (lambda folder, other: shutil.copytree(other, folder, dirs_exist_ok=True), "has changed since the request began"),
    (lambda folder, other: shutil.rmtree(folder), r"has no readable adapter_config\.json"),
]


@pytest.mark.parametrize(("change", "error"), CHANGES)
@pytest.mark.parametrize("reason", ["a death", pytest.param("its slot was taken", marks=pytest.mark.exhaustive)])
def test_an_adapter_that_is_read_again_is_the_same_or_fails_its_request_alone(
    tiny, adapting, requests, faults, tmp_path, change, error, reason
):
    mine = LoRARequest("mine", 1, shutil.copytree(requests[0].lora_path, tmp_path / "mine"))
    both = [mine, None if reason == "a death" else requests[2]]
    expected = list(map(answer, adapting.generate(["A", "B"], GREEDY, lora_request=both)))
    faults.add("hang", position=10)
    with LLM(tiny, enable_lora=True, max_loras=1) as llm:
        if reason == "a death":
            outputs = llm.stream(["A", "B"], GREEDY, lora_request=both)
        else:  # it is loaded, loses its slot, and waits for it
            llm.generate("A", SamplingParams(max_tokens=1), lora_request=mine)
            faults.clear()
            faults.add("dawdle", times=10**6)
            outputs = llm.stream(["B", "A"], GREEDY, lora_request=both[::-1])
        next(output for output in outputs if len(output.outputs[0].token_ids) > 5)
        change(mine.lora_path, requests[1].lora_path)
        if reason == "a death":
            wait_until(lambda: faults.fired)
            os.kill(llm.stats().worker_pid, signal.SIGKILL)
        else:
            faults.clear()
        last = {}
        with pytest.raises(ValueError, match=error) if error else contextlib.nullcontext():
            last.update((output.prompt, output) for output in outputs)
    assert answer(last["B"]) == expected[1]
    assert error or answer(last["A"]) == expected[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "uses use_dora"),
        ({"modules_to_save": ["lm_head"]}, "uses modules_to_save"),
        ({"init_lora_weights": "pissa"}, "uses init_lora_weights=pissa"),
        ({"r": 71}, "has rank 71: raise max_lora_rank"),
    ],
)
def test_what_is_more_than_a_low_rank_sum_is_refused(adapting, reference, tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        adapting.generate("A", lora_request=save_adapter(tmp_path, reference, **settings)[0])


def test_other_refusals(adapting, llm, requests, tmp_path):
    with pytest.raises(ValueError, match="enable_lora=True"):
        llm.generate("A", lora_request=requests[0])
    request, _ = save_adapter(tmp_path / "lora", reference_model(save_model(tmp_path, hidden_size=48)))
    with pytest.raises(ValueError, match="was made for another model"):
        adapting.generate("A", lora_request=request)
    Path(request.lora_path, "adapter_model.safetensors").rename(tmp_path / "lora/adapter_model.bin")
    with pytest.raises(ValueError, match="safe_serialization=True"):
        adapting.generate("A", lora_request=request)


def test_the_server_serves_adapters_as_models(tiny, adapting, requests):
    modules = [f"one={requests[0].lora_path}", f'{{"name": "two", "path": "{requests[1].lora_path}"}}']
    env = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with (
        launch(tiny, "--lora-modules", *modules, env=env) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client,
    ):
        third = {"lora_name": "three", "lora_path": requests[2].lora_path}
        assert [httpx.post(f"{server.url}/v1/load_lora_adapter", json=third).status_code for _ in "ab"] == [200, 400]
        assert [(model.id, model.parent) for model in client.models.list()][:2] == [(tiny, None), ("one", tiny)]
        messages = [{"role": "user", "content": "Hello"}]
        for name, request in zip(["one", "two", "three", tiny], [*requests, None], strict=True):
            reply = client.chat.completions.create(model=name, messages=messages, temperature=0, max_tokens=9)
            [expected] = adapting.chat(messages, SamplingParams(temperature=0, max_tokens=9), lora_request=request)
            assert (reply.model, reply.choices[0].message.content) == (name, expected.outputs[0].text)
        assert [httpx.post(f"{server.url}/v1/unload_lora_adapter", json=third).status_code for _ in "ab"] == [200, 404]
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="three", messages=messages)


def test_clients_cannot_load_adapters_by_default(server, requests):
    reply = httpx.post(
        f"{server.url}/v1/load_lora_adapter", json={"lora_name": "a", "lora_path": requests[0].lora_path}
    )
    assert (reply.status_code, "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in reply.text) == (400, True)
