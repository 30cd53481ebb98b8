"""What the GPU's benchmarks share. Their weights are random, in published shapes, so nothing is downloaded."""

import contextlib
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.random_checkpoints import save_tokenizer
from outlast import LLM, SamplingParams
from outlast.backends.cuda.gpu import Gpu

CONTEXT, DECODED = 512, 64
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
            replay = self.gpu.capture(matmuls)
            floors.append(self.seconds(replay, 20) + cached * layers * 4 * keys / bytes_per_s)
        return floors

    @contextlib.contextmanager
    def folder(self, config: dict) -> Iterator[Path]:
        """A model without weights."""
        with tempfile.TemporaryDirectory() as folder:
            save_tokenizer(Path(folder), config["vocab_size"])
            Path(folder, "config.json").write_text(json.dumps(config))
            Path(folder, "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessor"}')
            yield Path(folder)

    def arguments(self, gigabytes: float = 1000, share: float = 0.92, **others: object) -> dict:
        """An engine's arguments, with which it takes what it would of a GPU that has only so much memory."""
        torch.cuda.empty_cache()
        share *= min(gigabytes * 2**30 / self.total_bytes, 1)
        usual = {"device": "cuda", "dtype": "bfloat16", "load_format": "dummy", "disable_log_stats": True}
        return usual | {"gpu_memory_utilization": share} | ({"max_num_seqs": 4} if self.rehearsal else {}) | others

    def used_bytes(self) -> int:
        """By all processes."""
        return 0 if self.rehearsal else self.total_bytes - torch.cuda.mem_get_info()[0]

    def scaled(self, count: int) -> int:
        return max(count // 32, min(count, 2)) if self.rehearsal else count


def started(folder: Path, how: str, arguments: dict) -> LLM:
    start = time.perf_counter()
    llm = LLM(folder, **arguments)
    print(f"  ready after {time.perf_counter() - start:.1f} s, {how}")
    return llm


def report(work: str, found: str, goal: str, is_met: bool) -> None:
    print(f"  {work:34}{found:44}goal {goal}: {'met' if is_met else 'MISSED'}")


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
