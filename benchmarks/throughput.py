"""Measures throughput over HTTP against other engines and the machine's limits, and shows where the time goes.

    make bench ARGS="--precision int8 stored --gguf Q8_0.gguf --ik-llama-cpp PATH/llama-server -- --no-speculation"

Arguments after `--` go to `outlast serve`. llama.cpp and ik_llama.cpp are started on the --gguf file, and so is Outlast
for the precision "stored". Any other --peer is the URL of a running OpenAI-compatible server, or a command that takes a
workload's name and prints {"tokens_per_s": N}.

The engines take turns within each round, so that machine noise affects them all. Noise only ever slows, so each figure
is the best of the rounds.
"""

import argparse
import asyncio
import contextlib
import json
import shlex
import subprocess
import time
from collections import Counter, defaultdict
from dataclasses import replace

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import ceilings, peers
from benchmarks.launch import Server, launch
from benchmarks.limits import Limits
from benchmarks.workloads import WARM_UP, WORKLOADS, Workload, rates
from outlast import EngineArgs

PRECISIONS = ("12-bit", "int8", "int4", "stored")
_FAR_BEHIND = 0.6  # a peer below this share of the fastest peer's rates sits out the later rounds


def measure(engine: str, name: str, workload: Workload) -> dict[str, float]:
    if engine.startswith("http"):
        return asyncio.run(rates(engine, workload))
    printed = json.loads(subprocess.check_output([*shlex.split(engine), name]).splitlines()[-1])
    return {"output" if workload.counts == "both" else workload.counts: printed["tokens_per_s"]}


def seconds_spent(server: Server) -> Counter[str]:
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    samples = (sample for family in families if family.name == "outlast:step_seconds" for sample in family.samples)
    spent = Counter({sample.labels["part"]: sample.value for sample in samples})
    spent.update(wall=time.perf_counter(), http=sum(server.process.cpu_times()[:2]))
    return spent


def report_profile(spent: Counter[str], least_seconds: dict[str, float]) -> None:
    wall, http, spent["python"] = spent.pop("wall"), spent.pop("http"), spent.pop("rest")
    spent["between steps"] = wall - spent.total()
    print("    " + ", ".join(f"{part} {seconds / wall:.1%}" for part, seconds in spent.items()))
    shares = ", ".join(f"{part} {seconds / spent[part]:.0%}" for part, seconds in least_seconds.items())
    print(f"    Share of the integer rate: {shares}. HTTP and the engine took {http / wall:.1%} of a core.")


def compare(
    name: str, workload: Workload, ours: dict[str, tuple[Server, Limits]], theirs: dict[str, str], rounds: int
) -> None:
    before = ceilings.measure()
    best: dict[str, dict[str, float]] = defaultdict(dict)  # by what is counted, then by engine
    profiles: dict[str, list[Counter[str]]] = defaultdict(list)

    def run(engine: str, how: str) -> None:
        for counts, rate in measure(how, name, workload).items():
            best[counts][engine] = max(rate, best[counts].get(engine, 0))

    def is_far_behind(peer: str) -> bool:
        shares = (by.get(peer, 0) / max(by.get(each, 1e-9) for each in theirs) for by in best.values())
        return max(shares) < _FAR_BEHIND

    for number in range(rounds):
        for precision, (server, _) in ours.items():
            start = seconds_spent(server)
            run(precision, server.url)
            profiles[precision].append(seconds_spent(server) - start)
        for peer, how in theirs.items():
            if not (number and is_far_behind(peer)):
                run(peer, how)
    machine = ceilings.Ceilings(*map(max, before, ceilings.measure()))
    for counts, by in best.items():
        print(f"{name}, {counts} tokens a second. The machine {machine}")
        for precision, (_, limits) in ours.items():
            share = by[precision] / limits.rate(workload, counts, machine)
            print(f"  {precision}: {by[precision]:.1f}, {share:.0%} of the limit")
        for peer in (peer for peer in theirs if peer in by):
            ratios = ", ".join(f"{by[precision] / by[peer]:.2f} at {precision}" for precision in ours)
            print(f"  {peer}: {by[peer]:.1f}. Outlast's ratio is {ratios}")
    for precision, (_, limits) in ours.items():
        print(f"  Where the time went at {precision}:")
        report_profile(min(profiles[precision], key=lambda spent: spent["wall"]), limits.seconds(workload, machine))
    print(flush=True)


def llama_servers(options: argparse.Namespace, limits: Limits) -> dict[str, tuple[str, str]]:
    """The program and flags of each server to start."""
    is_quantized, has_experts = options.precision != ["12-bit"], bool(limits.model.experts())
    programs = {
        "llama.cpp": (options.llama_cpp, peers.llama_cpp_flags(has_experts)),
        "ik_llama.cpp": (options.ik_llama_cpp, peers.ik_llama_cpp_flags(is_quantized, has_experts, limits.cache_bits)),
    }
    return {f"{name} {flags}": (path, flags) for name, (path, each) in programs.items() if path for flags in each}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["12-bit"])
    parser.add_argument("--gguf", help="the same model, at the same or a higher precision")
    parser.add_argument("--llama-cpp", metavar="LLAMA_SERVER")
    parser.add_argument("--ik-llama-cpp", metavar="LLAMA_SERVER")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL_OR_COMMAND")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["single", "prefill", "chat", "prefix"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--short", action="store_true", help="one request for each stream, for large models")
    parser.add_argument("serve", nargs="*", help="flags of `outlast serve`")
    options = parser.parse_args()
    if (options.llama_cpp or options.ik_llama_cpp) and not options.gguf:
        parser.error("llama.cpp and ik_llama.cpp need --gguf.")
    return options


def main() -> None:
    options, engine_parser = parse(), EngineArgs.add_cli_args(argparse.ArgumentParser())
    with contextlib.ExitStack() as running:
        ours = {}
        for precision in options.precision:
            stored = ["--model", options.gguf] if options.gguf else []
            flags = options.serve + {"12-bit": [], "stored": stored}.get(precision, ["--quantization", precision])
            limits = Limits(EngineArgs.from_cli_args(engine_parser.parse_args(flags)))
            server = running.enter_context(launch(*flags, "--disable-uvicorn-access-log", "--disable-log-stats"))
            ours[precision] = server, limits
        for name in options.workload:
            workload = replace(WORKLOADS[name], requests=WORKLOADS[name].streams) if options.short else WORKLOADS[name]
            with contextlib.ExitStack() as started:
                theirs = dict(peer.split("=", 1) for peer in options.peer)
                for peer, (program, flags) in llama_servers(options, limits).items():
                    theirs[peer] = started.enter_context(peers.serving(program, options.gguf, flags, workload))
                for url in (*(server.url for server, _ in ours.values()), *theirs.values()):
                    if url.startswith("http"):
                        asyncio.run(rates(url, WARM_UP))
                compare(name, workload, ours, theirs, options.rounds)


if __name__ == "__main__":
    main()
