"""Checks the GPU's path on the loaded model, or finds the verdict of an earlier start."""

from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
import xxhash
from torch import Tensor

from outlast.backends.cuda.backend import CudaBackend
from outlast.backends.cuda.checks.kernels import LIMITS, relative_error
from outlast.backends.cuda.checks.parts import may_pass_next_time, turned_off
from outlast.backends.cuda.checks.sampler import check_sampler
from outlast.backends.cuda.graphs import GraphedRecording, newest_mechanism
from outlast.backends.cuda.kernels import pdl
from outlast.backends.protocol import SamplingRow
from outlast.common import gpu_verdict
from outlast.common.gpu_verdict import Verdict
from outlast.common.ipc.sequence_params import Sampling
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.worker.execution.forward import ForwardPass
from outlast.worker.gpu.steps import STATE_SLOTS, Steps
from outlast.worker.loading.sizing import Sizes
from outlast.worker.plan import Chunk

_SOURCES = ("backends/cuda", "backends/torch", "worker/gpu")


def self_check(backend: CudaBackend, model: Decoder, config: WorkerConfig) -> Verdict:
    """Leaves the backend with only the parts that work, and with the measured size of a step in its traits."""
    parts, verdict = backend.parts, config.verdict
    if not verdict.machine:  # or an earlier worker has done this
        verdict = Verdict(machine=backend.gpu.describe(), model=_describe(model, config))
        path = gpu_verdict.path_of(_key(verdict, backend, model, config))
        stored = gpu_verdict.read(path)
        failed = dict(stored.failed if stored else {})
        failed.pop("kept_memory", None)  # every start tries that
        if stored and not any(map(may_pass_next_time, failed.values())):
            verdict = stored
            parts.failed |= failed
        else:
            step_bytes = (check := _Check(backend, model, config)).run()
            verdict = msgspec.structs.replace(verdict, failed=dict(parts.failed), passed=parts.passed)
            verdict = msgspec.structs.replace(verdict, step_bytes=step_bytes)
            if check.is_conclusive:
                gpu_verdict.write(path, verdict)
    passed = {part: error for part, error in (verdict.passed | parts.passed).items() if parts.works(part)}
    pdl.switch.is_on = "pdl" in passed
    backend.traits = backend.traits._replace(step_bytes=verdict.step_bytes)
    if backend.gpu.place.type != "cpu":  # the interpreter compiles nothing
        for matrix in backend.packed_forms():
            backend.run_matmuls(matrix)
        for experts in model.experts() if parts.works("experts") else ():
            backend.run_experts(experts, config.max_step_tokens)
    # Not a copy, since the driver may yet refuse to keep the cache.
    return msgspec.structs.replace(verdict, failed=parts.failed, passed=passed)


def inherited_sizes(backend: CudaBackend, sizes: Sizes) -> Sizes:
    """A cache that an earlier worker has left keeps its size, whatever memory is free now."""
    if blocks := backend.keeper.label("blocks"):
        sizes = sizes._replace(blocks=blocks.rows - len(sizes.geometry.windows))  # without the probe's
    states = backend.keeper.label("states")
    return sizes._replace(state_slots=states.rows) if states else sizes


def _describe(model: Decoder, config: WorkerConfig) -> str:
    stated = config.model.config
    method = config.quantization or (stated.get("quantization_config") or {}).get("quant_method")
    shape = f"{len(model.layers)} layers of width {model.embedding.inputs}"
    return ", ".join(map(str, filter(None, (stated.get("model_type"), shape, config.dtype, method))))


def _key(verdict: Verdict, backend: CudaBackend, model: Decoder, config: WorkerConfig) -> str:
    root = Path(__file__).parents[2]
    sources = [path.read_bytes() for folder in _SOURCES for path in sorted((root / folder).rglob("*.py"))]
    forms = repr(list(map(backend.form_of, backend.packed_forms())))
    sizes = config.max_model_len, config.max_sequences, config.max_step_tokens, config.cache_bits, config.uses_graphs
    options = sizes, config.cache_bytes is None, config.cpu_layers, sorted(turned_off())
    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([verdict, sources, model.outline(), forms, options]))


class _Check:
    def __init__(self, backend: CudaBackend, model: Decoder, config: WorkerConfig) -> None:
        self._backend, self._parts, self._model, self._config = backend, backend.parts, model, config
        self._steps, self._dtype = Steps(model, config), getattr(torch, config.dtype)
        self.is_conclusive = True

    def run(self) -> int:
        """Returns the memory that a step takes, or 0 if the cache's size does not depend on that."""
        backend, layout = self._backend, self._model.cache_layout
        pdl.switch.is_on = backend.may_use_graphs and self._parts.works("pdl")
        with backend.on_scratch():
            if layout.groups:
                backend.allocate_cache(layout.groups, self._steps.blocks)
            if layout.state:
                backend.allocate_states(layout.state, layout.state_layers, STATE_SLOTS)
            backend.randomize_caches()
            self._check_kernels()
            backend.randomize_caches()  # a faulty kernel may have left anything there
            while backend.may_use_graphs and not self._check_graphs():
                pdl.switch.is_on = False
            pdl.switch.is_on = "pdl" in self._parts.passed
            is_measured = backend.traits.gpu_memory_bytes is not None and self._config.cache_bytes is None
            step_bytes = backend.gpu.peak_bytes(self._largest_step) if is_measured else 0
        backend.check_weights()
        return step_bytes

    def _check_kernels(self) -> None:
        backend, check, steps = self._backend, self._backend.kernel_check(), self._steps
        if self._parts.works("sample"):
            check_sampler(backend.gpu, self._parts, self._model.vocab_size, self._dtype)
        with backend.intercepting(check):
            for matrix in backend.packed_forms():
                check.begin_step()
                backend.run_matmuls(matrix)
            model_pass = ForwardPass(backend, self._model, self._config)
            for chunks in (steps.decodes(1), steps.mixed(), steps.decodes(self._config.max_sequences)):
                check.begin_step()
                model_pass.write(chunks)
                rows = len(chunks[0].token_ids)
                model_pass.batch.visible_ends[rows // 2 : rows] = chunks[0].end  # as in an image
                model_pass.run()
                model_pass.head.run(1)
        self.is_conclusive = check.is_conclusive

    def _check_graphs(self) -> bool:
        """Compares replays with passes in which each kernel ends before the next is launched."""
        model_pass, part = ForwardPass(self._backend, self._model, self._config), newest_mechanism()
        if not (isinstance(body := model_pass.body, GraphedRecording) and body.replays):
            return True
        for chunks in (*map(self._steps.decodes, (1, 3, self._config.max_sequences)), self._steps.mixed(11)):
            model_pass.write(chunks)
            with self._parts.blaming(part):
                model_pass.run()
                replayed = body.output.clone()
            with self._backend.intercepting(self._alone):
                body.run_with(len(replayed), {})
            self._parts.judge(part, relative_error(replayed, body.output), LIMITS[self._dtype])
            self.is_conclusive &= bool(body.output.isfinite().all())
        if self._parts.works(part):
            self._parts.errors["graphs"] = self._parts.errors[part]
        return self._parts.works(part)

    def _alone(self, part: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._backend.gpu.fence()()
        return method(*args, **kwargs)

    def _largest_step(self) -> None:
        """Captures the graphs, and runs two full steps, as one overlaps the next. Every row is penalized and scored."""
        model_pass: ForwardPass[Tensor] = ForwardPass(self._backend, self._model, self._config)
        chunks: list[Chunk] = self._steps.filled(len(model_pass.batch.token_ids))
        rows = sum(len(chunk.token_ids) for chunk in chunks)
        wanted = SamplingRow(Sampling(temperature=1, repetition_penalty=2), 0.5, array("i", [0]), logprobs=1)
        wanted.mask = b"\xff" * (self._model.vocab_size // 8 + 1)
        count = min(rows, len(model_pass.batch.logit_rows))
        for _ in range(2):
            list(model_pass.compute(chunks, list(range(count)), [wanted] * count))
