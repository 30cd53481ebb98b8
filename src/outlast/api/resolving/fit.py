"""Refuses a model that will not fit before its weights are downloaded, and names a form of it that would."""

import bisect
import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from outlast.api.args import EngineArgs
from outlast.api.resolving import placement
from outlast.api.resolving.profiles import profiles_of
from outlast.api.resolving.state import without_state
from outlast.backends.weights import Matrix
from outlast.common.errors import InvalidInputError, OutlastError
from outlast.common.ipc.messages import Refusal
from outlast.common.ipc.worker_config import ModelSource, WorkerConfig
from outlast.common.logs import logger, warn_once
from outlast.frontend.hub import gguf_names
from outlast.frontend.hub.download import ELSEWHERE, Download
from outlast.models.loading.dummy import reader_of
from outlast.models.registry import describe

_USEFUL_TOKENS = 2048  # a form is named only if it takes requests of this length, or of the model's own


class NeedsWeightsError(Exception):
    """A model cannot be sized without its download."""


class _Sized(NamedTuple):
    shortage: str = ""
    longest_request: int = 0
    is_useful: bool = False


class _Form(NamedTuple):
    words: str
    longest_request: int


class FitCheck:
    """Runs only before a download, so a cached model pays nothing for it.

    `preview` resolves arguments to a worker without weights. It is None if the workers are on other machines, and then
    only the disk is checked. Memory that is short is only a warning unless `refuses` is set.
    """

    def __init__(
        self, args: EngineArgs, preview: Callable[[EngineArgs], WorkerConfig] | None, *, refuses: bool
    ) -> None:
        self._args, self._preview, self._refuses = without_state(args), preview, refuses
        self._name, self._has_sized = str(args.model), False

    def before_model(self, download: Download) -> None:
        if is_gguf := gguf_names.has_suffix(download.wanted[0]):
            file, models = download.wanted[0], gguf_names.models_among(download.files)
            self._name = gguf_names.address_of(download.repository, file, models)
            # By its file, so that no other option changes which one is meant.
            self._args = dataclasses.replace(self._args, model=f"{download.repository}/{file}")
        self._check_memory(download, download.size_bytes, is_gguf=is_gguf)
        if lack := download.lack_of_room():
            form = self._smaller_file(download) if is_gguf else None
            way_out = f" {_offer(form)}" if form else " No other file of it would fit." * is_gguf
            raise InvalidInputError(f"{self._name} is not downloaded. {lack}: {ELSEWHERE}.{way_out}", "model")

    def before_draft(self, target: ModelSource, download: Download) -> None:
        self._check_memory(download, sum(size_bytes for size_bytes, *_ in target.versions.values()), is_gguf=False)

    def _check_memory(self, download: Download, stored_bytes: int, *, is_gguf: bool) -> None:
        """One sizing covers the model and its draft model. `stored_bytes` is the size of the former's files."""
        if self._has_sized or not self._preview:
            return
        self._has_sized = True
        try:
            with _quietly(keeps_single_warnings=True):
                config = self._preview(self._args)
            if (sized := _size(config)).is_useful or _may_be_smaller(config, stored_bytes):
                return
        except (NeedsWeightsError, OutlastError) as error:
            # A GGUF header says all about its model. A checkpoint's tensors may say more than its config.
            if is_gguf and self._refuses and isinstance(error, InvalidInputError):
                raise
            return
        logger.info("Memory is short for %s. Looking for a form of it that fits.", self._name)
        form = self._other_form(config, download if is_gguf else None)
        way_out = _offer(form) if form else "No other form of it would fit: free some memory, or take a smaller model."
        if not sized.shortage:
            short = f"{self._name} will leave memory for requests of only {sized.longest_request:,} tokens."
            logger.warning("%s %s", short, way_out)
            return
        if self._refuses:
            cause = ". ".join(filter(None, (sized.shortage, download.lack_of_room())))
            raise InvalidInputError(f"{self._name} will not fit, so it is not downloaded. {cause}. {way_out}", "model")
        logger.warning("%s will not fit on this machine. %s. %s", self._name, sized.shortage, way_out)

    def _other_form(self, config: WorkerConfig, gguf: Download | None) -> _Form | None:
        """Tries what costs the answers least first."""
        lossless: list[tuple[str, dict[str, Any]]] = []
        if config.cache_bytes and self._args.kv_cache_memory_bytes:
            lossless.append(("without --kv-cache-memory-bytes", {"kv_cache_memory_bytes": None}))
        if config.draft:
            lossless.append(("with --no-speculation", {"speculation": False}))
        lossy: list[tuple[str, dict[str, Any]]] = []
        if config.backend == "torch" and config.dtype == "float32":
            lossy.append(("with --dtype bfloat16", {"dtype": "bfloat16"}))
        if config.backend != "torch" and not config.model.fallback:
            names = placement.ONLINE_QUANTIZATIONS
            smaller = names[names.index(config.quantization) + 1 :] if config.quantization else names
            lossy += [(f"with --quantization {name}", {"quantization": name}) for name in smaller]
        # The KV cache shrinks by itself. The length counts for PyTorch's encoders, and for experts that leave a GPU.
        length_counts = config.backend == "cuda" or (config.backend == "torch" and config.model.pooler)
        if length_counts and config.max_model_len > _USEFUL_TOKENS:
            flag, short = f"--max-model-len {_USEFUL_TOKENS}", {"max_model_len": _USEFUL_TOKENS}
            lossless.append((f"with {flag}", short))
            lossy += [(f"{words} {flag}", changes | short) for words, changes in lossy[-1:]]
        return self._first(lossless) or (self._smaller_file(gguf) if gguf else None) or self._first(lossy)

    def _first(self, forms: list[tuple[str, dict[str, Any]]]) -> _Form | None:
        return next((form for words, changes in forms if (form := self._try(words, **changes))), None)

    def _smaller_file(self, asked: Download) -> _Form | None:
        """Finds the largest other GGUF file that fits. Each try fetches a header, so it bisects."""
        models = gguf_names.models_among(asked.files)
        projectors = [name for name in asked.wanted if gguf_names.is_projector(name)]
        others = {
            name: asked.of([*gguf_names.parts_of(name), *projectors])
            for name in models
            if name != asked.wanted[0] and gguf_names.stem_of(name) == gguf_names.stem_of(asked.wanted[0])
        }

        @functools.cache
        def form_of(name: str) -> _Form | None:
            address = gguf_names.address_of(asked.repository, name, models)
            return self._try(f"as {address}", model=f"{asked.repository}/{name}")

        for is_expanded in (False, True):  # only within each kind does a smaller file take less memory
            names = [name for name in others if gguf_names.is_expanded(name) == is_expanded]
            names = [name for name in names if not others[name].lack_of_room()]
            names.sort(key=lambda name: others[name].size_bytes)
            if fitting := bisect.bisect_left(names, True, key=lambda name: not form_of(name)):
                return form_of(names[fitting - 1])
        return None

    def _try(self, words: str, **changes: Any) -> _Form | None:
        if not self._preview:
            return _Form(words, 0)
        with contextlib.suppress(NeedsWeightsError, OutlastError), _quietly():
            if (sized := _size(self._preview(dataclasses.replace(self._args, **changes)))).is_useful:
                return _Form(words, sized.longest_request)
        return None


def _size(config: WorkerConfig, extra_bytes: int = 0) -> _Sized:
    """Raises a refusal that is not about memory."""
    found = profiles_of(config, is_timed=False, extra_bytes=extra_bytes)
    if not isinstance(found, Refusal):
        tokens = found[0].longest_request
        return _Sized("", tokens, bool(config.cache_bytes) or tokens >= min(config.max_model_len, _USEFUL_TOKENS))
    if not found.shortage:
        raise InvalidInputError(found.message, "model")
    return _Sized(found.shortage)


def _may_be_smaller(config: WorkerConfig, stored_bytes: int) -> bool:
    """Whether the model would fit if it is as much smaller as its files are, against what its config describes.

    A checkpoint may mix formats or leave out a part, such as its vision encoder, and only its tensors would show that.
    """
    if config.model.tensors:  # from a GGUF header
        return False
    _, model = describe(config.model)
    reader, bits = reader_of(config.model, model, lambda share: None), 0
    for weight in model.weights():
        quantized = reader.segments(weight)[0].quantized if isinstance(weight, Matrix) else None
        bits += weight.size * (quantized.bits if quantized else 16)
    if (extra_bytes := 2 * (bits // 8 - stored_bytes)) <= 0:  # 16 bits may be held as 32
        return False
    if config.backend == "cuda":  # for experts on the CPU
        config = replace(config, memory_bytes=config.memory_bytes + extra_bytes)
    return _size(config, extra_bytes).is_useful


def _offer(form: _Form) -> str:
    requests = f", for requests of up to {form.longest_request:,} tokens" * bool(form.longest_request)
    return f"It would fit {form.words}{requests}."


@contextlib.contextmanager
def _quietly(*, keeps_single_warnings: bool = False) -> Iterator[None]:
    """Drops this thread's log. The real start says it all again, except for what is only ever said once."""
    thread = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        return record.thread != thread or (keeps_single_warnings and record.funcName == warn_once.__name__)

    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
