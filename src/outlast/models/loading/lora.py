"""Reads a PEFT LoRA adapter, and matches its tensors with a model's matrices."""

import functools
import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from outlast.backends.protocol import TowerOps
from outlast.backends.weights import LoraWeights, Matrix
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import Adapter, StoredTensor
from outlast.models.config import read_json
from outlast.models.decoder import Decoder, parts_of
from outlast.models.loading.checkpoint import located_parts
from outlast.models.loading.tensor_files import FLOAT_TYPES, TensorReader, index_tensors

CONFIG_FILE, WEIGHTS_FILE = FILES = ["adapter_config.json", "adapter_model.safetensors"]

_WRAPPERS = {"backbone", "base_model", "model", "language_model", "text_model", "transformer"}
_TENSOR = re.compile(r"(.+)\.(?:lora_(?:embedding_)?([AB])(?:\.weight)?|base_layer\.weight)")
# PEFT options that make an adapter more than a low-rank update to an unchanged base model.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "use_bdlora",
)
_CACHED_DIGESTS = 2048
_COMPARED_ROWS = 2048
_ROUNDING_ERROR = 0.3  # relative to a row's norm: above 4-bit quantization error, below a new token's difference
_MERGE = "merge it into the model with PEFT"
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


class _Target(NamedTuple):
    matrix: Matrix
    first_output: int
    outputs: int
    is_lookup: bool = False


class _AdaptedModule(NamedTuple):
    module: str
    target: _Target
    down: StoredTensor
    up: StoredTensor
    scale: float
    base: StoredTensor | None  # the base weights that it was trained on, if they were saved too


def _refuse(folder: object, why: str) -> NoReturn:
    raise InvalidInputError(f"The LoRA adapter in {folder} {why}.", "lora_request")


def identify_adapter(folder: Path) -> Adapter:
    """Identifies the adapter that is in the folder now. Its files are rehashed only if they may have changed."""
    try:
        return Adapter(str(folder), b"".join(_digest_of(folder / name) for name in FILES))
    except OSError as error:
        hint = ": save it again with safe_serialization=True" if (folder / "adapter_model.bin").exists() else ""
        _refuse(folder, f"has no readable {Path(error.filename or WEIGHTS_FILE).name}{hint}")


def _digest_of(path: Path) -> bytes:
    stat = path.stat()  # a copy may preserve mtime, but not ctime
    return _digest_of_version(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


@functools.lru_cache(_CACHED_DIGESTS)
def _digest_of_version(path: Path, version: object) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class AdapterFiles:
    """A LoRA adapter's files. The constructor checks them against the model without reading any weights."""

    def __init__(self, adapter: Adapter, model: Decoder) -> None:
        self._adapter, folder = adapter, Path(adapter.folder)
        self._check_unchanged()
        config = read_json(folder / CONFIG_FILE)
        self._check_kind(config)
        modules: dict[str, dict[str, StoredTensor]] = {}
        targets = _targets(model)
        for name, tensor in index_tensors([str(folder / WEIGHTS_FILE)]).items():
            match = _TENSOR.fullmatch(name)
            is_target = match and _unwrapped(match[1]) in targets
            if not is_target and any(re.search(pattern, name) for pattern in model.unused_tensors):
                continue  # such as the vision encoder of a model that runs on text alone
            if not match:
                _refuse(folder, f"has {name}, and Outlast adapts only linear layers and embeddings: {_MERGE}")
            modules.setdefault(match[1].removeprefix("base_model.model."), {})[match[2] or "base"] = tensor
        if not modules:
            _refuse(folder, "has no tensors")
        self._modules = [self._match(module, tensors, targets, config) for module, tensors in modules.items()]
        for each in self._modules:
            if each.target.is_lookup and each.target.matrix in parts_of(model.tower):
                _refuse(folder, f"adapts {each.module}, which the vision encoder reads too: {_MERGE}")
        self.rank = max(each.down.shape[0] for each in self._modules)

    def check_base(self, ops: TowerOps[Any]) -> None:
        """Refuses an adapter whose saved embedding or LM head differs from the model's: PEFT would use that copy."""
        for module, (matrix, *_), *_, base in self._modules:
            if not base:
                continue
            for start in range(0, matrix.outputs, _COMPARED_ROWS):
                ids = np.arange(start, min(start + _COMPARED_ROWS, matrix.outputs), dtype=np.int32)
                ours = ops.values(ops.embed(matrix, ids))
                errors, sizes = np.linalg.norm([TensorReader().floats(base, start, len(ids)) - ours, ours], axis=2)
                if len(others := ids[errors > _ROUNDING_ERROR * np.maximum(sizes, sizes.mean())]):
                    self._check_unchanged()
                    _refuse(
                        self._adapter.folder, f"has another {module} than the model, as at token {others[0]}: {_MERGE}"
                    )

    def read(self) -> list[LoraWeights]:
        reader = TensorReader()
        low_ranks = [
            LoraWeights(matrix, first_output, reader.floats(down), reader.floats(up) * np.float32(scale), is_lookup)
            for _, (matrix, first_output, _, is_lookup), down, up, scale, _ in self._modules
        ]
        self._check_unchanged()
        return low_ranks

    def _check_unchanged(self) -> None:
        if identify_adapter(Path(self._adapter.folder)) != self._adapter:
            _refuse(self._adapter.folder, "has changed since the request began: send the request again")

    def _check_kind(self, config: Mapping[str, Any]) -> None:
        folder = self._adapter.folder
        if (kind := config.get("peft_type", "LORA")) != "LORA":
            _refuse(folder, f"is of the type {kind}, which Outlast does not support")
        used = [name for name in _UNSUPPORTED if config.get(name)]
        if config.get("bias", "none") != "none":
            used.append("bias")
        if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
            used.append(f"init_lora_weights={config['init_lora_weights']}")
        if used:
            _refuse(folder, f"uses {used[0]}, which Outlast does not support: {_MERGE}")

    def _match(
        self,
        module: str,
        tensors: Mapping[str, StoredTensor],
        targets: Mapping[str, _Target],
        config: Mapping[str, Any],
    ) -> _AdaptedModule:
        folder = self._adapter.folder
        if (target := targets.get(_unwrapped(module))) is None:
            _refuse(folder, f"adapts {module}, which is no linear layer or embedding of this language model: {_MERGE}")
        if not {"A", "B"} <= tensors.keys():
            _refuse(folder, f"lacks one of the two factors for {module}")
        (matrix, _, outputs, is_lookup), down, up, base = target, tensors["A"], tensors["B"], tensors.get("base")
        rank = max((*down.shape, 1)[0], 1)
        inputs, width = (outputs, matrix.inputs) if is_lookup else (matrix.inputs, outputs)
        fits_base = not base or base.shape == (matrix.outputs, matrix.inputs)
        if (down.shape, up.shape) != ((rank, inputs), (width, rank)) or not fits_base:
            _refuse(
                folder, f"was made for another model: its {module} does not have {outputs} x {matrix.inputs} weights"
            )
        if others := {tensor.dtype for tensor in tensors.values()} - set(FLOAT_TYPES):
            _refuse(folder, f"stores {module} as {min(others)}, and not as floats")
        alpha = checks.number(f"lora_alpha in {CONFIG_FILE}", self._alpha(module, config), -1e30, 1e30)
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        return _AdaptedModule(module, target, down, up, scale, base)

    def _alpha(self, module: str, config: Mapping[str, Any]) -> Any:
        try:
            patterns = checks.mapping("alpha_pattern", config.get("alpha_pattern")).items()
            matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return next(matching, config.get("lora_alpha", 8))
        except re.error as error:
            _refuse(self._adapter.folder, f"has an alpha_pattern that is no regular expression ({error})")


def _unwrapped(module: str) -> str:
    return ".".join(part for part in module.split(".") if part not in _WRAPPERS)


def _targets(model: Decoder) -> dict[str, _Target]:
    """The adaptable matrices by module name. A tied matrix has two names, and each is adapted independently."""
    embeddings = {"embed_tokens": model.embedding, "wte": model.embedding, "wpe": model.position_embedding}
    matrices = model.dense_matrices()
    if model.layer_inputs:
        embeddings["embed_tokens_per_layer"] = model.layer_inputs.embedding
        matrices.append(model.layer_inputs.projection)
    targets = {name: _Target(table, 0, table.outputs, True) for name, table in embeddings.items() if table}
    targets["lm_head"] = _Target(model.head, 0, model.head.outputs)
    for matrix in matrices:
        for name, first_output, outputs in located_parts(matrix):
            targets[_unwrapped(name.removesuffix(".weight"))] = _Target(matrix, first_output, outputs)
    return targets
