"""Finds the code for a model without a family, and has a subprocess trace it. This process runs none of that code."""

import importlib
import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from outlast.common import checks, environment
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.fallback import ModelCode, Trace, refuse
from outlast.frontend.hub.repository import Repository
from outlast.models.config import overridden, read_json

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText")


def find_code(
    repository: Repository, folder: Path, overrides: Mapping[str, Any], code_revision: str | None
) -> ModelCode:
    """Prefers transformers' own class to code that came with the model, which tends to be older."""
    config = _overridden(read_json(folder / "config.json"), overrides)
    model_type, named = str(config.get("model_type")), checks.listed("architectures", config.get("architectures") or ())
    built_in, auto_map = _built_in_classes(model_type), checks.mapping("auto_map", config.get("auto_map"))
    own = next((str(auto_map[name]) for name in _AUTO_CLASSES if name in auto_map), None)
    if not own or _bare(own) in map(_bare, built_in):
        if not built_in:
            refuse(model_type, "the installed transformers has no causal language model of that type")
        return ModelCode(
            model_type, json.dumps(config), next((name for name in built_in if name in named), built_in[0])
        )
    if not repository.trust_remote_code:
        raise InvalidInputError(
            f"The model's type is {model_type!r}, and it needs code that came with it ({own}): read that code, and "
            "set trust_remote_code (--trust-remote-code) to run it.",
            "trust_remote_code",
        )
    elsewhere, _, model_class = own.rpartition("--")
    if elsewhere or code_revision:
        folder = replace(repository, name=elsewhere or repository.name, revision=code_revision).folder()
    files = {path.name: path.read_bytes() for path in sorted(folder.glob("*.py"))}
    config_class = str(auto_map.get("AutoConfig", "")).rpartition("--")[2]
    return ModelCode(model_type, json.dumps(config), model_class, config_class, files)


def trace(code: ModelCode) -> Trace:
    command, message = [sys.executable, "-P", "-m", "outlast.fallback"], msgspec.json.encode(code)
    done = subprocess.run(command, input=message, capture_output=True, env=environment.for_children())
    if done.returncode or not done.stdout:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        refuse(code.model_type, f"the process that examines it failed ({cause})")
    answer: Trace | str = msgspec.json.decode(done.stdout, type=Trace | str)
    if isinstance(answer, str):
        raise InvalidInputError(answer, "model")
    return answer


def _bare(reference: str) -> str:
    """A class's name, without the differences in spelling that it may get on its way into transformers."""
    return reference.rpartition(".")[2].replace("_", "").lower()


def _built_in_classes(model_type: str) -> list[str]:
    # Without PyTorch, an import statement would get a stand-in for this module.
    modeling_auto = importlib.import_module("transformers.models.auto.modeling_auto")
    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return [table[model_type] for table in tables if model_type in table]


def _overridden(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies overrides. Unlike a family's config, this one keeps RoPE's settings for each kind of layer."""
    if isinstance(text := saved.get("text_config"), Mapping):
        shared = {name: value for name, value in overrides.items() if name not in ("model_type", "text_config")}
        inner = _overridden(text, shared | checks.mapping("text_config", overrides.get("text_config")))
        return {**saved, **overrides, "text_config": inner}
    rope = saved.get("rope_parameters")
    if not (isinstance(rope, Mapping) and overrides.keys() & {"rope_scaling", "rope_theta"}):
        return {**saved, **overrides}
    if any(isinstance(each, Mapping) for each in rope.values()):
        raise InvalidInputError(
            "This model sets RoPE for each kind of layer: override rope_parameters, in hf_overrides.", "hf_overrides"
        )
    return overridden(saved, overrides)
