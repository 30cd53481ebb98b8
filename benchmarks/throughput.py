"""Measures throughput over HTTP against other engines and the machine's limits, and shows where the time goes.

    make bench ARGS="--peer llama.cpp=http://127.0.0.1:8080 --precision 12-bit int8 -- --no-speculation"

Arguments after `--` go to `outlast serve`. A peer is the URL of a running OpenAI-compatible server, or a command that
takes a workload's name and prints {"tokens_per_s": N}. The engines take turns within each round, so that machine
noise affects them all. Each figure is the median of the rounds.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shlex
import statistics
import subprocess
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import accuracy, ceilings
from benchmarks.full_size import mapped_bytes
from benchmarks.launch import Server, launch
from benchmarks.workloads import WARM_UP, WORKLOADS, Workload, tokens_per_second
from outlast import EngineArgs
from outlast.api import settings
from outlast.models.decoder import Decoder
from outlast.models.layers.blocks import Attention
from outlast.models.registry import describe

PROSE = Path(__file__).parents[1] / "tests/support/prose.txt"
PRECISIONS = {**accuracy.ROUNDED_AT_LOAD, "stored": None}  # "stored" is for a checkpoint that is already quantized


def attentions(model: Decoder) -> list[Attention]:
    return [layer.attention for layer in model.layers if isinstance(layer.attention, Attention)]


def operations(model: Decoder, workload: Workload) -> tuple[int, int]:
    """Counts the fewest operations that the matmuls and attention need, with a shared prefix computed once."""
    jobs, shared = workload.jobs(random.Random()), workload.shared_tokens
    spans = [range(shared), *(range(shared, len(prompt) + output - 1) for prompt, output in jobs)]
    products = sum(map(len, spans)) * sum(matrix.size for matrix in model.active_matrices())
    products += sum(output for _, output in jobs) * model.head.size
    keys_seen = sum(position + 1 for span in spans for position in span)
    return 2 * products, 4 * keys_seen * sum(each.output.inputs for each in attentions(model))


def peer_rate(peer: str, name: str) -> float:
    if peer.startswith("http"):
        return asyncio.run(tokens_per_second(peer, WORKLOADS[name]))
    return json.loads(subprocess.check_output([*shlex.split(peer), name]).splitlines()[-1])["tokens_per_s"]


def seconds_spent(server: Server) -> Counter[str]:
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    samples = (sample for family in families if family.name == "outlast:step_seconds" for sample in family.samples)
    spent = Counter({sample.labels["part"]: sample.value for sample in samples})
    spent.update(wall=time.perf_counter(), http=sum(server.process.cpu_times()[:2]))
    return spent


def limit_of(name: str, server: Server, model: Decoder, read_rate: float, integer_rate: float) -> float:
    workload = WORKLOADS[name]
    if name in ("single", "long"):
        tables = (model.embedding is not model.head) * model.embedding.size / sum(w.size for w in model.weights())
        step_bytes = mapped_bytes(server.worker(), "weights") * (1 - tables)
        if name == "long":
            widths = (each.cache.kv_heads * each.cache.head_dim for each in attentions(model))
            step_bytes += 4 * sum(widths) * workload.prompt_tokens[0]
        return read_rate / step_bytes
    jobs = workload.jobs(random.Random())
    counted = sum(len(prompt) if workload.counts == "prompt" else output for prompt, output in jobs)
    return integer_rate * counted / sum(operations(model, workload))


def report_profile(spent: Counter[str], seconds_at_the_limit: float) -> None:
    wall, http, spent["python"] = spent.pop("wall"), spent.pop("http"), spent.pop("rest")
    spent["between steps"] = wall - spent.total()
    print("    " + ", ".join(f"{part} {seconds / wall:.1%}" for part, seconds in spent.items()))
    print(
        f"    The products ran at {seconds_at_the_limit / spent['products']:.0%} of the integer rate. "
        f"HTTP and the engine took {http / wall:.1%} of a core.",
        flush=True,
    )


def report(name: str, servers: dict[str, Server], model: Decoder, peers: dict[str, str], rounds: int) -> None:
    before = ceilings.measure()
    rates: dict[str, list[float]] = {each: [] for each in (*servers, *peers)}
    spent: dict[str, Counter[str]] = {precision: Counter() for precision in servers}
    for _ in range(rounds):
        for precision, server in servers.items():
            spent[precision].subtract(seconds_spent(server))
            rates[precision].append(peer_rate(server.url, name))
            spent[precision].update(seconds_spent(server))
        for peer, how in peers.items():
            rates[peer].append(peer_rate(how, name))
    ceiling = ceilings.Ceilings(*map(max, before, ceilings.measure()))
    rate = {each: statistics.median(measured) for each, measured in rates.items()}
    print(f"{name}. The machine {ceiling}")
    for precision, server in servers.items():
        integer_rate = ceiling.int16 if precision == "12-bit" else ceiling.int8
        share = rate[precision] / limit_of(name, server, model, ceiling.read, integer_rate)
        print(f"  {precision}: {rate[precision]:.1f} tokens/s, {share:.0%} of the limit")
        report_profile(spent[precision], rounds * operations(model, WORKLOADS[name])[0] / integer_rate)
    for peer in peers:
        ratios = ", ".join(f"{rate[precision] / rate[peer]:.2f} at {precision}" for precision in servers)
        print(f"  {peer}: {rate[peer]:.1f} tokens/s. Outlast's ratio is {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL_OR_COMMAND")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["12-bit"])
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all but long")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--requests", type=int, help="fewer than a workload has, for large models")
    parser.add_argument("--no-accuracy", action="store_true")
    parser.add_argument("serve", nargs="*", help="flags of `outlast serve`")
    options = parser.parse_args()
    if options.requests:
        WORKLOADS.update({name: replace(each, requests=options.requests) for name, each in WORKLOADS.items()})
    args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(options.serve))
    if args.quantization:
        parser.error("name the precision with --precision.")
    peers, (_, model) = dict(peer.split("=", 1) for peer in options.peer), describe(settings.resolve(args).files.source)
    with contextlib.ExitStack() as running:
        servers = {}
        for precision in options.precision:
            flags = [f"--quantization={precision}"] if PRECISIONS[precision] else []
            quiet = ("--disable-uvicorn-access-log", "--disable-log-stats")
            servers[precision] = running.enter_context(launch(*options.serve, *flags, *quiet))
        for url in (*(server.url for server in servers.values()), *peers.values()):
            if url.startswith("http"):
                asyncio.run(tokens_per_second(url, WARM_UP))
        for name in options.workload or [name for name in WORKLOADS if name != "long"]:
            report(name, servers, model, peers, options.rounds)
    if not options.no_accuracy:
        token_ids, expected = accuracy.reference_logits(args.model, PROSE.read_text())
        for precision in options.precision:
            logits = accuracy.native_logits(token_ids, replace(args, quantization=PRECISIONS[precision]))
            print(f"Mean KL from float32 at {precision}: {accuracy.mean_kl(expected, logits):.1e}")


if __name__ == "__main__":
    main()
