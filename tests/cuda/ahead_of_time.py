"""Compiles, with no GPU, every kernel that serving a model launches, and prints what it found as JSON.

    python -m tests.cuda.ahead_of_time FOLDER CAPABILITY ENGINE_ARGS_AS_JSON

The real backend runs on PyTorch's meta device, where tensors have shapes and no values. So anything that would wait
for the GPU to read a value fails here.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from outlast.backends.cuda.gpu import Gpu
from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import Sampling, SequenceParams
from tests.cuda.worker import answer, build_worker


class AbsentGpu(Gpu):
    def __init__(self, capability):
        super().__init__("meta")
        self.sm_count = {80: 108, 86: 82, 89: 128, 90: 132}[capability]

    def memory_bytes(self, share):
        return 22 << 30

    def download(self, *tensors):
        return lambda: [np.ones(tensor.shape, int).tolist() for tensor in tensors]


def traffic():
    """Steps of many sizes, with every kind of sampling."""
    samplings = [Sampling(), Sampling(temperature=1, top_k=5, top_p=0.5, frequency_penalty=1, logit_bias={3: 1})]
    for lengths in ([1], [16], [17], [33], [100], [256], [3000], [1, 2, 70], [5] * 16, [2] * 70, [3] * 300):
        params = (
            SequenceParams(
                prompt_length=size, max_length=size + 2 + n % 5, sampling=samplings[n % 2], logprobs=n % 3 or None
            )
            for n, size in enumerate(lengths)
        )
        yield [
            Add(1 + n, [len(lengths) + each.prompt_length] * each.prompt_length, each) for n, each in enumerate(params)
        ]


def main(folder, capability, args):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels, run = {}, JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **kwargs | {"warmup": True})
        kernels[kernel.hash] = kernel

    with mock.patch.object(JITFunction, "run", compile_only):
        worker = build_worker(AbsentGpu(capability), folder, load_format="dummy", **args)
        at_start = set(kernels)
        for adds in traffic():
            answer(worker, adds)
    facts = [
        {"name": kernel.name, "shared": kernel.metadata.shared, "late": key not in at_start, "hash": key}
        for key, kernel in kernels.items()
    ]
    print(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
