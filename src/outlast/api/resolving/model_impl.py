"""Decides whether a model runs on transformers' code, and refuses the options that cannot work there."""

import importlib.machinery
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outlast.api.args import EngineArgs
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.fallback import Fallback, refuse
from outlast.common.logs import logger, warn_once
from outlast.frontend.hub import model_code
from outlast.frontend.hub.repository import Repository
from outlast.models.families import built_in_path, built_in_types
from outlast.models.registry import family_path, has_family, load_family
from outlast.models.vision import VisionFamily

_OLDEST_TRANSFORMERS = 5, 0
# The values of these options that need no family.
_WITHOUT_FAMILY = {
    "backend": ("auto", "torch"),
    "instruction_set": (),
    "quantization": (),
    "kv_cache_dtype": ("auto",),
    "enable_lora": (),
    "model_family": (),
}


def asked(args: EngineArgs) -> str:
    return str(checks.one_of("model_impl", args.model_impl or "auto", ("auto", "vllm", "transformers")))


def fall_back(
    args: EngineArgs, overrides: Mapping[str, Any], repository: Repository, folder: Path, config: Mapping[str, Any]
) -> Fallback | None:
    """Returns None if a family is to run the model. It needs no weights, so a refusal comes before their download."""
    model_type, why = str(config.get("model_type")), "model_impl asks for it"
    if asked(args) != "transformers":
        if asked(args) == "vllm" or args.model_family or not (lacking := _type_without_family(config)):
            return None
        why = f"Outlast has no family for {lacking!r}"
    subject = f"The model runs on transformers' model code, since {why}"
    _require_packages(subject)
    code = model_code.find_code(repository, folder, overrides, args.code_revision)
    if settings := config["quantization_config"]:
        method = settings.get("quant_method", "a method that its config does not name")
        refuse(model_type, f"it is quantized with {method}, so take a checkpoint of 16 or 32 bits")
    for name, usable in _WITHOUT_FAMILY.items():
        if (value := getattr(args, name)) and value not in usable:
            raise InvalidInputError(f"{subject}, and {name}={value} is not supported there: leave it out.", name)
    trace = model_code.trace(code)
    limit = f" Sequences have at most {trace.context_length:,} tokens: {trace.limited_by}." * bool(trace.limited_by)
    logger.warning("%s. That path is slower, and takes only text.%s", subject, limit)
    if args.mm_processor_kwargs:
        warn_once("mm_processor_kwargs is ignored: on transformers' model code, a model takes no images.")
    return Fallback(code, trace)


def _type_without_family(config: Mapping[str, Any]) -> str | None:
    """The model's type, or its text model's if a built-in vision-language family takes whichever the config names."""
    if not has_family(model_type := str(config.get("model_type"))):
        return model_type
    if (path := family_path(config)) not in map(built_in_path, built_in_types()):
        return None
    family, text = load_family(path), config.get("text_config")
    if issubclass(family, VisionFamily) and not family.text_family and isinstance(text, Mapping):
        return None if text.get("model_type") in (None, *built_in_types()) else str(text["model_type"])
    return None


def _require_packages(subject: str) -> None:
    # importlib.util.find_spec would look in sys.modules, where the `outlast` command blocks torch.
    if not importlib.machinery.PathFinder.find_spec("torch"):
        raise InvalidInputError(f"{subject}. That needs PyTorch: `pip install torch`.", "model")
    from transformers import __version__ as installed

    if tuple(map(int, installed.split(".")[:2])) < _OLDEST_TRANSFORMERS:
        needed = "{}.{}".format(*_OLDEST_TRANSFORMERS)
        raise InvalidInputError(
            f"{subject}. That needs transformers {needed} or later, and {installed} is installed: "
            "`pip install --upgrade transformers`.",
            "model",
        )
