"""lm-eval scores a small task the same through Outlast as through transformers."""

import json
import subprocess
import sys

import pytest
import yaml

from benchmarks.launch import launch
from tests.support import PROSE, SMALL_REAL_MODEL

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

TASKS = {
    "next_word": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "finish": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [".", ","], "do_sample": False, "max_gen_toks": 8},
    },
}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm_eval")
    words = PROSE.split()
    rows = [{"text": " ".join(words[at : at + 20]), "choices": words[at + 20 : at + 23]} for at in range(0, 600, 30)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")}, "test_split": "train"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "doc_to_text": "text", **data, **task}))

    def run(model, arguments):
        command = [sys.executable, "-m", "outlast", "run", "lm_eval", "--model", model, "--model_args", arguments]
        command += ["--tasks", ",".join(TASKS), "--include_path", folder, "--device", "cpu"]
        subprocess.run([*command, "--output_path", folder / model, "--log_samples"], check=True)

        def samples(task):
            return map(json.loads, next((folder / model).rglob(f"samples_{task}*")).read_text().splitlines())

        choices = list(samples("next_word"))
        logprobs = [float(response[0]) for sample in choices for response in sample["filtered_resps"]]
        return (
            [sample["acc"] for sample in choices],
            [sample["filtered_resps"] for sample in samples("finish")],
            logprobs,
        )

    return run


def test_the_vllm_model_and_local_completions_agree_with_hf(evaluate):
    expected_scores, expected_texts, expected_logprobs = evaluate("hf", f"pretrained={SMALL_REAL_MODEL},dtype=float32")
    results = [evaluate("vllm", f"pretrained={SMALL_REAL_MODEL}")]
    with launch(SMALL_REAL_MODEL) as server:
        results.append(evaluate("local-completions", f"model={SMALL_REAL_MODEL},base_url={server.url}/v1/completions"))
    for scores, texts, logprobs in results:
        assert scores == expected_scores
        # One row has two best tokens that float32 tells apart by less than the 16-bit format's error.
        assert sum(text != expected for text, expected in zip(texts, expected_texts, strict=True)) <= 1
        assert logprobs == pytest.approx(expected_logprobs, abs=0.05)
