"""Compiles, with no GPU, every kernel that serving a model launches, and prints what it found as JSON.

    python -m tests.cuda.ahead_of_time FOLDER CAPABILITY ENGINE_ARGS_AS_JSON

Among the arguments, "formats" may map parts of modules' names to the names of their weight formats.

The real backend runs on PyTorch's meta device, where tensors have shapes and no values. So anything that would wait
for the GPU to read a value fails here.
"""

import contextlib
import functools
import itertools
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from outlast.backends.cuda.checks.kernels import KernelCheck
from outlast.backends.cuda.gpu import Gpu
from outlast.backends.cuda.kernels.packing import Layout
from outlast.backends.cuda.sampling import sample
from outlast.backends.protocol import SamplingRow
from outlast.backends.weights import Matrix, Segment
from outlast.common.ipc.messages import Add
from outlast.common.ipc.sequence_params import Sampling, SequenceParams
from outlast.models.loading.dummy import DummyWeights
from outlast.worker.gpu import self_check
from tests.cuda.worker import answer, build_worker
from tests.support.formats import random_matrix
from tests.support.rig import new_progress


class AbsentGpu(Gpu):
    def __init__(self, capability):
        super().__init__("meta")
        self.max_mixed_rows = 64
        self.sm_count = {80: 108, 86: 82, 89: 128, 90: 132}[capability]

    def memory_bytes(self, share, held_bytes):
        return 22 << 30

    def peak_bytes(self, work):
        work()
        return 1 << 30

    def download(self, *tensors):
        return lambda: [np.ones(tensor.shape, int).tolist() for tensor in tensors]


def in_formats(formats):
    """Gives the dummy weights these formats. Only a matrix's first row is read, since the meta device keeps none."""
    first_row = functools.cache(lambda name, inputs: random_matrix(name, 1, inputs))

    def sample_of(matrix):
        return next(
            (first_row(name, matrix.inputs) for key, name in formats.items() if key in matrix.parts[0][0]), None
        )

    def segments(self, matrix):
        parts = [Matrix((part,), matrix.inputs) for part in matrix.parts]
        starts = itertools.accumulate((part.outputs for part in parts), initial=0)
        return [Segment(part, next(starts), (sample_of(part) or [None])[0]) for part in parts]

    return mock.patch.multiple(DummyWeights, segments=segments, read_integers=lambda _, part: [(0, sample_of(part)[1])])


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


def form_of(kernel):
    """The layout of a kernel's quantized weights, if it has any."""
    layouts = [each for each in kernel.src.constants.values() if isinstance(each, Layout)]
    return {"form": [layouts[0].bits, layouts[0].scale, layouts[0].levels]} if layouts else {}


def main(folder, capability, args):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    progress, may_spin = new_progress(), set()
    triton.knobs.compilation.listener = lambda **_: may_spin.add(progress.may_spin)
    kernels, checked, launched, run, check = {}, set(), set(), JITFunction.run, self_check._Check.run

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **kwargs | {"warmup": True})
        kernels[kernel.hash] = kernel
        launched.add(kernel.hash)
        return kernel

    def check_and_forget(self):
        """A start that finds a verdict runs no check, and must compile everything too."""
        step_bytes = check(self)
        launched.clear()
        return step_bytes

    def compile_and_note(self, *args, **kwargs):
        checked.add(compile_only(self, *args, **kwargs).hash)

    def as_if_compared(self, part, method, ops, arguments):
        """There are no values to compare, so this only notes which compiled kernels the self-check reaches."""
        with mock.patch.object(JITFunction, "run", compile_and_note):
            return method(ops, **arguments)

    def as_if_sampled(gpu, parts, vocab, dtype):
        logits, token_ids = torch.empty(1, vocab, dtype=dtype, device="meta"), torch.empty(1, device="meta").int()
        with mock.patch.object(JITFunction, "run", compile_and_note):
            sample(gpu, logits, [SamplingRow(Sampling())], token_ids)

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.multiple(KernelCheck, _compare=as_if_compared, _randomize=mock.DEFAULT),
        mock.patch.object(self_check, "check_sampler", as_if_sampled),
        mock.patch.object(self_check._Check, "run", check_and_forget),
        in_formats(args.pop("formats")) if "formats" in args else contextlib.nullcontext(),
    ):
        worker = build_worker(AbsentGpu(capability), folder, progress=progress, load_format="dummy", **args)
        at_start = set(launched)
        for adds in traffic():
            answer(worker, adds)
    assert (may_spin, progress.may_spin) == ({False}, True), "CPU time is to count as progress only in the compiler"
    facts = [
        {"name": kernel.name, "shared": kernel.metadata.shared, "late": key not in at_start, "hash": key}
        | {"checked": key in checked}
        | form_of(kernel)
        for key, kernel in kernels.items()
    ]
    print(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
