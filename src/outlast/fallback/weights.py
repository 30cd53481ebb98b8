"""Gives a checkpoint's tensors to transformers' loader, through the files that the engine holds open."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

from outlast.backends.torch.device import as_tensor
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import StoredTensor
from outlast.fallback.building import Blueprint
from outlast.models.loading.tensor_files import FLOAT_TYPES, TensorReader, check_tensor

_READABLE = (*FLOAT_TYPES, "I32", "I64")
_UNUSED = (
    r"\.(inv_freq|cos_cached|sin_cached|position_ids|masked_bias|causal_mask)$",  # buffers that follow from the config
    r"\.(attn|attention)\.bias$",  # an old name for the causal mask
    r"(^|\.)mtp",  # multi-token prediction
    r"(^|[._])(vision|visual|audio|multi_modal)[._]",
)


class Checkpoint:
    """Reads each tensor when the loader asks for it, so that converting a checkpoint needs no second copy of it."""

    def __init__(
        self, tensors: Mapping[str, StoredTensor], descriptors: Mapping[str, int], on_progress: Callable[[float], None]
    ) -> None:
        self._tensors, self._descriptors, self._on_progress = tensors, descriptors, on_progress
        self._digests: dict[str, bytes] = {}
        self._reading = threading.Lock()  # the loader's threads would share a descriptor's offset

    def digest(self) -> bytes:
        """A digest of the tensors that were read, whatever the order."""
        return xxhash.xxh3_128_digest(b"".join(name.encode() + each for name, each in sorted(self._digests.items())))

    def load(self, blueprint: Blueprint, dtype: torch.dtype) -> Any:
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or it reads ahead without bound
        module, report = blueprint.with_weights(dtype, {name: _Unread(self, name) for name in self._tensors})
        unused = _unused_tensors(blueprint.config.get_text_config())
        problems = {
            "lacks": report["missing_keys"],
            "has misshapen": [name for name, *_ in report["mismatched_keys"]],
            "has unexpected": [name for name in report["unexpected_keys"] if not unused.search(name)],
        }
        for problem, names in problems.items():
            if names:
                raise InvalidInputError(
                    f"The checkpoint is not a {type(module).__name__} with its config.json, since it {problem} tensors "
                    f"({len(names)}, such as {min(names)}).",
                    "model",
                )
        return module

    def read(self, name: str) -> Tensor:
        stored, reader = self._tensors[name], TensorReader(self._descriptors)
        check_tensor(name, stored, _READABLE, stored.shape)
        with self._reading:
            values = reader.stored(stored)
            self._digests[name] = reader.identity()
            self._on_progress(len(self._digests) / len(self._tensors))
        return as_tensor(values).view(stored.shape)


class _Unread:
    """Stands in for a slice of a safetensors file, which the loader reads by indexing it."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self._name = checkpoint, name

    def __getitem__(self, index: Any) -> Tensor:
        return self._checkpoint.read(self._name)[index]


def _unused_tensors(config: Any) -> re.Pattern[str]:
    """Some checkpoints store their multi-token-prediction layers after the last real one."""
    first, count = getattr(config, "num_hidden_layers", 0), getattr(config, "num_nextn_predict_layers", None) or 0
    return re.compile("|".join((*_UNUSED, *(rf"\blayers\.{first + at}\." for at in range(count)))))
