"""Loads a traced model in a worker."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from outlast.backends.batch import Floats
from outlast.backends.protocol import Backend
from outlast.backends.torch.backend import TorchBackend
from outlast.backends.torch.device import Device
from outlast.backends.weights import Weight, WeightReader
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.progress import ProgressPage
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.common.logs import gib
from outlast.fallback.building import Blueprint, blueprint_of
from outlast.fallback.forward import PagedForward
from outlast.fallback.interface import Call, Pluggable
from outlast.fallback.self_check import SelfCheck
from outlast.fallback.weights import Checkpoint
from outlast.models.traced import TracedDecoder


def load(
    config: WorkerConfig,
    decoder: TracedDecoder,
    backend: Backend[Any],
    progress: ProgressPage,
    on_loaded: Callable[[float], None],
) -> tuple[TracedDecoder, bytes]:
    """Returns a decoder that runs, and the digest of its weights."""
    source, fallback, dtype = config.model, config.model.fallback, getattr(torch, config.dtype)
    assert fallback
    is_on_gpu = backend.traits.gpu_memory_bytes is not None
    if is_on_gpu and (weight_bytes := decoder.parameters * dtype.itemsize) > config.memory_bytes:
        raise InvalidInputError(
            f"transformers loads the model's {gib(weight_bytes)} into the CPU's memory on their way to the GPU, and "
            f"{gib(config.memory_bytes)} is available: free some memory, or use a smaller model.",
            "model",
        )
    checkpoint, device = Checkpoint(source.tensors, config.weight_files, on_loaded), Device(("cpu", "cuda")[is_on_gpu])
    with blueprint_of(fallback.code) as blueprint:
        torch.manual_seed(0)  # every worker must make up the same dummy weights
        module = blueprint.with_random_weights(dtype) if source.is_dummy else checkpoint.load(blueprint, dtype)
        if fallback.code.files:
            _compute_buffers(module, blueprint, dtype)
        model = Pluggable(module.to(device.place))
        forward = PagedForward(model, fallback.trace.body, decoder)
        decoder, sinks = dataclasses.replace(decoder, forward=forward), _Sinks(model, forward, device)
        sinks.load_into(backend)
        if not config.identity:  # a later worker has the same identity, or does not start
            scratch = TorchBackend(dtype=config.dtype, threads=config.threads, progress=progress, device=device)
            sinks.load_into(scratch)
            SelfCheck(model, decoder, config.max_model_len, dtype, device.place).run(scratch)
    return decoder, checkpoint.digest()


def _compute_buffers(module: Any, blueprint: Blueprint, dtype: torch.dtype) -> None:
    """Fills the buffers that no checkpoint holds, such as RoPE's frequencies.

    transformers' loader leaves them to `_init_weights`, and code written for version 4 sets them in `__init__` alone.
    """

    def without_values(owner: Any, name: str, parameter: Tensor) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(without_values):
        computed = dict(blueprint.with_random_weights(dtype).named_buffers(remove_duplicate=False))
    stored = module.state_dict().keys()
    for name, buffer in module.named_buffers():
        if name not in stored:
            buffer.copy_(computed[name])


class _Sinks:
    """The model's attention sinks: the only weights that the backend needs."""

    def __init__(self, model: Pluggable, forward: PagedForward, device: Device) -> None:
        self._values: dict[Weight, Floats] = {}
        layers, one_token = iter(forward.layers), torch.zeros(1, dtype=torch.long, device=device.place)

        def note(call: Call) -> Tensor:
            if sinks := next(layers)[0].sinks:
                self._values[sinks] = call.options["s_aux"].float().flatten().cpu().numpy()
            return call.attend_to_self()

        model.run(one_token, one_token, note)

    def load_into(self, backend: Backend[Any]) -> None:
        backend.load_weights(list(self._values), cast(WeightReader, self))  # vectors need only `read`

    def read(self, weight: Weight) -> Iterator[tuple[int, Floats]]:
        yield 0, self._values[weight]
