"""Turns a `ModelCode` into transformers' classes, and their failures into refusals."""

import contextlib
import importlib
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.fallback import ModelCode, refuse

# Given explicitly, since a config.json can name kernels on the Hub, which are code too.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


class UnservableError(Exception):
    """The model cannot be served rightly. The message says why, as a clause."""


class Blueprint(NamedTuple):
    model_class: Any
    config: Any

    def with_random_weights(self, dtype: torch.dtype) -> Any:
        return self.model_class._from_config(self.config, dtype=dtype, **_PLAIN).eval().requires_grad_(False)

    def with_weights(self, dtype: torch.dtype, tensors: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Also returns transformers' report of the tensors that do not fit."""
        module, report = self.model_class.from_pretrained(
            None,
            config=self.config,
            state_dict=tensors,
            dtype=dtype,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **_PLAIN,
        )
        return module.eval().requires_grad_(False), report


@contextlib.contextmanager
def blueprint_of(code: ModelCode) -> Iterator[Blueprint]:
    """Within the block, whatever the model's code raises is a refusal that names the model's type."""
    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        with tempfile.TemporaryDirectory(prefix="outlast_model_") as folder:
            yield _blueprint(code, Path(folder))
    except (InvalidInputError, MemoryError, torch.OutOfMemoryError):
        raise
    except UnservableError as error:
        refuse(code.model_type, str(error))
    except Exception as error:  # it is not our code
        refuse(code.model_type, f"its code failed with {type(error).__name__} ({' '.join(str(error).split())[:300]})")


def _blueprint(code: ModelCode, folder: Path) -> Blueprint:
    for name, content in {**code.files, "config.json": code.config.encode()}.items():
        (folder / name).write_bytes(content)
    if code.config_class:
        config = _own_class(folder, code.config_class).from_pretrained(folder)
    else:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config, "is_encoder_decoder", False):
        raise UnservableError("it is an encoder-decoder")
    if "." in code.model_class:
        model_class = _own_class(folder, code.model_class)
        model_class.register_for_auto_class("AutoModelForCausalLM")  # or its initializer may overwrite loaded weights
    else:
        model_class = getattr(transformers, code.model_class)
    text = config.get_text_config()
    for name in ("output_attentions", "output_hidden_states", "output_router_logits"):
        if getattr(text, name, False):
            setattr(text, name, False)
    return Blueprint(model_class, text if model_class.config_class is type(text) else config)


def _own_class(folder: Path, reference: str) -> Any:
    """Imports module.Name, with the folder as its package."""
    package = sys.modules.setdefault(folder.name, types.ModuleType(folder.name))
    package.__path__ = [str(folder)]
    module, _, name = reference.rpartition(".")
    return getattr(importlib.import_module(f"{folder.name}.{module}"), name)
