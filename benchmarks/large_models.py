"""What tensor parallelism costs the host in a step, and how fast experts run beside the torch backend.

It needs no GPU. The weights are random.
"""

import argparse
import json
import mmap
import socket
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from outlast import EngineArgs
from outlast.api.resolving import settings
from outlast.backends.batch import Batch
from outlast.common.cache_geometry import blocks_for
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.sequence_params import SequenceParams
from outlast.common.machine import memory_file
from outlast.worker import startup

# Four layers with the experts of Qwen3-30B-A3B. The rest is tiny, so that nearly all matmuls are theirs.
MIXTURE = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 5}
MIXTURE |= {"num_experts": 32, "num_experts_per_tok": 8, "vocab_size": 64, "intermediate_size": 64, "head_dim": 32}
MIXTURE |= {"mlp_only_layers": [4]}  # the native backend runs its last MLP on one row only
MIXTURE |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 512}


def batch_costs(sequences: int, context: int) -> None:
    """CPU time to send a decode step's batch to one follower, and to take it in there."""
    from outlast.worker.group.links import Forward, Link

    sizes = {"max_rows": 2048, "max_sequences": 256, "max_blocks": 8192, "max_logit_rows": 256, "groups": 1}
    sent, taken, steps = Batch(**sizes), Batch(**sizes), 500
    sent.row_starts[: sequences + 1], sent.context_lengths[:sequences] = range(sequences + 1), context
    leader, follower = (Link(end.detach()) for end in socket.socketpair())
    seconds = []

    def lead() -> None:
        extent = sent.extent(sequences)
        leader.send(Forward(extent, [part.tobytes() for part in sent.used(*extent)]))

    def follow() -> None:
        message = follower.receive()
        for part, data in zip(taken.used(*message.extent), message.buffers, strict=True):
            part[...] = np.frombuffer(data, np.int32).reshape(part.shape)

    def measure(work: Callable[[], None]) -> None:
        seconds.append(timeit.timeit(work, number=steps, timer=time.thread_time) / steps)

    (other := threading.Thread(target=measure, args=(follow,))).start()
    sending_s = timeit.timeit(lead, number=steps, timer=time.thread_time) / steps
    other.join()
    print(
        f"{sequences:3} decodes at {context} tokens: {1e6 * sending_s:.0f} µs to send, {1e6 * seconds[0]:.0f} to take"
    )


def expert_rates(folder: str, threads: int) -> None:
    """Compares the native backend's time in matmuls with the time from PyTorch's call of the experts to its result."""
    runners = []
    for backend, layers in (("native", None), ("torch", 4)):
        args = EngineArgs(folder, load_format="dummy", num_threads=threads, n_cpu_moe=layers)
        files, progress = (memory_file("weights"), memory_file("cache")), ProgressPage(mmap.mmap(-1, mmap.PAGESIZE))
        runners.append(startup.build(settings.resolve(args, backend).worker, progress, *files, lambda _: None).runner)
    from outlast.backends.torch.offloading_ops import OffloadingOps  # only now, as a worker sets PyTorch up first

    spent, experts = [0.0], OffloadingOps.experts

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        result = experts(*args)
        spent[0] += time.perf_counter() - start
        return result

    OffloadingOps.experts = timed
    for rows, repeats in ((1, 60), (128, 12)):
        prompt, params = [at % 64 for at in range(rows)], SequenceParams(prompt_length=rows, max_length=rows + 1)
        native, offloaded = [], []
        for _ in range(repeats):
            runners[0].backend.take_kernel_seconds()
            runners[0].prefill(prompt, params, [range(blocks_for(rows))])
            native.append(runners[0].backend.take_kernel_seconds()["products"])
            spent[0] = 0
            runners[1].prefill(prompt, params, [range(blocks_for(rows))])
            offloaded.append(spent[0])
        native_s, offloaded_s = np.median(native), np.median(offloaded)
        print(f"{rows:3} rows: {1e3 * native_s:.1f} ms native, and {native_s / offloaded_s:.0%} of that rate offloaded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MIXTURE))
        expert_rates(folder, options.threads)
    for sequences in (1, 256):
        batch_costs(sequences, 4096)


if __name__ == "__main__":
    main()
