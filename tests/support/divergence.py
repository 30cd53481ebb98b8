"""How far an engine's logprobs are from transformers' in float32."""

import mmap
import tempfile

import numpy as np
import torch

from benchmarks.accuracy import mean_kl
from outlast import LLM, EngineArgs, SamplingParams
from outlast.api.resolving import settings
from outlast.common.ipc.messages import Add
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.worker import startup
from outlast.worker.stepper import Stepper
from tests.support.checkpoints import VOCAB_SIZE, reference_logprobs, reference_model

PROMPT = np.random.default_rng(0).integers(0, VOCAB_SIZE, 290).tolist()
SCORED = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=-1, prompt_logprobs=-1, detokenize=False)
FLOAT32_LIMIT = 1e-4  # for the largest error
CHUNKED = {"max_logprobs": -1, "max_num_batched_tokens": 100}


def _logprobs(result, model, **inputs):
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    got = np.array([[position[token].logprob for token in range(VOCAB_SIZE)] for position in positions])
    return reference_logprobs(model, result.prompt_token_ids + result.outputs[0].token_ids[:-1], **inputs).numpy(), got


def divergence_of(result, model, average=np.mean, **inputs):
    expected, got = _logprobs(result, model, **inputs)
    return average(list(map(mean_kl, expected[:, None], got[:, None])))


def largest_error(result, model, **inputs):
    """The largest error of any logprob. KL divergence goes with its square, and so hides a small bug."""
    return np.abs(np.subtract(*_logprobs(result, model, **inputs))).max()


def float32_error(folder, model, **args):
    """The `largest_error` on the torch backend. It runs in this process, since a worker's imports take seconds."""
    engine = EngineArgs(folder, backend="torch", dtype="float32", num_threads=1, max_num_batched_tokens=75, **args)
    config, prompt = settings.resolve(engine).worker, PROMPT[:140]
    with tempfile.TemporaryFile() as unused:
        files, progress = [unused.fileno()] * 2, ProgressPage(mmap.mmap(-1, mmap.PAGESIZE))
        scheduler, runner, *_ = startup.build(config, progress, *files, lambda share: None)
    params = SequenceParams(
        prompt_length=len(prompt), max_length=len(prompt) + 5, logprobs=VOCAB_SIZE, prompt_logprobs=VOCAB_SIZE
    )
    scheduler.apply_commands([Add(1, prompt, params)])
    token_ids, scores, steps = [*prompt], [], []
    stepper = Stepper(scheduler, runner, overlaps=False, set_spans=lambda spans: None, send=steps.append)
    while not stepper.is_idle:
        stepper.step()
    for update in (update for step in steps for update in step.updates):
        token_ids += update.token_ids
        scores += update.prompt_scores + update.scores
    expected = reference_logprobs(model, token_ids[:-1]).gather(1, torch.tensor([each.top_ids for each in scores]))
    return float((torch.tensor([each.top_logprobs for each in scores]) - expected).abs().max())


def divergence(folder, model=None, average=np.mean, **args):
    """The KL divergence over a chunked prefill and then decode."""
    with LLM(folder, **CHUNKED | args) as llm:
        [result] = llm.generate([PROMPT], SCORED, use_tqdm=False)
    return divergence_of(result, model or reference_model(folder), average)
