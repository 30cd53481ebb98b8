"""Multi-token prediction layers, against transformers' own."""

import json
import mmap
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from outlast import LLM, EngineArgs
from outlast.api.resolving import settings
from outlast.common.ipc.messages import Add
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.common.machine import memory_file
from outlast.worker import startup
from outlast.worker.execution.sampling import SequenceState
from outlast.worker.speculation.draft import Draft
from outlast.worker.stepper import Stepper
from tests.models import layer_kinds
from tests.models.test_families import save
from tests.speculation.test_same_answers import REPETITIVE, VARIED, answers
from tests.support import PROSE
from tests.support.checkpoints import edit_config, edit_tensors, reference_model
from tests.support.divergence import PROMPT

pytestmark = pytest.mark.slow

QWEN = ("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc")
DEEPSEEK = ("", ".enorm", ".hnorm", ".shared_head.norm", ".eh_proj")
SOME_LAYERS = ["qwen3_5_text", "glm4_moe_lite"]
MORE_LAYERS = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("qwen3_next", "deepseek_v3")]


def save_with_predictor(folder, variant):
    """transformers saves no such layer, so it is made of a shuffled copy of the model's layer 1."""
    is_qwen = variant.startswith("qwen")
    if is_qwen:
        save(folder, variant, layer_types=["linear_attention", "full_attention"], num_hidden_layers=2)
    else:  # every expert is chosen, since a near tie may fall either way
        layer_kinds.save(folder, variant, n_routed_experts=4, num_experts_per_tok=4, n_group=1, topk_group=1)
    tensors, config = safetensors.torch.load_file(Path(folder, "model.safetensors")), read_config(folder)
    layer, *norms, projection = QWEN if is_qwen else (f"model.layers.2{end}" for end in DEEPSEEK)
    size, first = config["hidden_size"], "model.layers.1"
    torch.manual_seed(1)
    added = {layer + name.removeprefix(first): each.flip(0) for name, each in tensors.items() if name.startswith(first)}
    added |= {f"{norm}.weight": 0.2 * torch.randn(size) + (not is_qwen) for norm in norms}
    edit_tensors(folder, added | {f"{projection}.weight": 0.1 * torch.randn(size, 2 * size)})
    edit_config(folder, **{"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1})
    return str(folder)


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def reference_logits(folder, token_ids, known):
    """The logits for each token after the first `known`, as the layer goes on from its own hidden states."""
    from transformers.modeling_layers import MtpModel

    model = reference_model(folder)
    config = model.config
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = 1, ["full_attention"], ["sparse"]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{config.num_hidden_layers}\."]
    predictor, ids, logits = MtpModel.from_pretrained(model).requires_grad_(False), torch.tensor([token_ids]), []
    states = model.model(ids[:, : known - 1]).last_hidden_state
    for end in range(known, len(token_ids)):
        last = predictor.forward_layer(0, states, torch.arange(1, end)[None], None, input_ids=ids[:, 1:end])[:, -1:]
        states = torch.cat([states, last], 1)
        logits.append(model.lm_head(last)[0, 0].numpy())
    return np.array(logits)


@pytest.mark.parametrize("variant", SOME_LAYERS + MORE_LAYERS)
@pytest.mark.parametrize(("backend", "limit"), [("torch", 1e-4), ("native", 0.05)])
def test_its_logits_match_transformers(tmp_path, variant, backend, limit):
    """After a chunked prefill and some steps with rejected drafts, and for guesses that cross into a new block."""
    folder, steps = save_with_predictor(tmp_path, variant), []
    args = EngineArgs(folder, backend=backend, speculation=True, num_threads=1, max_num_batched_tokens=37)
    files, progress = map(memory_file, ("weights", "cache")), ProgressPage(mmap.mmap(-1, 64))
    scheduler, runner, speculator, _ = startup.build(
        settings.resolve(args).worker, progress, *files, lambda share: None
    )
    stepper = Stepper(
        scheduler, runner, overlaps=False, set_spans=lambda spans: None, send=steps.append, speculator=speculator
    )
    speculator._policy.least_chance, speculator._policy.is_pass_worthwhile = lambda _: 0.02, lambda _, each: any(each)
    scheduler.apply_commands([Add(1, PROMPT[:85], SequenceParams(prompt_length=85, max_length=200))])
    while not scheduler.running or len(scheduler.running[0].token_ids) < 94:
        stepper.step()
    assert any(drafted > accepted for step in steps for drafted, accepted in step.load.drafts)

    [sequence], layer, got = scheduler.running, speculator._model, []
    state = SequenceState(1, sequence.params, sequence.token_ids[:])
    draft = Draft(sequence, state, len(state.token_ids), room=9, rows=9)
    for _ in range(5):
        [guess] = layer.guess([draft])
        state.token_ids.append(guess.token_id)
        got.append(runner.backend.encoder_ops().values(layer.guessing.head.output)[0])
    expected = reference_logits(folder, state.token_ids.tolist(), draft.known)
    assert abs(np.array(got) - expected).max() < limit < expected.std()


@pytest.mark.parametrize("variant", SOME_LAYERS)
def test_it_is_used_by_default_and_changes_no_answer_through_deaths(tmp_path, eager, variant):
    folder, params = save_with_predictor(tmp_path / "model", variant), [*VARIED, REPETITIVE[1]]
    with LLM(folder, speculation=False) as plain, LLM(folder, max_num_batched_tokens=100) as llm:
        expected, length = answers(plain, params, PROSE[:600]), len(llm.get_tokenizer().encode(PROSE[:600]))
        eager.add("SIGKILL", position=length + 40)
        assert answers(llm, params, PROSE[:600]) == expected
        stats = llm.stats()
    assert (eager.fired, stats.drafted_tokens > stats.generated_tokens) == (1, True)
    assert stats.computed_prompt_tokens < 2 * length, "the KV cache did not outlive the worker"


def test_it_is_left_out_if_it_is_not_wanted_or_is_damaged(tmp_path):
    def is_used(**args):
        return settings.resolve(EngineArgs(folder, **args)).worker.model.uses_predictor

    folder = save_with_predictor(tmp_path, "qwen3_5_text")
    unwanted = {"speculation": False}, {"spec_method": "ngram"}, {"draft_model": folder}, {"backend": "torch"}
    assert [is_used(**args) for args in ({}, {"spec_method": "mtp"}, *unwanted)] == [True] * 2 + [False] * 4
    edit_tensors(folder, {"mtp.layers.0.mlp.up_proj.weight": None})
    assert not is_used()
