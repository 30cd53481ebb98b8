"""A model that runs on transformers' code, as plain data."""

from typing import NoReturn

from msgspec import Struct

from outlast.common.errors import InvalidInputError


class ModelCode(Struct, frozen=True):
    """All that builds a model's modules. It is held by value, so files that change later cannot reach a new worker."""

    model_type: str
    config: str  # config.json, with the user's overrides
    model_class: str  # a name in transformers, or module.Name in `files`
    config_class: str = ""  # module.Name in `files`, unless the config is transformers' own
    files: dict[str, bytes] = {}  # the Python files that came with the model, and only with trust_remote_code


class TracedAttention(Struct, frozen=True):
    """One call of the attention function."""

    heads: int
    kv_heads: int
    head_dim: int  # the wider of a key and a value
    window: int
    has_sinks: bool


class Trace(Struct, frozen=True):
    """What a forward pass without weights has shown."""

    layers: tuple[TracedAttention, ...]
    body: str  # the name of the module that returns the last hidden states
    hidden_size: int
    widest: int  # the most activations that one token has in one tensor
    vocab_size: int
    parameters: int
    context_length: int
    limited_by: str  # why no sequence may be longer, if there is such a reason


class Fallback(Struct, frozen=True):
    code: ModelCode
    trace: Trace


def refuse(model_type: str, why: str) -> NoReturn:
    raise InvalidInputError(
        f"The model's type is {model_type!r}, which Outlast does not support on transformers' model code: {why}.",
        "model",
    )
