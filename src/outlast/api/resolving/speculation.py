"""Reads the options for speculative decoding, in Outlast's and vLLM's spellings, and resolves a draft model."""

import os
import re
from pathlib import PurePath
from typing import Any, NamedTuple

from msgspec.structs import replace

from outlast.api.args import EngineArgs
from outlast.api.resolving import placement
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.messages import MAX_DRAFT_TOKENS
from outlast.common.ipc.worker_config import ModelSource, WorkerConfig
from outlast.common.logs import warn_ignored, warn_once
from outlast.frontend.hub.download import BeforeDownload
from outlast.frontend.hub.model_files import ModelFiles, resolve_model
from outlast.frontend.hub.repository import Repository
from outlast.models.decoder import Decoder
from outlast.models.loading.dummy import reader_of
from outlast.models.loading.quantized import format_name
from outlast.models.registry import describe

_SPELLINGS = {
    "model": ("draft_model", "speculative_model", "spec_model"),
    "method": ("spec_method",),
    "num_speculative_tokens": ("num_speculative_tokens", "spec_tokens"),
}
_LOOKUP = ("ngram", "[ngram]", "ngram_gpu", "suffix")
# Drafters that read the target's hidden states. vLLM tells them by their names too.
_OTHER_DRAFTERS = re.compile("eagle|medusa|dflash|dspark|speculator|-accelerator|gemma.*-assistant", re.IGNORECASE)
_DRAFT_CONTEXT, _DRAFT_SEQUENCES, _DRAFT_STEP_TOKENS = 2096, 8, 128


class Speculation(NamedTuple):
    is_on: bool | None  # None leaves it to the backend
    max_tokens: int = MAX_DRAFT_TOKENS
    uses_predictor: bool = True
    draft: Repository | None = None
    draft_quantization: str | None = None


def read_options(args: EngineArgs) -> Speculation:
    given = checks.mapping("speculative_config", args.speculative_config)
    for key, names in _SPELLINGS.items():
        for name in (name for name in names if getattr(args, name) is not None):
            if given.setdefault(key, getattr(args, name)) != getattr(args, name):
                raise InvalidInputError(f"{name} contradicts another option for speculative decoding.", name)
    if not (given := {key: value for key, value in given.items() if value is not None}):
        return Speculation(args.speculation)
    if args.speculation is False:
        warn_once("The options for speculative decoding are ignored, since speculation is off.")
        return Speculation(False)
    name, method = given.pop("model", None), str(given.pop("method", ""))
    tokens = checks.integer("num_speculative_tokens", given.pop("num_speculative_tokens", MAX_DRAFT_TOKENS), 0)
    found = Speculation(bool(tokens), min(tokens, MAX_DRAFT_TOKENS), method not in _LOOKUP and name not in _LOOKUP)
    if name is not None and not (isinstance(name, str | os.PathLike) and name):
        checks.refuse("draft_model", "a Hugging Face name, a folder or a GGUF file", name)
    is_other = not (method or args.draft_model) and _OTHER_DRAFTERS.search(PurePath(name or "").name)
    if is_other or not (method in ("", "draft_model", *_LOOKUP) or method.endswith("mtp")):
        warn_once(f"{method or name} is ignored: Outlast has no such drafter, and speculates as it does by default.")
        return found._replace(is_on=args.speculation)
    if name and name not in _LOOKUP and method in ("", "draft_model"):
        revision, quantization = given.pop("revision", None), given.pop("quantization", None)
        draft = Repository(os.fspath(name), revision, args.download_dir, args.trust_remote_code, args.hf_token)
        found = found._replace(uses_predictor=False, draft=draft, draft_quantization=quantization)
    elif method == "draft_model":
        raise InvalidInputError("speculative_config has the method draft_model, and no model.", "speculative_config")
    elif name and name not in (*_LOOKUP, args.model):
        warn_once(f"{name} is ignored: the method {method} takes no model of its own here.")
    for key in given:
        warn_ignored(f"speculative_config.{key}")
    return found


def check_predictor(source: ModelSource, model: Decoder) -> ModelSource:
    """Checks the checkpoint. Tools that fine-tune or quantize often damage its MTP layer, which is then left out."""
    try:
        reader_of(source, model, lambda share: None)
    except InvalidInputError as error:
        source = replace(source, uses_predictor=False)
        reader_of(source, describe(source)[1], lambda share: None)
        warn_once(f"The multi-token prediction layer is not used. {error}")
    return source


def resolve_draft(
    repository: Repository, quantization: Any, target: WorkerConfig, before_download: BeforeDownload
) -> tuple[ModelFiles, WorkerConfig]:
    try:
        files = resolve_model(
            repository, {}, dummy=target.model.is_dummy, takes_images=False, before_download=before_download
        )
        _, model = describe(source := replace(files.source, is_text_only=True))
        if model.is_encoder:
            raise InvalidInputError("It is an encoder, which cannot generate.")
        length = min(model.short_context or model.context_length, model.context_length, _DRAFT_CONTEXT)
        # With a length, the reader skips the check for unread config keys. Here they can only cost a rejected draft.
        source = replace(source, max_model_len=length)
        reader_of(source, model, lambda share: None)
    except InvalidInputError as error:
        raise InvalidInputError(f"The draft model {repository.name} cannot be used. {error}", "draft_model") from None
    if quantization not in placement.ONLINE_QUANTIZATIONS:
        if quantization not in (None, format_name(source.config)):
            warn_ignored(f"speculative_config.quantization={quantization}")
        quantization = "int4" if target.backend == "native" else None
    dtype = placement.choose_dtype(
        "auto", target.backend, stored=target.dtype, overflows_float16=model.overflows_float16
    )
    return files, replace(
        target,
        model=source,
        dtype=dtype,
        quantization=quantization,
        cache_bits=8 if target.backend == "native" else 16,
        max_model_len=length,
        max_sequences=_DRAFT_SEQUENCES,
        max_step_tokens=_DRAFT_STEP_TOKENS,
        max_adapters=0,
        ranks=1,
        cpu_layers=0,
        memory_bytes=target.memory_bytes // 3,
        cache_bytes=None,
    )
