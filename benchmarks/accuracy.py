"""Mean KL divergence from transformers in float32, over the whole vocabulary at each position of some texts.

    python -m benchmarks.accuracy [--model MODEL] [--gguf FILE ...] [--every-instruction-set]

The texts are prose and code, mostly from Python's own library. Each --gguf is a quantized copy of the model. If MODEL
itself is a GGUF file, transformers runs on that file's dequantized weights.
"""

import argparse
import heapq
import inspect
import mmap
import os
import statistics
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from outlast import EngineArgs, _native
from outlast.api.args import DEFAULT_MODEL
from outlast.api.resolving import settings
from outlast.backends.protocol import Traits
from outlast.common.ipc.messages import Add
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.worker import startup

ROUNDED_AT_LOAD = {"12-bit": None, "int8": "int8", "int4": "int4"}
TEXT_TOKENS = 1024


def texts() -> list[str]:
    prose = (Path(__file__).parents[1] / "tests/support/prose.txt").read_text()
    code = [inspect.getsource(each) for each in (textwrap.TextWrapper._wrap_chunks, statistics.NormalDist)]
    return [prose, heapq.__about__, topics["execmodel"], topics["types"], *code]


def mean_kl(expected: np.ndarray, got: np.ndarray) -> float:
    """The mean KL divergence between two arrays whose rows are logits or logprobs."""
    total = 0.0
    for slices in zip(*(torch.as_tensor(rows).split(16) for rows in (expected, got)), strict=True):
        ours, theirs = (rows.double().log_softmax(-1) for rows in slices)
        total += float((ours.exp() * (ours - theirs)).sum())
    return total / len(got)


def reference_logits(model: str, texts: list[str]) -> tuple[list[list[int]], np.ndarray]:
    path = Path(model)
    name, file = (path.parent, {"gguf_file": path.name}) if path.suffix == ".gguf" else (model, {})
    prompts = [ids[:TEXT_TOKENS] for ids in AutoTokenizer.from_pretrained(name, **file)(texts).input_ids]
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **file)
        return prompts, np.concatenate([reference(torch.tensor([ids])).logits[0].numpy() for ids in prompts])


def native_logits(prompts: list[list[int]], args: EngineArgs) -> np.ndarray:
    """Runs the model in this process, since whole rows of logprobs would be gigabytes of Python objects."""
    args.backend, args.max_num_batched_tokens = "native", Traits().logit_rows
    weights_fd, cache_fd = map(_native.create_memory_file, ("weights", "cache"))
    progress = ProgressPage(mmap.mmap(-1, 64))
    scheduler, runner, *_ = startup.build(
        settings.resolve(args).worker, progress, weights_fd, cache_fd, lambda share: None
    )
    os.close(weights_fd)
    os.close(cache_fd)
    slices = []
    for number, token_ids in enumerate(prompts, 1):
        params = SequenceParams(prompt_length=len(token_ids), max_length=len(token_ids) + 1, prompt_logprobs=0)
        scheduler.apply_commands([Add(number, token_ids, params)])
        while (plan := scheduler.plan()).chunks:
            runner.prepare(plan)
            runner.forward(plan)
            runner.sample()
            slices.append(runner.logits.buffer[: len(plan.chunks[0].token_ids)].copy())
            scheduler.commit(plan, runner.collect())
    return np.concatenate(slices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gguf", nargs="+", default=[], metavar="FILE")
    parser.add_argument("--every-instruction-set", action="store_true")
    options = parser.parse_args()
    prompts, expected = reference_logits(options.model, texts())
    print(f"{len(expected)} tokens")
    precisions = {"stored": None} if options.model.endswith(".gguf") else ROUNDED_AT_LOAD
    runs = {name: {"model": options.model, "quantization": quantization} for name, quantization in precisions.items()}
    runs["int8 KV cache"] = {"model": options.model, "kv_cache_dtype": "int8"}
    runs |= {Path(file).name: {"model": file} for file in options.gguf}
    sets = [name for name, is_supported in _native.instruction_sets().items() if is_supported]
    for instruction_set in sets if options.every_instruction_set else sets[:1]:
        for name, given in runs.items():
            got = native_logits(prompts, EngineArgs(**given, instruction_set=instruction_set))
            same = (got.argmax(1) == expected.argmax(1)).mean()
            print(f"{instruction_set}, {name}: KL {mean_kl(expected, got):.2e}, same top token {same:.1%}")


if __name__ == "__main__":
    main()
