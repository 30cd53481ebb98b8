"""A model's identity: a digest of its recipe, followed by one of its weights' bytes.

The recipe is all else that decides the model's output. The bytes are hashed as the worker reads them anyway.
"""

import importlib
from pathlib import Path

import msgspec
import xxhash

from outlast import _native
from outlast.backends.cpu.backend import best_instruction_set
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.loading.tensor_files import version_of

_WAY_OUT = "so no request can go on. Put back what was there, or start the engine again"


def recipe_of(config: WorkerConfig, model: Decoder, backend_description: str) -> bytes:
    """A digest of the config, the quantization and the kernels' arithmetic. It must be the first worker's."""
    kernels = [config.instruction_set or best_instruction_set(), Path(_native.__file__).read_bytes()]
    if config.backend != "native":  # whose bits also depend on the device, the dtype and the threads
        kernels += [backend_description, str(importlib.import_module("torch").__version__)]
    parts = config.model.config, model.outline(), config.quantization, kernels
    recipe = xxhash.xxh3_128_digest(msgspec.msgpack.encode(parts, order="sorted"))
    if config.identity and not config.identity.startswith(recipe):
        raise InvalidInputError(f"The model's family or the kernels have changed since the start, {_WAY_OUT}.", "model")
    return recipe


def check_weights(config: WorkerConfig, identity: bytes) -> None:
    """A later worker must have read the first one's bytes. The first must have read files that stayed as they were."""
    versions = config.model.versions
    changed = [path for path, then in versions.items() if version_of(config.weight_files.get(path, path)) != then]
    if config.identity and identity != config.identity:
        where = f" in {changed[0]}" if changed else ""
        raise InvalidInputError(f"The model's weights{where} have changed since the start, {_WAY_OUT}.", "model")
    if changed and not config.identity:
        raise InvalidInputError(f"{changed[0]} has changed while it was being loaded: start again.", "model")
