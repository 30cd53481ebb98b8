"""Decides whether a model generates, embeds or classifies, from the engine's arguments and the model's files."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import HeadLayer, ModelSource, PoolerSource, PoolingMode
from outlast.frontend.hub.model_files import ModelFiles
from outlast.frontend.hub.repository import Repository, commit_of
from outlast.frontend.pooling.outputs import FinalActivation
from outlast.frontend.pooling.params import PoolerConfig
from outlast.frontend.pooling.pipeline import MODULES, Pipeline, read_pipeline
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.models.config import read_json
from outlast.models.loading.gguf.text_config import POOLING_ENTRY
from outlast.models.pooler import Pooler
from outlast.models.registry import is_encoder

_MODES: dict[str, PoolingMode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_ACTIVATIONS: dict[str, FinalActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "Tanh": "tanh",
}


class Wanted(NamedTuple):
    """What the engine's arguments ask for. None leaves it to the model."""

    pools: bool | None
    task: Literal["embed", "classify"] | None
    config: PoolerConfig


@dataclass(frozen=True, kw_only=True)
class PoolingSettings:
    task: Literal["embed", "classify"]
    size: int  # of a vector
    labels: tuple[str, ...]  # a classifier's
    reads_all: bool
    activation: FinalActivation
    activates: bool  # by default
    dimensions: int | None  # by default
    allowed_dimensions: tuple[int, ...]  # if the model lists them
    joins_pairs: bool  # a query and a document are one text, with no token between them
    pipeline: Pipeline

    @property
    def tasks(self) -> tuple[str, ...]:
        return (self.task, "score") if self.task == "embed" or self.size == 1 else (self.task,)

    @property
    def prompts(self) -> dict[str, str]:
        return self.pipeline.prompts

    def check_dimensions(self, dimensions: int | None) -> int | None:
        if dimensions is None:
            return None
        if self.task != "embed":
            raise InvalidInputError("dimensions is for embeddings, and this model is a classifier.", "dimensions")
        if self.allowed_dimensions:
            checks.one_of("dimensions", dimensions, self.allowed_dimensions)
        return checks.integer("dimensions", dimensions, 1, self.size)


class PoolingModel:
    """A model that embeds or classifies. `files` has its pooler, and the tensors of the layers that follow."""

    def __init__(
        self, wanted: Wanted, repository: Repository, files: ModelFiles, tokenizer: Callable[[], Tokenizer]
    ) -> None:
        source = files.source
        if source.fallback:
            checks.unsupported(
                f"Pooling for {source.config.get('model_type')} models", "way to run it on transformers' model code"
            )
        self._wanted, self._config = wanted.config, source.config
        self._pipeline = pipeline = _pipeline_of(repository, files)
        classifies = pipeline.is_cross_encoder or (not pipeline.modes and _has_classifier(source.config))
        self._task = wanted.task or ("classify" if classifies else "embed")
        mode = _MODES.get(wanted.config.pooling_type or wanted.config.seq_pooling_type or "")
        self._pooler = PoolerSource(modes=(mode,) if mode else pipeline.modes)
        if self._task == "classify":
            self._pooler = self._with_classifier(self._pooler, tokenizer)
        if pipeline.layers and pipeline.is_cross_encoder == (self._task == "classify"):
            self._pooler = replace(self._pooler, layers=tuple(pipeline.layers))
            tensors, versions = source.tensors | pipeline.tensors, source.versions | pipeline.versions
            source = replace(source, tensors=tensors, versions=versions)
        self.files = dataclasses.replace(files, source=replace(source, pooler=self._pooler))

    def usual_length(self) -> int | None:
        """The length that the model's files limit a text to. Its positions may allow more."""
        path = self.files.folder / "tokenizer_config.json"
        stated = read_json(path).get("model_max_length") if path.exists() and not self.files.gguf_file else None
        return self._pipeline.max_length or (int(stated) if isinstance(stated, int | float) and stated >= 2 else None)

    def settings(self, pooler: Pooler, vocab_size: int) -> PoolingSettings:
        config, embeds = self._config, self._task == "embed"
        checks.token_ids("The tokens that give the score", pooler.token_ids, vocab_size)
        activates = self._wanted.activates(embeds=embeds)
        allowed = checks.listed("matryoshka_dimensions in config.json", config.get("matryoshka_dimensions") or ())
        settings = PoolingSettings(
            task=self._task,
            size=pooler.size,
            labels=() if embeds else self._labels(pooler.size),
            reads_all=pooler.reads_all,
            activation="normalize" if embeds else self._classifier_activation(pooler.size),
            activates=(self._pipeline.normalizes or not embeds) if activates is None else activates,
            dimensions=self._wanted.dimensions or self._pipeline.dimensions,
            allowed_dimensions=tuple(allowed),
            joins_pairs=bool(pooler.token_ids or pooler.contrast) or config.get("use_sep_token") is False,
            pipeline=self._pipeline,
        )
        settings.check_dimensions(settings.dimensions)
        return settings

    def _with_classifier(self, pooler: PoolerSource, tokenizer: Callable[[], Tokenizer]) -> PoolerSource:
        config, pipeline = self._config, self._pipeline
        if tokens := config.get("classifier_from_token"):
            return _from_tokens(pooler, config, checks.listed("classifier_from_token", tokens), tokenizer())
        if pipeline.token_ids or (pipeline.is_cross_encoder and pipeline.layers):
            return replace(pooler, token_ids=pipeline.token_ids, contrast=pipeline.contrast)
        labels = len(checks.mapping("id2label in config.json", config.get("id2label"))) or config.get("num_labels", 2)
        return replace(
            pooler, labels=checks.integer("num_labels in config.json", labels, 1), contrast=pipeline.contrast
        )

    def _labels(self, size: int) -> tuple[str, ...]:
        config = self._config
        given = dict(enumerate(config.get("classifier_from_token") or ())) or config.get("id2label") or {}
        names = {str(index): str(name) for index, name in given.items()} if len(given) == size else {}
        return tuple(names.get(str(index), f"LABEL_{index}") for index in range(size))

    def _classifier_activation(self, size: int) -> FinalActivation:
        config = self._config
        saved = checks.mapping("sentence_transformers in config.json", config.get("sentence_transformers"))
        named = self._pipeline.activation or saved.get("activation_fn")
        if named := named or config.get("sbert_ce_default_activation_function"):
            kind = str(named).rpartition(".")[2]
            return _ACTIVATIONS[checks.one_of("The cross-encoder's activation", kind, tuple(_ACTIVATIONS))]
        if config.get("problem_type") == "regression":
            return "identity"
        return "sigmoid" if size == 1 or config.get("problem_type") == "multi_label_classification" else "softmax"


def pools(wanted: Wanted, files: ModelFiles) -> bool:
    """Whether the model is to embed or classify."""
    source = files.source
    if is_encoder(source):
        if wanted.pools is False:
            raise InvalidInputError("The model is an encoder, which cannot generate: leave runner out.", "runner")
        return True
    if wanted.pools is not None:
        return wanted.pools
    has_modules = POOLING_ENTRY in source.config if files.gguf_file else (files.folder / MODULES).exists()
    return has_modules or _has_classifier(source.config) or _is_headless(source)


def _architectures(config: Mapping[str, Any]) -> list[str]:
    named = config.get("architectures")
    return list(map(str, named if isinstance(named, list | tuple) else [named]))


def _has_classifier(config: Mapping[str, Any]) -> bool:
    named = any(name.endswith("ForSequenceClassification") for name in _architectures(config))
    return named or bool(config.get("classifier_from_token"))


def _is_headless(source: ModelSource) -> bool:
    """Whether it was saved as a base model, with no LM head of its own and none to share with its embedding."""
    is_base = any(re.search("(?<!LMHead)(?<!Chat)Model$", name) for name in _architectures(source.config))
    has_head = any("lm_head." in name for name in source.tensors)
    return is_base and not (has_head or source.fallback) and source.config.get("tie_word_embeddings") is False


def _pipeline_of(repository: Repository, files: ModelFiles) -> Pipeline:
    if files.gguf_file:
        stated = files.source.config.get(POOLING_ENTRY) or {}
        is_gemma = files.source.config.get("use_bidirectional_attention") is True
        if is_gemma and not (stated.get("dense") or _has_classifier(files.source.config)):
            raise InvalidInputError(
                f"{files.gguf_file.name} lacks EmbeddingGemma's dense layers, so its vectors would not be the "
                "original's: take the original checkpoint, or a GGUF file that was converted with "
                "--sentence-transformers-dense-modules.",
                "model",
            )
        return Pipeline(
            modes=(stated["mode"],) if stated.get("mode") else (),
            layers=[
                HeadLayer(name, outputs, inputs, has_bias=False) for name, outputs, inputs in stated.get("dense", ())
            ],
            contrast=tuple(stated.get("contrast", ())),
        )
    if not (files.folder / MODULES).exists():
        return Pipeline()
    pinned = dataclasses.replace(repository, revision=commit_of(files.folder) or repository.revision)
    return read_pipeline(pinned, files.folder, with_weights=not files.source.is_dummy)


def _from_tokens(
    pooler: PoolerSource, config: Mapping[str, Any], tokens: list[Any], tokenizer: Tokenizer
) -> PoolerSource:
    """vLLM's way to score with a language model: the logits of some tokens, or the second's less the first's."""
    name, method = "classifier_from_token", config.get("method")
    method = "from_2_way_softmax" if config.get("is_original_qwen3_reranker") else method
    checks.one_of(f"method beside {name}", method, ("from_2_way_softmax", "no_post_processing"))
    ids = [token_id for token in tokens if (token_id := tokenizer.piece_id(checks.text(name, token))) is not None]
    if len(ids) < len(tokens):
        checks.refuse(name, "tokens of the model's vocabulary", tokens)
    if method == "from_2_way_softmax" and len(ids) != 2:
        checks.refuse(name, "two tokens, for no and for yes", tokens)
    return replace(pooler, token_ids=tuple(ids), contrast=(-1.0, 1.0) if method == "from_2_way_softmax" else ())
