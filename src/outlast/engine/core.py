"""The one engine under every public class."""

import copy
import dataclasses
import itertools
import os
import random
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from outlast.common import checks
from outlast.common.logs import configure_logging, logger, warn_ignored
from outlast.common.sampling_params import SamplingParams
from outlast.common.share import Share
from outlast.engine import settings
from outlast.engine.args import EngineArgs
from outlast.engine.beams import Beams
from outlast.engine.compute import Compute, StartCompute
from outlast.engine.local_worker import LocalWorker
from outlast.engine.request import Job, Request
from outlast.engine.runtime import Runtime
from outlast.engine.samples import Samples
from outlast.engine.stats import EngineStats, Observer, Tally
from outlast.engine.stream import Stream
from outlast.engine.wording import wording_for
from outlast.inputs.chat import Chat
from outlast.inputs.grammars import Grammars
from outlast.inputs.model_files import ModelFiles
from outlast.inputs.prompts import Prompt
from outlast.inputs.rules import RuleBook, Terms
from outlast.inputs.tokenizer import Tokenizer
from outlast.inputs.vision import Vision
from outlast.outputs.types import RequestMetrics

_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _disown_all() -> None:
    for runtime in _runtimes:
        runtime.disown()


os.register_at_fork(after_in_child=_disown_all)


@dataclass(frozen=True)
class ModelConfig:
    model: str
    max_model_len: int
    vocab_size: int

    def get_vocab_size(self) -> int:
        return self.vocab_size


@dataclass
class _Preparer:
    """Apart from `Engine`, because the threads hold it and must not keep the engine alive."""

    rule_book: RuleBook
    compute: Compute
    shares_prefixes: bool
    cache_epochs: dict[int, bytes] = field(default_factory=dict)  # by tenant

    def __call__(self, request: Request) -> Job:
        if request.prepared:
            return request.prepared
        params, prompt, terms = request.params, request.prompt, request.terms
        token_ids, tiles = self.rule_book.expand(prompt, terms, self.rule_book.tokenize(prompt, terms))
        rules = self.rule_book.rules(prompt, terms, len(token_ids), self.compute.cache_tokens)
        tenant = request.share.tenant
        scope = tenant.to_bytes(8) + self.cache_epochs.get(tenant, bytes(16))
        # A salt of its own keeps a request's blocks from others, and still lets it find them after a restart.
        shares = self.shares_prefixes and not params.skip_reading_prefix_cache
        salt = scope + rules.cache_salt if shares else os.urandom(16)
        rules = replace(rules, seed=request.seed, priority=request.priority, cache_salt=salt, tiles=tiles)
        wording = wording_for(prompt, terms, rules, self.rule_book)
        return Job(token_ids, wording, Beams(wording) if params.use_beam_search else Samples(wording))


class Engine:
    """Building one waits until the model has answered a probe. It shuts down when it is collected."""

    def __init__(
        self, args: EngineArgs, resolved: settings.Settings | None = None, start_compute: StartCompute = LocalWorker
    ) -> None:
        configure_logging()
        self.settings = resolved = resolved or settings.resolve(args)
        files, worker = resolved.files, resolved.worker
        self.model_config = ModelConfig(os.fspath(args.model), worker.max_model_len, resolved.vocab_size)
        self._logs_requests = args.enable_log_requests or args.disable_log_requests is False
        self._seeds = random.Random(None if args.seed is None else checks.integer("seed", args.seed))
        self._max_tokens_cap = resolved.sampling_defaults.get("max_tokens") if _sets_max_tokens(args) else None
        self._calls = itertools.count(1)
        self._runtime = runtime = Runtime(resolved, Tally(logs=not args.disable_log_stats), start_compute)
        self.max_sequences = runtime.compute.max_sequences
        _runtimes.add(runtime)
        self.shutdown = weakref.finalize(self, runtime.shutdown)
        try:  # while the worker loads
            folder = resolved.tokenizer.folder() if resolved.tokenizer else files.folder
            self.tokenizer = Tokenizer(
                folder,
                trust_remote_code=args.trust_remote_code,
                code_revision=args.code_revision,
                origin=resolved.tokenizer or resolved.repository,
            )
            eos_token_ids = _eos_token_ids(files, self.tokenizer, resolved.vocab_size)
            grammars = Grammars(self.tokenizer, resolved.vocab_size, eos_token_ids)
            self.rule_book = RuleBook(
                tokenizer=self.tokenizer,
                vocab_size=self.model_config.vocab_size,
                max_model_len=worker.max_model_len,
                max_logprobs=resolved.max_logprobs,
                eos_token_ids=eos_token_ids,
                adapters=resolved.adapters,
                vision=self._vision(args),
                grammars=grammars,
                has_reasoning_parser=bool(resolved.reasoning_parser or args.enable_reasoning),
                constraint_defaults=resolved.constraint_defaults,
            )
            self._preparer = _Preparer(self.rule_book, runtime.compute, args.enable_prefix_caching is not False)
            runtime.begin(self._preparer, grammars)
        except BaseException:
            self.shutdown()
            raise
        if (cache_tokens := self.cache_tokens) < worker.max_model_len:
            logger.warning("The KV cache limits a request to %d tokens, which is under max_model_len.", cache_tokens)

    def _vision(self, args: EngineArgs) -> Vision | None:
        options, resolved = checks.mapping("mm_processor_kwargs", args.mm_processor_kwargs), self.settings
        if resolved.vision_family:
            return Vision(resolved.vision_family, resolved.files.folder, self.tokenizer, options, resolved.max_images)
        if options:
            warn_ignored("mm_processor_kwargs, for a model that takes text only,")
        return None

    @property
    def error(self) -> Exception | None:
        """Why requests cannot be served just now. A restart in progress is no error."""
        return copy.copy(self._runtime.error)

    @property
    def cache_tokens(self) -> int:
        return self._runtime.compute.cache_tokens

    @property
    def weights_digest(self) -> bytes:
        return self._runtime.compute.weights_digest

    @property
    def is_shut_down(self) -> bool:
        return self._runtime.closed is not None

    def stats(self) -> EngineStats:
        return copy.deepcopy(self._runtime.tally.stats)

    def observe(self, observer: Observer) -> None:
        self._runtime.tally.observers.append(observer)

    def default_params(self, fallbacks: Mapping[str, Any] | None = None, **given: Any) -> SamplingParams:
        """What is given and not None, over the model's own defaults, over `fallbacks`. The operator's cap holds."""
        chosen = {name: value for name, value in given.items() if value is not None}
        params = SamplingParams(**{**(fallbacks or {}), **self.settings.sampling_defaults, **chosen})
        if cap := self._max_tokens_cap:
            params.max_tokens, params.min_tokens = min(params.max_tokens or cap, cap), min(params.min_tokens, cap)
        return params

    def render(self, chat: Chat) -> Prompt:
        prompt = self.settings.with_defaults(chat).render(self.tokenizer, self.rule_book.vision)
        prompt.opening = self.rule_book.opening(chat, prompt)
        return prompt

    def read_urls(self, prompt: Prompt) -> Prompt:
        """Blocks until the pictures that a conversation names are here."""
        return dataclasses.replace(prompt, images=self.settings.media.read_all_now(prompt.images))

    def check(self, prompt: Prompt, terms: Terms) -> Prompt:
        """Tokenizes on this thread, and raises now what `submit` would report later, short of opening pictures."""
        token_ids = self.rule_book.tokenize(prompt, terms)
        self.rule_book.rules(prompt, terms, len(token_ids), self.cache_tokens)
        return dataclasses.replace(prompt, token_ids=token_ids)

    def check_pictures(self, checked: Prompt, terms: Terms) -> tuple[Prompt, list[int]]:
        """The rest of `check`. Gives the prompt with its pictures processed, which is large, and all of its ids."""
        token_ids, book = list(checked.token_ids or ()), self.rule_book
        if book.vision and checked.images:
            checked = dataclasses.replace(checked, images=book.vision.lay_out(checked, book.max_model_len))
            token_ids, _ = book.expand(checked, terms, token_ids)
            book.rules(checked, terms, len(token_ids), self.cache_tokens)
        return checked, token_ids

    def new_share(self, tenant: int = 0) -> Share:
        """For the prompts of one call, which together get as much of the engine as a single prompt would."""
        return Share(tenant, next(self._calls))

    def submit(
        self,
        prompt: Prompt,
        terms: Terms,
        request_id: str,
        *,
        priority: int = 0,
        arrival_time: float | None = None,
        seed: int | None = None,
        share: Share | None = None,
    ) -> Stream:
        """Returns at once, whatever the size of the prompt or of the queue. `seed` is for parameters that have none."""
        params = terms.params
        seed = seed if params.seed is None else params.seed
        request = Request(
            str(request_id),
            prompt,
            terms,
            checks.integer("priority", priority, -(2**63), 2**63 - 1) if self.settings.honours_priority else 0,
            seed=self._seeds.getrandbits(64) if seed is None else seed % 2**64,
            metrics=RequestMetrics(checks.number("arrival_time", arrival_time or time.time(), 0)),
            share=share or self.new_share(),
        )
        if self._logs_requests:
            shown = request.prompt.text if request.prompt.text is not None else request.prompt.token_ids
            shown = shown and shown[: self.settings.max_log_len]
            logger.info("Received request %r: prompt: %r, params: %r.", request.request_id, shown, params)
        return self.enter(request)

    def enter(self, request: Request) -> Stream:
        self._runtime.submit(request)
        return Stream(request, self._runtime.abort)

    def abort(self, request_ids: str | Iterable[str]) -> None:
        for request_id in listed_ids(request_ids):
            self._runtime.abort_named(request_id)

    def reset_prefix_cache(self, tenant: int = 0) -> None:
        """The tenant's later requests find nothing that its earlier ones left."""
        self._preparer.cache_epochs[tenant] = os.urandom(16)


def listed_ids(request_ids: object) -> list[str]:
    """From one id or many, of any type."""
    if isinstance(request_ids, Iterable) and not isinstance(request_ids, str):
        return list(map(str, request_ids))
    return [str(request_ids)]


def _sets_max_tokens(args: EngineArgs) -> bool:
    """Whether max_new_tokens is the operator's, which makes it a cap. The model's own is only a default."""
    has_own_config = args.generation_config not in (None, "auto", "vllm")
    return has_own_config or "max_new_tokens" in (args.override_generation_config or {})


def _eos_token_ids(files: ModelFiles, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    configs = (files.generation_config, files.source.config, files.source.config.get("text_config") or {})
    named = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), None)
    ids = [tokenizer.eos_token_id, *(named if isinstance(named, list) else [named])]
    return frozenset(token_id for token_id in ids if isinstance(token_id, int) and 0 <= token_id < vocab_size)
