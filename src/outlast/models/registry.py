"""Finds a model's family: the user's choice, else an installed package's entry point, else a built-in one."""

import dataclasses
import functools
import os
import pkgutil
import runpy
from collections.abc import Mapping
from typing import Any

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.decoder import Decoder
from outlast.models.families import built_in_path
from outlast.models.family import Family
from outlast.models.traced import traced_decoder
from outlast.models.vision import VisionFamily

ENTRY_POINT_GROUP = "outlast.families"


def has_family(model_type: str) -> bool:
    try:
        _registered_path(model_type)
    except InvalidInputError:
        return False
    return True


def _registered_path(model_type: str) -> str:
    from importlib import metadata  # slow, and no worker needs it

    installed = metadata.entry_points(group=ENTRY_POINT_GROUP, name=model_type)
    return next((entry.value for entry in installed), None) or built_in_path(model_type)


def family_path(config: Mapping[str, Any], given: object = None) -> str:
    """Returns the family's import path, in a form that the worker process can import too."""
    if isinstance(given, type):
        given = f"{given.__module__}:{given.__qualname__}"
    model_type = str(config.get("model_type"))
    given = given or _registered_path(model_type)
    place, _, name = str(given).rpartition(":")
    if place in ("", "__main__"):
        raise InvalidInputError(
            f"model_family is {given!r}, which the worker cannot import: give package.module:Name or file.py:Name, "
            "apart from the main script.",
            "model_family",
        )
    path = f"{os.path.abspath(place) if place.endswith('.py') else place}:{name}"
    load_family(path)
    return path


@functools.cache
def load_family(path: str) -> type[Family | VisionFamily]:
    place, _, name = path.rpartition(":")
    try:
        family = runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(path)
    except Exception as error:  # it is the user's code
        raise InvalidInputError(f"The model family {path} cannot be imported: {error!r}.", "model_family") from error
    if not (isinstance(family, type) and issubclass(family, Family | VisionFamily)):
        raise InvalidInputError(
            f"The model family {path} must subclass Family or VisionFamily, from outlast.models.", "model_family"
        )
    return family


def is_encoder(source: ModelSource) -> bool:
    family = None if source.fallback else load_family(source.family)
    return bool(family and issubclass(family, Family) and family.is_encoder(source.config))


def describe(source: ModelSource) -> tuple[Family | VisionFamily | None, Decoder]:
    if source.fallback:
        return None, traced_decoder(source.fallback, source.max_model_len)
    try:
        family = load_family(source.family)(source)
        if isinstance(family, VisionFamily) and not family.has_tower():
            family = family.text
        model = family.describe()
        if model.predictor and not source.uses_predictor:
            model = dataclasses.replace(model, predictor=None)
        if source.pooler:
            model = (family.text if isinstance(family, VisionFamily) else family).with_pooler(model, source.pooler)
        return family, model.without_tower() if source.is_text_only else model
    except InvalidInputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        name = source.family.rpartition(":")[2]
        raise InvalidInputError(f"config.json does not describe a {name} model: {error!r}.", "model") from error
