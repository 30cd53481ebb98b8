"""A GGUF file through the public ways in, beside the folder that it was converted from."""

import json
import shutil

import pytest

from outlast import LLM, SamplingParams, StructuredOutputsParams
from outlast.api.args import EngineArgs
from outlast.cluster.plan import _for_replicas
from outlast.compat.stand_ins import get_tokenizer
from tests.support import converter, jobs

pytestmark = pytest.mark.slow
GREEDY, CHAT = SamplingParams(temperature=0, max_tokens=8), [{"role": "user", "content": "Say <|im_end|> 🦙"}]


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return converter.convert(tiny, tmp_path_factory.mktemp("alone") / "my model.gguf")


def tokens(results):
    return [(list(result.prompt_token_ids), list(result.outputs[0].token_ids)) for result in results]


def test_a_file_alone_answers_as_its_folder_does(file, llm, tmp_path):
    choice = SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(choice=["né", "yes"]))
    with LLM(shutil.copy(file, tmp_path), quantization="gguf", load_format="gguf") as ours:
        assert tokens(ours.generate("Once", GREEDY)) == tokens(llm.generate("Once", GREEDY))
        assert tokens(ours.chat(CHAT, GREEDY)) == tokens(llm.chat(CHAT, GREEDY))
        assert ours.generate("Once", choice)[0].outputs[0].text in ("né", "yes")
    assert [path.name for path in tmp_path.iterdir()] == ["my model.gguf"]


def test_another_tokenizer_stands_in_for_an_unknown_one(file, tiny, llm, tmp_path, caplog):
    unknown = converter.rewrite(file, tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "novel"})
    with pytest.raises(ValueError, match=r"'novel'.*--tokenizer"):
        LLM(unknown)
    with LLM(unknown, tokenizer=tiny, hf_config_path=tiny) as ours:
        assert tokens(ours.chat(CHAT, GREEDY)) == tokens(llm.chat(CHAT, GREEDY))
    assert "hf_config_path is ignored" in caplog.text


def test_clients_and_replicas_find_it(file, llm, tmp_path, monkeypatch):
    assert get_tokenizer(file).encode("Once upon") == llm.get_tokenizer().encode("Once upon")
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    args = _for_replicas(EngineArgs("models:Q8_0"), on_gpu=False)
    assert (args.model, args.served_model_name) == (f"{tmp_path}/models:Q8_0", "models:Q8_0")


def test_a_job_depends_on_the_file_and_not_on_its_neighbours(file, tmp_path):
    model, rows = shutil.copy(file, tmp_path), jobs.write_rows(tmp_path / "in.jsonl", [{"prompt": "Once"}])
    words = rows, "-o", tmp_path / "out", "--max-tokens=2", "--model"
    assert jobs.run(*words, model)[0] == 0
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_text(json.dumps({"of": "another model"}))
    assert jobs.run(*words, shutil.move(model, tmp_path / "renamed.gguf"))[0] == 0
    status, said = jobs.run(*words, converter.rewrite(file, model, metadata={"tokenizer.chat_template": "{{ 1 }}"}))
    assert (status, "the model has changed" in said) == (1, True)


def test_the_doctor_takes_it(file):
    status, said = jobs.run(file, command="doctor")
    assert (status, "Fits      yes" in said) == (0, True)
