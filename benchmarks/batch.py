"""Measures `outlast batch`: resuming after kills, memory on large inputs, and throughput against `LLM.generate`.

python -m benchmarks.batch [--only kills]
"""

import argparse
import contextlib
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from outlast import LLM, SamplingParams, run_batch
from tests.support import PROSE, SMALL_REAL_MODEL, jobs
from tests.support.checkpoints import save_model
from tests.support.vision import noise, save_vision_model

IMAGE_ROWS = 49_443


def kills(folder: Path) -> None:
    model, output = save_vision_model(folder / "model", "qwen2_vl"), folder / "answers.jsonl"
    for number in range(IMAGE_ROWS):
        noise(64, 48, number).save(folder / f"{number}.jpg")
    messages = [{"role": "user", "content": "<image>Which label fits?"}, {"role": "assistant", "content": "None"}]
    rows = ({"id": number, "messages": messages, "images": [f"{number}.jpg"]} for number in range(IMAGE_ROWS))
    words = [jobs.write_rows(folder / "rows.jsonl", rows), "--model", model, "--max-tokens=8", "--temperature=1"]
    start = time.perf_counter()
    for lines in sorted(random.sample(range(IMAGE_ROWS - 2000), 5)):
        job = jobs.start(*words, "-o", output)
        while jobs.count_lines(output) < lines and job.poll() is None:
            time.sleep(0.3)
        job.kill()
        job.communicate()
    jobs.run(*words, "-o", output)
    middle = time.perf_counter()
    jobs.run(*words, "-o", folder / "calm.jsonl")
    answered = [row["id"] for row in jobs.read_rows(output) if "response" in row]
    if answered != list(range(IMAGE_ROWS)) or output.read_bytes() != (folder / "calm.jsonl").read_bytes():
        raise SystemExit(f"Rows were lost, repeated or changed: {len(answered):,} answers")
    print(
        f"{IMAGE_ROWS:,} rows with images, killed five times: each once, in {middle - start:.0f} s. "
        f"A calm run wrote the same bytes in {time.perf_counter() - middle:.0f} s."
    )


def scale(folder: Path) -> None:
    """Measures peak memory at two input sizes. The KV cache is small enough that both runs fill it."""
    model = save_model(folder / "model")
    for count in (50_000, 500_000):
        rows = jobs.write_rows(folder / "rows.jsonl", ({"prompt": f"Row {number}"} for number in range(count)))
        flags = ["--model", model, "--max-tokens=2", "--kv-cache-memory-bytes=32M", "--no-progress"]
        job, peak = jobs.start(rows, "-o", folder / f"{count}.jsonl", *flags), 0
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(job.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            time.sleep(0.2)
        seconds = float(re.search(rf"{count:,} rows in ([\d,.]+) s", job.communicate()[0])[1].replace(",", ""))
        print(f"{count:,} text rows: peak memory {peak / 1e6:.0f} MB, {1e6 * seconds / count:.0f} µs a row")


def throughput(folder: Path) -> None:
    words, fixed = PROSE.split(), random.Random(0)
    system = {"role": "system", "content": " ".join(words[:200])}
    chats = [[system, {"role": "user", "content": " ".join(fixed.sample(words, 24))}] for _ in range(512)]
    rows = jobs.write_rows(folder / "rows.jsonl", ({"messages": messages} for messages in chats))
    sampling, shares = {"max_tokens": 32, "temperature": 0, "ignore_eos": True}, []
    for _ in range(3):
        with LLM(SMALL_REAL_MODEL) as llm:
            render = llm.get_tokenizer().apply_chat_template
            prompts = [render(messages, tokenize=False, add_generation_prompt=True) for messages in chats]
            shared = len(llm.get_tokenizer().encode(render([system], tokenize=False)))
            start = time.perf_counter()
            llm.generate(prompts, SamplingParams(**sampling), use_tqdm=False)
            seconds = time.perf_counter() - start
        summary = run_batch(rows, folder / "out.jsonl", SMALL_REAL_MODEL, overwrite=True, progress=False, **sampling)
        shares.append(seconds / summary.seconds)
    print(
        f"{len(chats)} rows on SmolLM2-135M: {statistics.median(shares):.0%} of the rate of LLM.generate "
        f"({min(shares):.0%} to {max(shares):.0%}). Their system prompt has {shared} tokens, and each row but the "
        f"first took {summary.cached_tokens / (len(chats) - 1):.0f} from the cache."
    )


def main() -> None:
    parts = {part.__name__: part for part in (kills, scale, throughput)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name in [only] if only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
