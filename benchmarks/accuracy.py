"""Mean KL divergence from transformers in float32, over the whole vocabulary at each position of a text.

python -m benchmarks.accuracy TEXT_FILE [--model MODEL]

For a GGUF file, transformers runs on that file's dequantized weights.
"""

import argparse
import mmap
import os
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from outlast import EngineArgs, _native
from outlast.api import settings
from outlast.api.args import DEFAULT_MODEL
from outlast.backends.protocol import Traits
from outlast.common.ipc.messages import Add
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.worker import startup

ROUNDED_AT_LOAD = {"12-bit": None, "int8": "int8", "int4": "int4"}


def mean_kl(expected: np.ndarray, got: np.ndarray) -> float:
    """The mean KL divergence between two arrays whose rows are logits or logprobs."""
    expected, got = (torch.tensor(rows).double().log_softmax(-1) for rows in (expected, got))
    return float((expected.exp() * (expected - got)).sum(-1).mean())


def reference_logits(model: str, text: str) -> tuple[list[int], np.ndarray]:
    path = Path(model)
    name, file = (path.parent, {"gguf_file": path.name}) if path.suffix == ".gguf" else (model, {})
    token_ids = AutoTokenizer.from_pretrained(name, **file).encode(text)
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **file)
        return token_ids, reference(torch.tensor([token_ids])).logits[0].numpy()


def native_logits(token_ids: list[int], args: EngineArgs) -> np.ndarray:
    """Runs the model in this process, since whole rows of logprobs would be gigabytes of Python objects."""
    args.backend, args.max_num_batched_tokens = "native", Traits().logit_rows
    weights_fd, cache_fd = map(_native.create_memory_file, ("weights", "cache"))
    progress = ProgressPage(mmap.mmap(-1, 64))
    scheduler, runner, *_ = startup.build(
        settings.resolve(args).worker, progress, weights_fd, cache_fd, lambda share: None
    )
    os.close(weights_fd)
    os.close(cache_fd)
    params = SequenceParams(prompt_length=len(token_ids), max_length=len(token_ids) + 1, prompt_logprobs=0)
    scheduler.apply_commands([Add(1, token_ids, params)])
    slices = []
    while (plan := scheduler.plan()).chunks:
        runner.prepare(plan)
        runner.forward(plan)
        runner.sample()
        slices.append(runner.logits.buffer[: len(plan.chunks[0].token_ids)].copy())
        scheduler.commit(plan, runner.collect())
    return np.concatenate(slices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    token_ids, expected = reference_logits(options.model, options.text_file.read_text())
    print(f"{len(token_ids)} tokens")
    precisions = {"stored": None} if options.model.endswith(".gguf") else ROUNDED_AT_LOAD
    for name in (name for name, runs in _native.instruction_sets().items() if runs):
        for precision, quantization in precisions.items():
            got = native_logits(token_ids, EngineArgs(options.model, quantization=quantization, instruction_set=name))
            same = (got.argmax(1) == expected.argmax(1)).mean()
            print(f"{name:12}{precision:8}KL {mean_kl(expected, got):.1e}, same top token {same:.1%}")


if __name__ == "__main__":
    main()
