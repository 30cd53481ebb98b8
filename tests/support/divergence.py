"""How far an engine's logprobs are from transformers' in float32."""

import numpy as np

from benchmarks.accuracy import mean_kl
from outlast import LLM, SamplingParams
from tests.support.checkpoints import VOCAB_SIZE, reference_logprobs, reference_model

PROMPT = np.random.default_rng(0).integers(0, VOCAB_SIZE, 290).tolist()
SCORED = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=-1, prompt_logprobs=-1, detokenize=False)
CHUNKED = {"max_logprobs": -1, "max_num_batched_tokens": 100}


def divergence_of(result, model, average=np.mean, **inputs):
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    got = np.array([[position[token].logprob for token in range(VOCAB_SIZE)] for position in positions])
    expected = reference_logprobs(model, result.prompt_token_ids + result.outputs[0].token_ids[:-1], **inputs)
    return average(list(map(mean_kl, expected.numpy()[:, None], got[:, None])))


def divergence(folder, model=None, average=np.mean, **args):
    """Over a chunked prefill and then decode."""
    with LLM(folder, **CHUNKED | args) as llm:
        [result] = llm.generate([PROMPT], SCORED, use_tqdm=False)
    return divergence_of(result, model or reference_model(folder), average)
