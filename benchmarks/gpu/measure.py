"""Runs one benchmark, in a process of its own so that it starts with an empty GPU."""

import argparse
import os
import tempfile

from outlast.common.gpu_verdict import PARTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["llama", "restart", "peer", "gemma", "qwen"])
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    if options.rehearse:  # the GPU's path with every kernel's twin, since the interpreter would take hours
        os.environ.update(TRITON_INTERPRET="1", OUTLAST_GPU_DISABLE=",".join(PARTS), VLLM_LOGGING_LEVEL="ERROR")
        os.environ["XDG_CACHE_HOME"] = scratch.name  # for its verdicts

    from benchmarks.gpu import scenarios, speed  # Triton reads its variable as it is imported
    from benchmarks.gpu.bench import Bench

    bench = Bench(rehearsal=options.rehearse)
    print(bench.gpu.describe())
    (vars(speed) | vars(scenarios))[options.name](bench)


if __name__ == "__main__":
    main()
