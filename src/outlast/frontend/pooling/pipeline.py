"""Reads what surrounds a model's layers from its sentence-transformers files, in their older and newer layouts."""

import json
import os
import typing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import HeadActivation, HeadLayer, PoolingMode, StoredTensor
from outlast.frontend.hub.repository import Repository
from outlast.models.config import read_json
from outlast.models.loading.pickles import index_pickles
from outlast.models.loading.tensor_files import index_tensors, version_of

MODULES = "modules.json"
_OLDER_MODES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, HeadActivation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
# Each module, and those that it may follow.
_ORDER = {
    "Transformer": ("",),
    "Pooling": ("Transformer",),
    "LogitScore": ("Transformer",),
    **dict.fromkeys(("Dense", "LayerNorm", "Dropout", "Normalize"), ("Pooling", "Dense", "LayerNorm", "Dropout")),
}
_TASKS = ("feature-extraction", "sequence-classification", "text-generation")


@dataclass
class Pipeline:
    files: list[Path] = field(default_factory=list)  # all that it was read from, but for weights
    modes: tuple[PoolingMode, ...] = ()
    layers: list[HeadLayer] = field(default_factory=list)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # of those layers
    versions: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of those tensors' files
    token_ids: tuple[int, ...] = ()  # those whose logits give a score
    contrast: tuple[float, ...] = ()
    is_cross_encoder: bool = False
    normalizes: bool = True
    activation: str | None = None  # a cross-encoder's, as a class of PyTorch
    max_length: int | None = None
    dimensions: int | None = None
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    template_options: dict[str, Any] | None = None  # if texts go through the chat template


def read_pipeline(repository: Repository, folder: Path, *, with_weights: bool) -> Pipeline:
    """`repository` must be pinned to the commit of `folder`."""
    pipeline, previous = Pipeline([folder / MODULES], normalizes=False), ""
    _read_model(pipeline, _optional(pipeline, folder / "config_sentence_transformers.json"))
    for kind, path in _modules(folder / MODULES):
        if previous not in _ORDER[kind] or (kind == "Transformer") == bool(path):
            _refuse(f"has a {kind} module in a place where Outlast does not run one")
        previous, name = kind, f"{path}/config.json"
        if kind == "Transformer":
            _read_transformer(pipeline, _optional(pipeline, folder / "sentence_bert_config.json"))
        elif kind == "Normalize":
            pipeline.normalizes = True
        elif kind != "Dropout":
            pipeline.files.append(_fetch(repository, folder, name))
            config = read_json(pipeline.files[-1])
            if kind == "Pooling":
                _read_pooling(pipeline, config, name)
            elif kind == "LogitScore":
                _read_logit_score(pipeline, config, name)
            else:
                pipeline.layers.append(_dense(config, path) if kind == "Dense" else _layer_norm(config, path))
                if with_weights:
                    _index_weights(pipeline, repository, folder, path)
    if not (pipeline.modes or pipeline.is_cross_encoder):
        _refuse("has no Pooling module")
    return pipeline


def _modules(path: Path) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    try:
        modules = [(str(each["type"]), str(each["path"])) for each in json.loads(path.read_bytes())]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InvalidInputError(f"{path} is not a list of modules ({error!r}): download it again.", "model") from None
    for kind, place in modules:
        if not kind.startswith("sentence_transformers.") or kind.rpartition(".")[2] not in _ORDER:
            _refuse(f"has the module {kind[:100]!r}, and Outlast runs only {', '.join(_ORDER)}")
        if PurePosixPath(place).is_absolute() or ".." in PurePosixPath(place).parts:
            _refuse(f"names the folder {place[:100]!r}, which is outside the model's own")
    return [(kind.rpartition(".")[2], place) for kind, place in modules]


def _read_model(pipeline: Pipeline, config: dict[str, Any]) -> None:
    where = "in config_sentence_transformers.json"
    kind = config.get("model_type") or "SentenceTransformer"
    checks.one_of(f"model_type {where}", kind, ("SentenceTransformer", "CrossEncoder"))
    pipeline.is_cross_encoder, pipeline.activation = kind == "CrossEncoder", config.get("activation_fn")
    for name, text in checks.mapping(f"prompts {where}", config.get("prompts")).items():
        pipeline.prompts[name] = checks.text(f"prompts {where}", text or "")
    if default := config.get("default_prompt_name"):
        checks.one_of(f"default_prompt_name {where}", default, tuple(pipeline.prompts))
        pipeline.default_prompt = pipeline.prompts[default]
    if dimensions := config.get("truncate_dim"):
        pipeline.dimensions = checks.integer(f"truncate_dim {where}", dimensions, 1)


def _read_transformer(pipeline: Pipeline, config: dict[str, Any]) -> None:
    where = "in sentence_bert_config.json"
    checks.one_of(f"transformer_task {where}", config.get("transformer_task", _TASKS[0]), _TASKS)
    processing = checks.mapping(f"processing_kwargs {where}", config.get("processing_kwargs"))
    options = checks.mapping(f"processing_kwargs {where}", processing.pop("chat_template", None))
    refused = [name for name in ("query_length", "document_length", "query_expansion") if config.get(name)]
    for name in refused + [f"processing_kwargs.{kind}" for kind in ("text", "common") if processing.get(kind)]:
        checks.unsupported(f"{name} {where}", "such setting")
    if length := config.get("max_seq_length"):
        pipeline.max_length = checks.integer(f"max_seq_length {where}", length, 2)
    pipeline.lowercases = bool(config.get("do_lower_case"))
    if "message" in checks.mapping(f"modality_config {where}", config.get("modality_config")):
        pipeline.template_options = options


def _read_pooling(pipeline: Pipeline, config: dict[str, Any], name: str) -> None:
    given = config.get("pooling_mode") or [mode for key, mode in _OLDER_MODES.items() if config.get(key)] or "mean"
    modes = given if isinstance(given, list) else [given]
    pipeline.modes = tuple(
        checks.one_of(f"pooling_mode in {name}", each, typing.get_args(PoolingMode)) for each in modes
    )
    pipeline.pools_prompt = bool(config.get("include_prompt", True))


def _read_logit_score(pipeline: Pipeline, config: dict[str, Any], name: str) -> None:
    keys = ["true_token_id"] + ["false_token_id"] * (config.get("false_token_id") is not None)
    pipeline.token_ids = tuple(checks.integer(f"{key} in {name}", config.get(key), 0) for key in keys)
    pipeline.contrast = (1.0, -1.0)[: len(keys)]


def _dense(config: dict[str, Any], path: str) -> HeadLayer:
    where = f"in {path}/config.json"
    checks.one_of(f"use_residual {where}", bool(config.get("use_residual")), (False,))
    source = config.get("module_input_name", "sentence_embedding")
    checks.one_of(f"module_input_name {where}", source, ("sentence_embedding",))
    outputs, inputs = (checks.integer(f"{key} {where}", config.get(key), 1) for key in ("out_features", "in_features"))
    function = str(config.get("activation_function", "torch.nn.Tanh"))
    kind = function.rpartition(".")[2] if function.startswith("torch.nn.") else function
    activation = _ACTIVATIONS[checks.one_of(f"activation_function {where}", kind, tuple(_ACTIVATIONS))]
    return HeadLayer(f"{path}/linear", outputs, inputs, bool(config.get("bias", True)), activation)


def _layer_norm(config: dict[str, Any], path: str) -> HeadLayer:
    return HeadLayer(f"{path}/norm", checks.integer(f"dimension in {path}/config.json", config.get("dimension"), 1))


def _index_weights(pipeline: Pipeline, repository: Repository, folder: Path, path: str) -> None:
    for name, index in (("model.safetensors", index_tensors), ("pytorch_model.bin", index_pickles)):
        if (file := _fetch(repository, folder, f"{path}/{name}")).exists():
            pipeline.versions[os.fspath(file)] = version_of(os.fspath(file))
            pipeline.tensors |= {f"{path}/{key}": tensor for key, tensor in index([os.fspath(file)]).items()}
            return
    _refuse(f"lists {path}, which has no model.safetensors: download it again")


def _fetch(repository: Repository, folder: Path, name: str) -> Path:
    if not (folder / name).exists():
        repository.folder([name])
    return folder / name


def _optional(pipeline: Pipeline, path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    pipeline.files.append(path)
    return read_json(path)


def _refuse(problem: str) -> NoReturn:
    raise InvalidInputError(f"The model's {MODULES} {problem}.", "model")
