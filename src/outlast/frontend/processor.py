"""Turns a prompt and its sampling parameters into a `PreparedRequest`, for every entry point."""

import asyncio
import functools
import hashlib
import itertools
import os
from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec.structs import replace

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.fair_queue import Share
from outlast.common.ipc.sequence_params import Tile
from outlast.common.ipc.worker_config import Adapter
from outlast.common.logs import logger, warn_ignored
from outlast.frontend.cache_scopes import CacheScopes
from outlast.frontend.chat.template import Chat
from outlast.frontend.grammar.constraints import Enforcement, Enforcer
from outlast.frontend.grammar.grammars import Grammars, UncheckedGrammar
from outlast.frontend.images.image_processor import SMALLER_IMAGES, ImageProcessor
from outlast.frontend.infill import Infill
from outlast.frontend.outputs.validation import Validator
from outlast.frontend.pooling.params import PoolingParams
from outlast.frontend.pooling.preparer import PoolingPreparer, Scoring
from outlast.frontend.replies.reply import ReplyFormat
from outlast.frontend.request import NO_SEED, OutputParams, PreparedRequest, Prompt
from outlast.frontend.resolver import ParamsResolver, footprint
from outlast.frontend.sampling_params import SamplingParams
from outlast.frontend.settings import Settings
from outlast.frontend.thinking import Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer
from outlast.frontend.tokenization.truncation import Truncation, refuse_length, refuse_truncating_images

AnyPrompt = TypeVar("AnyPrompt", bound=Prompt)
_MAX_TOKENIZE_BYTES = 2_000_000
_SCOPE_BYTES = 32  # the start of a cache salt, which says who may share preprocessed images


class Processor:
    """Validates and tokenizes requests, on any thread. It modifies each prompt, so requests must not share one."""

    def __init__(self, settings: Settings, cache_tokens: Callable[[], int]) -> None:
        self._settings, self._cache_tokens, self._max_model_len = settings, cache_tokens, settings.worker.max_model_len
        origin, files, path = settings.tokenizer or settings.repository, settings.files, settings.tokenizer_path()
        self.tokenizer = tokenizer = Tokenizer(path, origin=origin, code_revision=settings.code_revision)
        if settings.pooling and settings.pooling.pipeline.lowercases:
            tokenizer.lowercase()
        eos_token_ids = files.eos_token_ids(tokenizer.eos_token_id, settings.vocab_size)
        self.grammars = Grammars(tokenizer, settings.vocab_size, eos_token_ids)
        self.enforcer = functools.partial(Enforcer, self.grammars, tokenizer, settings.constraint_defaults)
        self.validator = Validator(self.grammars.sandbox, tokenizer, eos_token_ids)
        self._resolver = ParamsResolver(settings, tokenizer, eos_token_ids)
        family, options = settings.vision_family, settings.image_options
        self.images = ImageProcessor(family, files, tokenizer, options, settings.max_images) if family else None
        if family:
            settings.media.fetcher()  # now, and not on a request's event loop
        elif options:
            warn_ignored("mm_processor_kwargs, for a model that takes text only,")
        self._calls = itertools.count(1)
        self._scopes = CacheScopes(settings.state_folder)
        # Slow work has its own pools, so text never waits behind it. Decoded images are large, so threads are few.
        self._image_threads = ThreadPoolExecutor(2, "outlast-images")
        self._grammar_threads = ThreadPoolExecutor(2, "outlast-grammars")

    @functools.cached_property
    def infill(self) -> Infill:
        """Raises if the model cannot fill in the middle."""
        return Infill(self.tokenizer, self._max_model_len)

    def default_params(self, fallbacks: Mapping[str, Any] | None = None, **given: Any) -> SamplingParams:
        """Merges `given` over the model's defaults over `fallbacks`, and applies the operator's cap on max_tokens."""
        chosen = {name: value for name, value in given.items() if value is not None}
        params = SamplingParams(**{**(fallbacks or {}), **self._settings.sampling_defaults, **chosen})
        if cap := self._settings.max_tokens_cap:
            params.max_tokens, params.min_tokens = min(params.max_tokens or cap, cap), min(params.min_tokens, cap)
        return params

    def new_share(self, tenant: int = 0) -> Share:
        """Returns a fair-queue share for one call, whose prompts together weigh as much as a single prompt."""
        return Share(tenant, next(self._calls))

    def name_tenants(self, names: Sequence[bytes | str]) -> None:
        """Says who tenants 1, 2 and so on are, so that each finds its own blocks on disk after a restart."""
        self._scopes.name_tenants(names)

    def reset_prefix_cache(self, tenant: int = 0) -> bool:
        """Changes the tenant's cache salt, so that its later requests find none of its earlier blocks.

        Returns False if the state folder cannot be changed, so that a restart would undo this.
        """
        return self._scopes.reset(tenant)

    def register_arrival(self, prompt: Prompt) -> None:
        """Settles the priority and the share, which the queue needs even before the prompt is prepared."""
        priority = checks.integer("priority", prompt.priority, -(2**63), 2**63 - 1)
        prompt.priority = priority if self._settings.honours_priority else 0
        if not prompt.share.call:
            prompt.share = self.new_share(prompt.share.tenant)

    def render(self, prompt: AnyPrompt) -> AnyPrompt:
        """Applies the chat template, if the prompt is a conversation that has no text yet."""
        if isinstance(prompt, Chat) and prompt.text is None:
            self._settings.require("generate")
            given, settings = checks.mapping("chat_template_kwargs", prompt.template_kwargs), self._settings
            prompt.template_kwargs = settings.template_kwargs | given
            if prompt.content_format == "auto":
                prompt.content_format = settings.content_format
            prompt.render(self.tokenizer, self.images, expects_reasoning=settings.expects_reasoning)
        return prompt

    def prepare(self, prompt: Prompt, params: SamplingParams, enforced: Enforcement | None = None) -> PreparedRequest:
        """Validates and tokenizes a request. Pass `enforced` if the request's grammar has been checked already."""
        self.register_arrival(self.render(prompt))
        self._log(prompt, params)
        return self._prepare(prompt, params, enforced, opens_images=True)

    def prepare_pooling(
        self, task: str, prompts: Sequence[Prompt], params: PoolingParams, field: str = "input", first_index: int = 0
    ) -> list[PreparedRequest]:
        """Prepares texts to embed or to classify. An error names a text as `field[index]`."""
        return self._pooling_preparer(task, params).texts(prompts, field, first_index)

    def prepare_scores(
        self,
        queries: Sequence[Prompt],
        documents: Sequence[Prompt],
        params: PoolingParams,
        template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        fields: tuple[str, str] = ("text_1", "text_2"),
        max_tokens: tuple[int | None, int | None] = (None, None),
    ) -> Scoring:
        """Prepares each document with its query, or with the only one. A pair's request is its document's."""
        options = self._settings.template_kwargs | checks.mapping("chat_template_kwargs", template_kwargs)
        preparer = self._pooling_preparer("score", params)
        queries = preparer.shortened(queries, "max_tokens_per_query", max_tokens[0], fields[0])
        documents = preparer.shortened(documents, "max_tokens_per_doc", max_tokens[1], fields[1])
        return preparer.scores(queries, documents, template, options, fields)

    def check(self, prompt: Prompt, params: SamplingParams) -> None:
        """Raises what `prepare` would, short of opening the images. The prompt keeps its token ids for later."""
        self.register_arrival(self.render(prompt))
        prompt.token_ids = array("i", self._prepare(prompt, params, None, opens_images=False).token_ids)

    async def prepare_call(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        on_fetched: Callable[[int], None],
        *,
        constraint_field: str,
        needs_room: bool,
    ) -> list[PreparedRequest]:
        """Prepares raw prompts, or one chat, off the event loop. The logprob limit applies to their results together.

        A bad grammar is reported under `constraint_field`. With `needs_room`, no prompt may fill the whole context.
        """
        first, enforced = prompts[0], None
        if self.images or params.constraint or (isinstance(first, Chat) and first.tool_use):
            check = functools.partial(self._enforcement, first, params, constraint_field)
            try:
                enforced = await asyncio.to_thread(check, only_known=True)
            except UncheckedGrammar:
                enforced = await asyncio.get_running_loop().run_in_executor(self._grammar_threads, check)
            first.images = await self._settings.media.read_all(first.images, on_fetched)
        threads = self._image_threads if first.images else None
        work = functools.partial(self._prepare_all, prompts, params, enforced, needs_room)
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def load_pixels(self, request: PreparedRequest) -> PreparedRequest:
        """Restores the pixels of a request that has waited in the queue with only its image files."""
        assert self.images
        sequence, scope = request.sequence, request.sequence.cache_salt[:_SCOPE_BYTES]
        layouts = self.images.lay_out(request.image_files, request.image_options, scope, self._max_model_len)
        filled = zip(sequence.tiles, (tile for layout in layouts for tile in layout.tiles), strict=True)
        tiles = tuple(replace(tile, pixels=source.pixels) for tile, source in filled)
        return replace(request, sequence=replace(sequence, tiles=tiles), image_files=())

    async def tokenize(self, prompt: Prompt, tenant: int, on_fetched: Callable[[int], None]) -> list[int]:
        """Returns all of a prompt's token ids, even if they are more than the context holds."""

        def encode() -> list[int]:
            text = checks.text("prompt", prompt.text)
            if (size := len(text.encode())) > _MAX_TOKENIZE_BYTES:
                checks.refuse("prompt", f"at most {_MAX_TOKENIZE_BYTES:,} bytes of UTF-8", size)
            ids = self.tokenizer.encode(text, add_special_tokens=prompt.add_special_tokens, cuts=prompt.cuts)
            return self._expand(prompt, ids, self._cache_salt(prompt, None))[0] if prompt.images else ids

        prompt.share = Share(tenant)
        await asyncio.to_thread(self.render, prompt)
        prompt.images = await self._settings.media.read_all(prompt.images, on_fetched)
        return await asyncio.get_running_loop().run_in_executor(self._image_threads if prompt.images else None, encode)

    def _log(self, prompt: Prompt, params: object) -> None:
        if self._settings.logs_requests:
            shown = prompt.token_ids if prompt.text is None else prompt.text
            shown = shown and shown[: self._settings.max_log_len]
            logger.info("Received request %r: prompt: %r, params: %r.", prompt.request_id, shown, params)

    def _pooling_preparer(self, task: str, params: PoolingParams) -> PoolingPreparer:
        def arrive(prompt: Prompt) -> bytes:
            self.register_arrival(prompt)
            self._log(prompt, params)
            return self._cache_salt(prompt, None, is_private=bool(params.skip_reading_prefix_cache))

        settings, max_length = self._settings, min(self._max_model_len, self._cache_tokens())
        for each in (task, params.task or task):
            settings.require(each)
        assert settings.pooling
        return PoolingPreparer(
            settings.pooling, self.tokenizer, params, arrive, vocab_size=settings.vocab_size, max_length=max_length
        )

    def _prepare_all(
        self, prompts: Sequence[Prompt], params: SamplingParams, enforced: Enforcement | None, needs_room: bool
    ) -> list[PreparedRequest]:
        # The longest is the likeliest to be refused.
        longest_first = sorted(enumerate(prompts), key=lambda each: -len(each[1].token_ids or each[1].text or ""))
        prepared = {at: self.prepare(prompt, params, enforced) for at, prompt in longest_first}
        sizes, limit = [request.sequence.prompt_length for request in prepared.values()], self._max_model_len
        if needs_room and limit in sizes and params.truncate_prompt_tokens is None:
            refuse_length(str(limit), limit)
        # Each choice repeats its prompt's logprobs. A lone prompt with no max_tokens is answered as far as they fit.
        answers = sum(min(params.max_tokens or (limit if len(sizes) > 1 else 1), limit - size) for size in sizes)
        self._resolver.check_logprob_entries(params, prompt_tokens=sum(sizes) * params.n, output_tokens=answers)
        return [_with_image_files(prepared[at], prompt) for at, prompt in enumerate(prompts)]

    def _prepare(
        self, prompt: Prompt, params: SamplingParams, enforced: Enforcement | None, *, opens_images: bool
    ) -> PreparedRequest:
        self._settings.require("generate")
        token_ids, tiles = self._tokenize(prompt, params), tuple[Tile, ...]()
        adapter = None if prompt.lora_request is None else self._settings.adapters.resolve(prompt.lora_request)
        salt = self._cache_salt(prompt, adapter, is_private=(is_private := bool(params.skip_reading_prefix_cache)))
        if self.images and opens_images:
            token_ids, tiles = self._expand(prompt, token_ids, salt)
            if len(token_ids) > self._max_model_len:
                refuse_length(str(len(token_ids)), self._max_model_len, SMALLER_IMAGES)
            if 0 < (params.truncate_prompt_tokens or 0) < len(token_ids):
                refuse_truncating_images()
        enforced = enforced or self._enforcement(prompt, params)
        if grammar := enforced.lark:
            grammar = self.grammars.after_reasoning(
                grammar, self._reasoning_state(prompt), enforced.may_open_with_newline
            )
        seed = prompt.seed if params.seed is None else params.seed
        sequence, output = self._resolver.resolve(
            *(params, len(token_ids), self._cache_tokens(), prompt.thinking if isinstance(prompt, Chat) else None),
            seed=NO_SEED if seed is None else seed % 2**64,
            priority=prompt.priority,
            cache_salt=salt,
            cache_owner=prompt.cache_owner if self._settings.shares_prefixes and not is_private else None,
            adapter=adapter,
            grammar=grammar,
            tiles=tiles,
        )
        return PreparedRequest(
            request_id=prompt.request_id,
            share=prompt.share,
            token_ids=array("i", token_ids).tobytes(),
            sequence=sequence,
            output=self._output_params(prompt, params, output, enforced),
            footprint=footprint(params, len(token_ids), len(grammar or "") + sum(len(tile.pixels) for tile in tiles)),
            text=prompt.text,
            lora_request=prompt.lora_request,
        )

    def _tokenize(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        """Tokenizes the prompt, leaving one placeholder token per image."""
        keep, side = params.truncate_prompt_tokens, params.truncation_side
        truncation = Truncation(self._max_model_len, keep, side, has_images=bool(prompt.images))
        if prompt.token_ids is None:
            text = checks.text("prompt", prompt.text)
            given = truncation.encode(self.tokenizer, text, prompt.add_special_tokens, prompt.cuts)
        else:
            given = truncation.cut(prompt.token_ids)
        token_ids = checks.token_ids("prompt", given, self._settings.vocab_size)
        if self.images:
            self.images.check(len(prompt.images), prompt.image_options, token_ids)
        elif prompt.images:
            raise InvalidInputError("This model takes text only, and the prompt has an image.", "prompt")
        elif prompt.image_options:
            warn_ignored("mm_processor_kwargs, for a model that takes text only,")
        return token_ids

    def _expand(self, prompt: Prompt, token_ids: list[int], salt: bytes) -> tuple[list[int], tuple[Tile, ...]]:
        assert self.images
        layouts = self.images.lay_out(prompt.images, prompt.image_options, salt[:_SCOPE_BYTES], self._max_model_len)
        return self.images.expand(token_ids, layouts)

    def _cache_salt(self, prompt: Prompt, adapter: Adapter | None, *, is_private: bool = False) -> bytes:
        """Returns the request's cache salt. Only requests with equal salts share KV blocks."""
        given = "" if prompt.cache_salt is None else checks.text("cache_salt", prompt.cache_salt, 1024)
        tenant, digest = prompt.share.tenant, adapter.digest if adapter else b""
        # A random ending keeps the blocks private. The request still finds its own after a restart.
        ending = os.urandom(16) if is_private or not self._settings.shares_prefixes else digest
        return _salt(self._scopes.of(tenant), given, ending)

    def _enforcement(
        self, prompt: Prompt, params: SamplingParams, field: str = "structured_outputs", *, only_known: bool = False
    ) -> Enforcement:
        """Returns how what follows the reasoning is constrained: the answer, or tool calls."""
        self.render(prompt)
        given, tenant, answer = params.constraint, prompt.share.tenant, Enforcement()
        enforcer = self.enforcer(tenant, only_known=only_known)
        if given:
            answer = self._resolver.once(params, ("grammar", tenant), lambda: enforcer.of_answer(given, field))
        return enforcer.with_calls(answer, prompt.reply) if isinstance(prompt, Chat) and prompt.reply else answer

    def _reasoning_state(self, prompt: Prompt) -> Thinking:
        """Returns how the reply begins if reasoning is exempt from grammars and stop strings, and otherwise OFF."""
        if isinstance(prompt, Chat) and prompt.reply:
            return prompt.thinking
        if not self._settings.expects_reasoning:
            return Thinking.OFF
        end = prompt.text or self.tokenizer.decode(list((prompt.token_ids or ())[-16:]))
        return Thinking.after(end, self.tokenizer.thinking_tags)

    def _output_params(
        self, prompt: Prompt, params: SamplingParams, shared: OutputParams, enforced: Enforcement
    ) -> OutputParams:
        chat, tags = prompt if isinstance(prompt, Chat) else None, self.tokenizer.thinking_tags
        reply, overrides = enforced.reply, dict[str, Any]()
        # With no reply parser, a stop string that holds the closing tag asks for the reasoning alone.
        if shared.stop and (reply or not any(tags.close in stop for stop in shared.stop)):
            state = chat.thinking if chat and not enforced.lark else self._reasoning_state(prompt)
            if state is not Thinking.OFF or (chat and tags.recurs):
                overrides["stops_skip_reasoning"] = state
        # Under a constraint, a leading space is part of the requested format.
        if chat and not (chat.continue_final_message or params.constraint) and self.tokenizer.has_space_prefix:
            overrides["drops_first_space"] = True
        if reply:
            reply = replace(reply, is_constrained=bool(enforced.lark))
            overrides |= {"reply": reply, "shown_token_ids": reply.marker_ids(self.tokenizer)}
        if enforced.marker_ids:
            overrides["shown_token_ids"] = enforced.marker_ids.union(overrides.get("shown_token_ids", ()))
        if enforced.validation:
            state = self._reasoning_state(prompt)
            parsed_as = reply or (None if state is Thinking.OFF else ReplyFormat(state, tags, is_constrained=True))
            overrides["validation"] = replace(enforced.validation, reply=parsed_as)
        return replace(shared, **overrides) if overrides else shared


@functools.lru_cache(64)  # so that waiting requests share one object
def _salt(scope: bytes, given: str, ending: bytes) -> bytes:
    return hashlib.sha256(len(scope).to_bytes(1) + scope + given.encode()).digest() + ending


def _with_image_files(request: PreparedRequest, prompt: Prompt) -> PreparedRequest:
    if not prompt.images:
        return request
    sequence = replace(request.sequence, tiles=tuple(replace(tile, pixels=b"") for tile in request.sequence.tiles))
    return replace(request, sequence=sequence, image_files=tuple(prompt.images), image_options=prompt.image_options)
