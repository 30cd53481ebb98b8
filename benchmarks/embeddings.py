"""Measures texts a second of an embedder, against sentence-transformers, ONNX Runtime and OpenVINO.

    python -m benchmarks.embeddings sentence-transformers/all-MiniLM-L6-v2

The peers need `pip install onnx onnxruntime openvino`. All engines run in turns, from Python, on the same texts, and
tokenizing is timed too. A peer gets the texts sorted by length, and its best batch size counts.
"""

import argparse
import functools
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from outlast import LLM
from outlast.common.machine import usable_cores
from tests.support import PROSE

Encode = Callable[[list[str]], np.ndarray]
BATCH_SIZES = (4, 16)


def mixed_texts(count: int) -> list[str]:
    """Queries, sentences and passages: the lengths are log-uniform from 5 to 180 words."""
    words, rng = PROSE.split(), random.Random(0)
    starts = [rng.randrange(len(words) - 180) for _ in range(count)]
    return [" ".join(words[start : start + round(5 * 36 ** rng.random())]) for start in starts]


def embed(llm: LLM, texts: list[str]) -> np.ndarray:
    outputs = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    return np.array([output.outputs.embedding for output in outputs])


class _Pooled(torch.nn.Module):
    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model({"input_ids": input_ids, "attention_mask": attention_mask})["sentence_embedding"]


def export(name: str, path: Path) -> None:
    model = SentenceTransformer(name, model_kwargs={"attn_implementation": "eager"})
    sample, names = (
        model.tokenizer(["One", "Two words"], padding=True, return_tensors="pt"),
        ["input_ids", "attention_mask"],
    )
    axes = {each: {0: "texts", 1: "tokens"} for each in names}
    inputs = tuple(sample[each] for each in names)
    torch.onnx.export(_Pooled(model).eval(), inputs, path, input_names=names, dynamic_axes=axes, dynamo=False)


def in_batches(reference: SentenceTransformer, run: Callable, streams: int, size: int, texts: list[str]) -> np.ndarray:
    tokenizer = reference.tokenizer
    ids = tokenizer(texts, truncation=True, max_length=reference.max_seq_length)["input_ids"]
    order = np.argsort(list(map(len, ids)))
    batches = (
        dict(tokenizer.pad({"input_ids": [ids[at] for at in order[start : start + size]]}, return_tensors="np"))
        for start in range(0, len(ids), size)
    )
    with ThreadPoolExecutor(streams) as pool:
        return np.concatenate(list(pool.map(run, batches)))[np.argsort(order)]


def peers(name: str, reference: SentenceTransformer, folder: Path) -> Iterator[tuple[str, Encode]]:
    """ONNX Runtime and OpenVINO run one batch on each core, which is faster than sharing the cores."""
    import onnxruntime
    import openvino

    export(name, path := folder / "model.onnx")
    cores, options = usable_cores(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    runs = {"ONNX Runtime, float32": lambda batch: session.run(None, batch)[0]}
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for precision in ("f32", "bf16")[: 1 + has_bf16]:
        compiled = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": precision, "NUM_STREAMS": cores})
        runs[f"OpenVINO, {precision}"] = lambda batch, model=compiled: model.create_infer_request().infer(batch)[0]
    for size in BATCH_SIZES:
        yield "sentence-transformers, float32", functools.partial(reference.encode, batch_size=size)
        for label, run in runs.items():
            yield label, functools.partial(in_batches, reference, run, cores, size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    texts, reference = mixed_texts(args.texts), SentenceTransformer(args.model)
    expected, rates, cosines = reference.encode(texts, normalize_embeddings=True), dict[str, float](), {}
    with LLM(args.model) as llm, LLM(args.model, quantization="int8") as int8, tempfile.TemporaryDirectory() as folder:
        engines = [
            ("Outlast, 12-bit", functools.partial(embed, llm)),
            ("Outlast, int8", functools.partial(embed, int8)),
        ]
        engines += peers(args.model, reference, Path(folder))
        for label, encode in engines * args.rounds:
            time.sleep(0.3)  # the last engine's threads stop spinning
            start = time.perf_counter()
            found = encode(texts)
            rates[label] = max(rates.get(label, 0), len(texts) / (time.perf_counter() - start))
            cosines[label] = ((found * expected).sum(1) / np.linalg.norm(found, axis=1)).min()
    for label, rate in rates.items():
        print(f"{label:32}{rate:8.1f} texts/s {rates[engines[0][0]] / rate:6.2f}x  least cosine {cosines[label]:.6f}")


if __name__ == "__main__":
    main()
