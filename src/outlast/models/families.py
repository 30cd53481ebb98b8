"""Finds a model's family by the `model_type` in its config."""

from collections.abc import Callable

from outlast.common.errors import InvalidInputError
from outlast.common.messages import ModelSource
from outlast.models import llama
from outlast.models.decoder import Decoder

_FAMILIES = {"llama": llama.describe}


def find_family(model_type: str) -> Callable[[ModelSource], Decoder]:
    if model_type not in _FAMILIES:
        raise InvalidInputError(
            f"The model's type is {model_type!r}, which Outlast does not support. "
            f"Supported types: {', '.join(_FAMILIES)}.",
            "model",
        )
    return _FAMILIES[model_type]
