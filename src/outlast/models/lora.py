"""Reads a PEFT LoRA adapter, and matches its tensors with a model's matrices."""

import functools
import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from outlast.backends.weights import LowRank, Matrix
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.worker_config import Adapter, StoredTensor
from outlast.models.config import read_json
from outlast.models.decoder import Decoder
from outlast.models.tensor_files import FLOAT_TYPES, TensorReader, index_tensors

CONFIG_FILE, WEIGHTS_FILE = FILES = ["adapter_config.json", "adapter_model.safetensors"]

_WRAPPERS = {"base_model", "model", "language_model", "text_model", "transformer"}
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# Each makes the adapter more than a low-rank sum over an unchanged base.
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
)
_REMEMBERED_FILES = 2048
_MERGE = "merge it into the model with PEFT"
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class _Term(NamedTuple):
    matrix: Matrix
    first_output: int
    down: StoredTensor
    up: StoredTensor
    scale: float


def _refuse(folder: object, why: str) -> NoReturn:
    raise InvalidInputError(f"The LoRA adapter in {folder} {why}.", "lora_request")


def stamped(folder: Path) -> Adapter:
    """The adapter that is in the folder now. Its files are hashed again only if they may have changed."""
    try:
        return Adapter(str(folder), b"".join(_digest_of(folder / name) for name in FILES))
    except OSError as error:
        hint = ": save it again with safe_serialization=True" if (folder / "adapter_model.bin").exists() else ""
        _refuse(folder, f"has no readable {Path(error.filename or WEIGHTS_FILE).name}{hint}")


def _digest_of(path: Path) -> bytes:
    stat = path.stat()  # a copy may keep the time of modification, but not the time of change
    return _digest_of_version(path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


@functools.lru_cache(_REMEMBERED_FILES)
def _digest_of_version(path: Path, version: object) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class AdapterFiles:
    """Building one checks the adapter against the model, and reads no values."""

    def __init__(self, adapter: Adapter, model: Decoder) -> None:
        self._adapter, folder = adapter, Path(adapter.folder)
        self._check_unchanged()
        config = read_json(folder / CONFIG_FILE)
        self._check_kind(config)
        factors: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in index_tensors([str(folder / WEIGHTS_FILE)]).items():
            if any(re.search(pattern, name) for pattern in model.unused_tensors):
                continue  # such as the tower of a model that runs on text alone
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match[1].removeprefix("base_model.model."), {})[match[2]] = tensor
            elif not name.endswith("lm_head.base_layer.weight"):  # PEFT saves the frozen head beside its adapter
                _refuse(folder, f"has {name}, and Outlast adapts only the language model's linear layers")
        if not factors:
            _refuse(folder, "has no tensors")
        targets = _targets(model)
        self._terms = [self._match(module, pair, targets, config) for module, pair in factors.items()]
        self.rank = max(term.down.shape[0] for term in self._terms)

    def read(self) -> list[LowRank]:
        reader = TensorReader()
        terms = [
            LowRank(matrix, first_output, reader.floats(down), reader.floats(up) * np.float32(scale))
            for matrix, first_output, down, up, scale in self._terms
        ]
        self._check_unchanged()
        return terms

    def _check_unchanged(self) -> None:
        if stamped(Path(self._adapter.folder)) != self._adapter:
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
        pair: Mapping[str, StoredTensor],
        targets: Mapping[str, tuple[Matrix, int, int]],
        config: Mapping[str, Any],
    ) -> _Term:
        folder = self._adapter.folder
        if (target := targets.get(_unwrapped(module))) is None:
            _refuse(folder, f"adapts {module}, which is no linear layer of this language model: {_MERGE}")
        if len(pair) < 2:
            _refuse(folder, f"has only one of the two factors for {module}")
        (matrix, first_output, outputs), down, up = target, pair["A"], pair["B"]
        rank = max((*down.shape, 1)[0], 1)
        if (down.shape, up.shape) != ((rank, matrix.inputs), (outputs, rank)):
            _refuse(
                folder, f"was made for another model: its {module} does not have {outputs} x {matrix.inputs} weights"
            )
        if not {down.dtype, up.dtype} <= set(FLOAT_TYPES):
            _refuse(folder, f"stores {module} as {down.dtype}, and not as floats")
        alpha = checks.number(f"lora_alpha in {CONFIG_FILE}", self._alpha(module, config), -1e30, 1e30)
        return _Term(matrix, first_output, down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))

    def _alpha(self, module: str, config: Mapping[str, Any]) -> Any:
        try:
            patterns = checks.mapping("alpha_pattern", config.get("alpha_pattern")).items()
            matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return next(matching, config.get("lora_alpha", 8))
        except re.error as error:
            _refuse(self._adapter.folder, f"has an alpha_pattern that is no regular expression ({error})")


def _unwrapped(module: str) -> str:
    return ".".join(part for part in module.split(".") if part not in _WRAPPERS)


def _targets(model: Decoder) -> dict[str, tuple[Matrix, int, int]]:
    """Each module's matrix, its first output there, and its outputs."""
    targets = {"lm_head": (model.head, 0, model.head.outputs)}
    for matrix in model.dense_matrices():
        first_output = 0
        for name, outputs in matrix.parts:
            targets[_unwrapped(name.removesuffix(".weight"))] = matrix, first_output, outputs
            first_output += outputs
    return targets
