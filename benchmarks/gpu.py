"""Benchmarks the engine on a GPU, with random weights in published shapes, against the GPU's floor in the same run.

python -m benchmarks.gpu [--only llama] [--rehearse]

A step's floor is the time of its weight matmuls alone in one CUDA graph, plus its KV bytes at copy bandwidth. Each
model is limited to 24 GB, except Llama, whose largest batch needs 40 GB and is skipped on a smaller GPU.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.random_checkpoints import CONFIGS, save_tokenizer
from outlast import LLM, SamplingParams
from outlast.backends.cuda.gpu import Gpu
from tests.support.vision import IMAGE, noise

CONTEXT, DECODED = 512, 64
QWEN2_VL_7B = {
    "model_type": "qwen2_vl",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "image_token_id": IMAGE,
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4, "hidden_size": 3584},
}
PIXELS = {"min_pixels": 3136, "max_pixels": 65536}
REHEARSAL = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 128, "vocab_size": 1000}
REHEARSAL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": None}


class Bench:
    def __init__(self, *, rehearsal: bool) -> None:
        self.rehearsal, self.gpu = rehearsal, Gpu("cpu" if rehearsal else "cuda")
        self.total_bytes = 80e9 if rehearsal else torch.cuda.mem_get_info()[1]
        self.bfloat16 = {"dtype": torch.bfloat16, "device": self.gpu.place}

    def config(self, full: dict) -> dict:
        if not self.rehearsal:
            return full
        encoder = {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 256}
        return full | REHEARSAL | ({"vision_config": encoder} if "vision_config" in full else {})

    def seconds(self, work: Callable[[], object], times: int = 5) -> float:
        def once() -> float:
            start = time.perf_counter()
            work()
            self.gpu.download(torch.zeros(1, device=self.gpu.place))()
            return time.perf_counter() - start

        once()
        return statistics.median(once() for _ in range(1 if self.rehearsal else times))

    def floors(self, config: dict, steps: list[tuple[int, int, int]]) -> list[float]:
        """Returns each step's floor in seconds. A step is (rows, rows with logits, cached tokens that it reads)."""
        source = torch.randn(1 << (20 if self.rehearsal else 30), **self.bfloat16)
        target = torch.empty_like(source)
        bytes_per_s = 10 * 2 * source.nbytes / self.seconds(lambda: [target.copy_(source) for _ in range(10)])
        hidden, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys, layers = (
            config["num_attention_heads"] * dim,
            config["num_key_value_heads"] * dim,
            config["num_hidden_layers"],
        )
        shapes = [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)] * layers
        *weights, head = (torch.randn(shape, **self.bfloat16) for shape in [*shapes, (config["vocab_size"], hidden)])
        floors = []
        for rows, logit_rows, cached in steps:
            inputs = {width: torch.randn(rows, width, **self.bfloat16) for _, width in shapes[:4]}

            def matmuls(inputs: dict = inputs, logit_rows: int = logit_rows) -> None:
                for weight in weights:
                    inputs[weight.shape[1]] @ weight.T
                inputs[hidden][:logit_rows] @ head.T

            matmuls()
            replay = self.gpu.capture(matmuls)  # the previous graph lives until here, and so does their memory pool
            floors.append(self.seconds(replay, 20) + cached * layers * 4 * keys / bytes_per_s)
        return floors

    @contextlib.contextmanager
    def engine(self, config: dict, gigabytes: float, **args: object) -> Iterator[LLM]:
        torch.cuda.empty_cache()
        with tempfile.TemporaryDirectory() as folder:
            save_tokenizer(Path(folder), config["vocab_size"])
            Path(folder, "config.json").write_text(json.dumps(config))
            Path(folder, "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessor"}')
            args |= {"load_format": "dummy", "max_model_len": 2048, "disable_log_stats": True}
            args |= {"gpu_memory_utilization": 0.92 * min(gigabytes * 2**30 / self.total_bytes, 1)}
            args |= {"device": "cpu"} if self.rehearsal else {"device": "cuda", "dtype": "bfloat16"}
            LLM(folder, **args).shutdown()  # fills the kernel caches
            start = time.perf_counter()
            with LLM(folder, **args) as llm:
                print(f"  ready after {time.perf_counter() - start:.1f} s, with warm kernel caches")
                yield llm


def prompts(count: int, length: int) -> list[dict]:
    return [{"prompt_token_ids": random.choices(range(10, 1000), k=length)} for _ in range(count)]


def params(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)


def generating_s(llm: LLM, batch: list[dict], tokens: int) -> float:
    start = time.perf_counter()
    llm.generate(batch, params(tokens), use_tqdm=False)
    return time.perf_counter() - start


def decode_rate(llm: LLM, sequences: int, context: int = CONTEXT, tokens: int = DECODED) -> float:
    """Decode tokens/s near `context`: a long run minus a short one, with every prompt in the prefix cache."""
    batch, short = prompts(sequences, context - tokens // 2 - 8), 8
    generating_s(llm, batch, 1)
    spans = (generating_s(llm, batch, short + tokens) - generating_s(llm, batch, short) for _ in range(3))
    return sequences * tokens / statistics.median(spans)


def pause_s(llm: LLM) -> float:
    arrivals = []
    for _ in llm.stream(*prompts(1, CONTEXT), params(1000)):
        arrivals.append(time.perf_counter())
        if len(arrivals) == 1:
            os.kill(llm.stats().worker_pid, signal.SIGKILL)
    return max(np.diff(arrivals))


def transformers_rates(bench: Bench, config: dict, batches: list[int]) -> list[float]:
    """Returns transformers' decode rate at each batch size, then its prefill rate, with its own random weights."""
    with bench.gpu.place:
        described = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(described, dtype=torch.bfloat16).eval()

    def generating_s(sequences: int, tokens: int) -> float:
        ids = torch.randint(10, 1000, (sequences, CONTEXT - DECODED // 2), device=bench.gpu.place)
        options = {
            "max_new_tokens": tokens,
            "min_new_tokens": tokens,
            "do_sample": True,
            "top_k": None,
            "pad_token_id": 0,
        }
        return bench.seconds(lambda: model.generate(ids, **options), 1)

    def rate(sequences: int) -> float:
        with contextlib.suppress(torch.OutOfMemoryError):
            return sequences * DECODED / (generating_s(sequences, 1 + DECODED) - generating_s(sequences, 1))
        return float("nan")

    return [*map(rate, batches), 8 * (CONTEXT - DECODED // 2) / generating_s(8, 1)]


def llama(bench: Bench) -> None:
    config, batches = bench.config(CONFIGS["llama"]().to_dict()), [1, 64, 256][: 2 + (bench.total_bytes > 40e9)]
    steps = [*((rows, rows, rows * CONTEXT) for rows in batches), (8 * CONTEXT, 8, 8 * CONTEXT)]
    floors, peers = bench.floors(config, steps), transformers_rates(bench, config, batches)
    with bench.engine(config, 80, max_num_batched_tokens=8 * CONTEXT) as llm:
        rates = [decode_rate(llm, rows) for rows in batches]
        rates.append(128 * CONTEXT / statistics.median(generating_s(llm, prompts(128, CONTEXT), 1) for _ in range(3)))
        print(f"  a killed worker paused a stream for {pause_s(llm):.1f} s, with no checkpoint to read")
    names = [*(f"decode at batch {rows}" for rows in batches), "prefill"]
    for name, (rows, _, _), floor, rate, peer in zip(names, steps, floors, rates, peers, strict=True):
        print(f"  {name:22}{rate:9,.0f} tokens/s, {rate * floor / rows:4.0%} of the floor's; transformers {peer:,.0f}")


def gemma(bench: Bench) -> None:
    """927 tokens in and 200 out. In bfloat16, 64 sequences do not fit into 24 GB, so that baseline is unlimited."""
    packed, rates = bench.config(CONFIGS["gemma"]().to_dict()), []
    for config, gigabytes in ((packed, 24), (packed | {"quantization_config": None}, 80)):
        with bench.engine(config, gigabytes) as llm:
            rates.append((decode_rate(llm, 1, 927 + 108, 200), decode_rate(llm, 64)))
    for rows, four_bits, bfloat16 in zip((1, 64), *rates, strict=True):
        print(f"  GPTQ at batch {rows:<3}{four_bits:9,.0f} tokens/s, {four_bits / bfloat16:.2f} times bfloat16's")


def qwen(bench: Bench) -> None:
    """A short question about each image, and 32 tokens of answer."""
    with bench.engine(bench.config(QWEN2_VL_7B), 24, mm_processor_kwargs=PIXELS) as llm:
        batch = [
            {
                "prompt_token_ids": [IMAGE, *prompt["prompt_token_ids"]],
                "multi_modal_data": {"image": noise(320, 240, n)},
            }
            for n, prompt in enumerate(prompts(512, 32))
        ]
        generating_s(llm, batch[:12], 32)
        print(f"  {len(batch[12:]) / generating_s(llm, batch[12:], 32):.1f} images/s")


def main() -> None:
    parts = {part.__name__: part for part in (llama, gemma, qwen)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU, whose figures mean nothing")
    options = parser.parse_args()
    bench = Bench(rehearsal=options.rehearse)
    for name in [options.only] if options.only else parts:
        print(f"{name} on {bench.gpu.name}", flush=True)
        parts[name](bench)


if __name__ == "__main__":
    main()
