"""Measures speculative decoding with a draft model over HTTP, against no speculation and against other engines.

    python -m benchmarks.speculation --draft-model SMALL --gguf LARGE.gguf --draft-gguf SMALL.gguf \\
        --llama-cpp PATH/llama-server -- --model LARGE

Arguments after `--` go to `outlast serve`. The engines take turns on the same token ids, and prefill is timed too.
Without --draft-model, only prompt lookup and the tokens that a grammar forces are measured.
"""

import argparse
import asyncio
import contextlib
import statistics
import time
from collections import Counter
from dataclasses import replace

import httpx

from benchmarks import peers
from benchmarks.launch import SILENCE_S, Server, launch
from benchmarks.workloads import WORKLOADS, Workload, tokens_per_second
from tests.support import PROSE

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Write a letter to my landlord about a leaking roof.",
    "How does a vaccine train the immune system?",
    "Write a JavaScript function that debounces another function.",
    "Write an email that declines a job offer politely.",
    "What caused the fall of the Western Roman Empire?",
    "Write an SQL query for the five customers who spent the most last year, and explain it.",
    "Write a thank-you letter to a teacher who is retiring.",
    "Explain compound interest to a teenager.",
    "Write a C program that counts the words in a file.",
    "Write a complaint to an airline that lost my luggage.",
    "What is the difference between TCP and UDP?",
    "Write a shell script that backs up a folder each night.",
    "Write a cover letter for a job as a nurse.",
    "How do I bake sourdough bread?",
    "Write a Python class for a stack with a minimum operation.",
    "Write a short story about a lighthouse keeper.",
    "What should I see on a three-day trip to Kyoto?",
    "Why do we have leap years?",
]
_ORDER = {
    "customer_account_identifier": {"type": "integer", "minimum": 1, "maximum": 99999},
    "customer_display_name": {"type": "string", "maxLength": 24},
    "shipping_destination_country": {"type": "string", "maxLength": 24},
    "requires_signature_on_delivery": {"type": "boolean"},
    "estimated_delivery_time_in_days": {"type": "integer", "minimum": 1, "maximum": 60},
    "preferred_notification_channel": {"enum": ["email", "phone", "letter"]},
}
_SCHEMA = {"type": "object", "properties": _ORDER, "required": list(_ORDER), "additionalProperties": False}
_AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": _SCHEMA}}}
_ORDERS = [f"Make up an order for {item}, as JSON." for item in ("a lamp", "six chairs", "a bicycle", "green tea")]
_EDITS = [f"Repeat this text word for word, but write 'a' for each 'the'.\n\n{line}" for line in PROSE.splitlines()[:3]]
_OFF, _ON = "Outlast without speculation", "Outlast"


def compare(title: str, urls: dict[str, str], prompts: list[str], **fields: object) -> None:
    seconds, tokens, differing = Counter[str](), Counter[str](), 0
    for seed, prompt in enumerate(prompts):
        chat = httpx.post(f"{urls[_OFF]}/tokenize", json={"messages": [{"role": "user", "content": prompt}]})
        body, texts = {"prompt": chat.json()["tokens"], "seed": seed, "top_k": 0, "top_p": 1, "min_p": 0}, {}
        for name, url in urls.items():
            start = time.perf_counter()
            reply = httpx.post(f"{url}/v1/completions", json=body | fields, timeout=SILENCE_S)
            seconds[name] += time.perf_counter() - start
            tokens[name] += reply.json()["usage"]["completion_tokens"]
            texts[name] = reply.json()["choices"][0]["text"]
        differing += texts[_ON] != texts[_OFF]
    ours = tokens[_ON] / seconds[_ON]
    print(f"{title}: {ours:.1f} tokens a second. Answers that speculation changed: {differing}")
    for name in (name for name in urls if name != _ON):
        print(f"  {name}: {tokens[name] / seconds[name]:.1f}. The ratio is {ours * seconds[name] / tokens[name]:.2f}")


def report_acceptance(server: Server, before: Counter[str]) -> None:
    new = Counter(server.metrics()) - before
    drafted, accepted = (new[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted"))
    steps = new["vllm:generation_tokens_total"] - accepted
    print(f"  {accepted / max(drafted, 1):.0%} accepted, {1 + accepted / steps:.2f} tokens a step", flush=True)


def report_load(on: Server, off: Server, streams: int, rounds: int) -> None:
    """The prompts are random tokens, so drafts are seldom right and this shows what they cost."""
    ratios = []
    for at in range(rounds):
        workload = replace(WORKLOADS["chat"], streams=streams, requests=streams, seed=1000 * streams + at)
        urls = (on.url, off.url) if at % 2 else (off.url, on.url)
        rates = {url: asyncio.run(tokens_per_second(url, workload, seed=at)) for url in urls}
        ratios.append(rates[on.url] / rates[off.url])
    listed = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"{streams} streams of random prompts: the ratio is {statistics.median(ratios):.2f} ({listed})", flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draft-model")
    parser.add_argument("--gguf", help="the model, for the other engines")
    parser.add_argument("--draft-gguf", help="the draft model, for the other engines")
    parser.add_argument("--draft-tokens", type=int, default=3, help="for the other engines")
    parser.add_argument("--llama-cpp", metavar="LLAMA_SERVER")
    parser.add_argument("--ik-llama-cpp", metavar="LLAMA_SERVER")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS))
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, nargs="*", default=[0, 0.7])
    parser.add_argument("--json", action="store_true", help="also measure answers under a schema with long keys")
    parser.add_argument("--edit", action="store_true", help="also measure answers that copy from their prompt")
    parser.add_argument("--streams", type=int, nargs="*", default=[], help="also measure under these loads")
    parser.add_argument("--rounds", type=int, default=3, help="for each load")
    parser.add_argument("serve", nargs="*", help="flags of `outlast serve`")
    return parser.parse_args()


def main() -> None:
    options = parse()
    flags = [*options.serve, "--disable-uvicorn-access-log", "--disable-log-stats"]
    with contextlib.ExitStack() as running:
        on = running.enter_context(
            launch(*flags, *(["--draft-model", options.draft_model] * bool(options.draft_model)))
        )
        off = running.enter_context(launch(*flags, "--no-speculation"))
        urls = {_ON: on.url, _OFF: off.url}
        for name, program in {"llama.cpp": options.llama_cpp, "ik_llama.cpp": options.ik_llama_cpp}.items():
            if program:
                words, sizes = (
                    peers.draft_flags(name, options.draft_gguf, options.draft_tokens),
                    Workload(1, 1, (0, 256), (0, 512)),
                )
                urls[name] = running.enter_context(peers.serving(program, options.gguf, words, sizes))
        tasks = {f"Temperature {each:g}": (PROMPTS, {"temperature": each}) for each in options.temperature}
        tasks |= {"JSON": (_ORDERS, {"temperature": 0.7, **_AS_JSON})} if options.json else {}
        tasks |= {"Editing": (_EDITS, {"temperature": 0})} if options.edit else {}
        for title, (prompts, fields) in tasks.items():
            for url in urls.values():  # warms up, and starts the grammar checker
                body = {"prompt": "Hello", "max_tokens": 4}
                httpx.post(f"{url}/v1/completions", json=body | fields, timeout=SILENCE_S).raise_for_status()
            before = Counter(on.metrics())
            compare(title, urls, prompts[: options.prompts], max_tokens=options.max_tokens, **fields)
            report_acceptance(on, before)
        for streams in options.streams:
            report_load(on, off, streams, options.rounds)


if __name__ == "__main__":
    main()
