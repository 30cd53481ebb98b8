"""A model's identity: a digest of its configuration, followed by a digest of its weights.

The configuration is everything but the weights that determines the output. The weights are hashed while they load.
"""

import importlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
import xxhash

from outlast import _native
from outlast.backends.cpu.backend import best_instruction_set
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.models.loading.tensor_files import version_of

_ADVICE = "so no request can go on. Put back what was there, or start the engine again"


def config_digest_of(config: WorkerConfig, model: Decoder, backend_description: str) -> bytes:
    """Hashes the config, the quantization and the kernels, and checks the digest against the first worker's."""
    kernels = [config.instruction_set or best_instruction_set(), Path(_native.__file__).read_bytes()]
    if config.backend != "native":  # other backends' results also depend on the device, dtype and threads
        kernels += [backend_description, str(importlib.import_module("torch").__version__)]
    if fallback := config.model.fallback:
        kernels += [msgspec.msgpack.encode(fallback), importlib.import_module("transformers").__version__]
    parts = config.model.config, model.outline(), config.quantization, config.cache_bits, kernels
    digest = xxhash.xxh3_128_digest(msgspec.msgpack.encode(parts, order="sorted"))
    if config.identity and not config.identity.startswith(digest):
        raise InvalidInputError(f"The model's family or the kernels have changed since the start, {_ADVICE}.", "model")
    return digest


def joined_identity(parts: Sequence[bytes]) -> bytes:
    """The identity of a model whose weights were read in parts, each with an identity of its own."""
    half = len(parts[0]) // 2
    return parts[0][:half] + xxhash.xxh3_128_digest(b"".join(part[half:] for part in parts))


def check_weights(config: WorkerConfig, identity: bytes) -> None:
    """Checks that a restarted worker read the same weights, or that no file changed during the first load."""
    versions = config.model.versions
    changed = [path for path, then in versions.items() if version_of(config.weight_files.get(path, path)) != then]
    if config.identity and identity != config.identity:
        where = f" in {changed[0]}" if changed else ""
        raise InvalidInputError(f"The model's weights{where} have changed since the start, {_ADVICE}.", "model")
    if changed and not config.identity:
        raise InvalidInputError(f"{changed[0]} has changed while it was being loaded: start again.", "model")
