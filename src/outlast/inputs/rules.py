"""Checks a request against the loaded model, and turns it into the rules that the worker follows."""

import dataclasses
import functools
import hashlib
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.logs import warn_ignored
from outlast.common.rules import Rules, Sampling, ThinkingBudget, Tile
from outlast.common.sampling_params import SamplingParams
from outlast.common.structured import StructuredOutputsParams
from outlast.inputs.adapters import Adapters
from outlast.inputs.chat import Chat, role_and_text
from outlast.inputs.grammars import Grammars, lark_of
from outlast.inputs.prompts import Prompt, refuse_length, refuse_truncating_images, tokenize
from outlast.inputs.thinking import HARMONY, START, Opening, Thinking
from outlast.inputs.tokenizer import Tokenizer
from outlast.inputs.vision import SMALLER_IMAGES, Vision

MAX_LOGPROB_ENTRIES = 4_000_000  # in one request's results: about 1 GB


def logprob_entries(params: SamplingParams, prompt_tokens: int, output_tokens: int) -> int:
    counts = ((params.prompt_logprobs, prompt_tokens), (params.num_logprobs, output_tokens))
    return sum((abs(top) + 1) * tokens for top, tokens in counts if top is not None)


@dataclass(slots=True)
class Terms:
    """A checked copy of a caller's parameters. Many prompts can share one, and with it the work on its lists."""

    params: SamplingParams
    rules: Rules | None = None  # the part that no prompt changes, once it has been worked out
    shown_token_ids: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser
    allows_any_text: bool = False  # its grammar constrains tool calls only
    penalty_window: int | None = None  # see Rules

    @classmethod
    def of(cls, params: object) -> "Terms":
        if type(params).__name__ == "PoolingParams":
            checks.unsupported("PoolingParams", "embeddings")
        if not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)
        return cls(params.clone())

    def stand_for(self, params: object) -> bool:
        try:
            return isinstance(params, SamplingParams) and vars(params) == vars(self.params)
        except (ValueError, RuntimeError):  # a field holds an array or a tensor
            return False


@dataclass(frozen=True, kw_only=True)
class RuleBook:
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    max_logprobs: int
    eos_token_ids: frozenset[int]
    adapters: Adapters
    vision: Vision | None
    grammars: Grammars
    has_reasoning_parser: bool
    constraint_defaults: dict[str, Any]

    def lark_of(self, constraint: StructuredOutputsParams) -> str:
        """With the operator's structured_outputs_config."""
        return lark_of(dataclasses.replace(constraint, **self.constraint_defaults))

    @functools.cached_property
    def has_space_prefix(self) -> bool:
        """Whether a space before a text's first word is the tokenizer's own, which decoding takes away."""
        return self.tokenizer.decode(self.tokenizer.encode_continuation(" a")) == "a"

    def opening(self, chat: Chat, prompt: Prompt) -> Opening:
        tokenizer, tags = self.tokenizer, self.tokenizer.thinking_tags
        if not (
            self.has_reasoning_parser or "think>" in chat.template_for(tokenizer) or tokenizer.marker_id(tags.open)
        ):
            state = Thinking.OFF
        elif chat.continue_final_message:
            state = Thinking.within(role_and_text(chat.messages[-1])[1], tags)
        else:
            state = Thinking.after(prompt.text or "", tags)
        return Opening(state, is_new_message=not chat.continue_final_message)

    def tokenize(self, prompt: Prompt, terms: Terms) -> list[int]:
        """With one placeholder for each picture, at which this takes no look."""
        keep, side = terms.params.truncate_prompt_tokens, terms.params.truncation_side
        given = tokenize(prompt, self.tokenizer, self.max_model_len, keep, side)
        ids = checks.token_ids("prompt", given, self.vocab_size)
        if self.vision:
            self.vision.check(prompt, ids)
        elif prompt.images:
            raise InvalidInputError("This model takes text only, and the prompt has an image.", "prompt")
        elif prompt.image_options:
            warn_ignored("mm_processor_kwargs, for a model that takes text only,")
        return ids

    def expand(self, prompt: Prompt, terms: Terms, ids: list[int]) -> tuple[list[int], tuple[Tile, ...]]:
        if not self.vision:
            return ids, ()
        ids, tiles = self.vision.expand(ids, self.vision.lay_out(prompt, self.max_model_len))
        if len(ids) > self.max_model_len:
            refuse_length(str(len(ids)), self.max_model_len, SMALLER_IMAGES)
        if 0 < (terms.params.truncate_prompt_tokens or 0) < len(ids):
            refuse_truncating_images()
        return ids, tiles

    def rules(self, prompt: Prompt, terms: Terms, length: int, cache_tokens: int) -> Rules:
        """For a prompt of `length` tokens, less what the engine adds: the tiles, the priority and the seed."""
        params = terms.params
        terms.rules = terms.rules or self._for_any_prompt(params, prompt.tenant)
        adapter = None if prompt.lora_request is None else self.adapters.resolve(prompt.lora_request)
        if length > cache_tokens:
            raise InvalidInputError(
                f"The prompt has {length} tokens and the whole KV cache holds {cache_tokens}. Shorten it or raise "
                "kv_cache_memory_bytes.",
                "prompt",
            )
        # The last token of an answer needs no position and no cache, so a prompt that fills either gets one.
        room = min(max(self.max_model_len - length, 1), cache_tokens + 1 - length)
        if not params.max_tokens:
            room = min(room, max(self._room_for_logprobs(params, length), 1))
        salt = "" if prompt.cache_salt is None else checks.text("cache_salt", prompt.cache_salt, 1024)
        rules = replace(
            terms.rules,
            prompt_length=length,
            max_length=length + min(params.max_tokens or room, room),
            has_max_tokens=bool(params.max_tokens),
            min_length=length + min(params.min_tokens, room),
            cache_salt=hashlib.sha256(salt.encode()).digest() + (adapter.stamp if adapter else b""),
            adapter=adapter,
            grammar=terms.rules.grammar and self.grammars.after_reasoning(terms.rules.grammar, self.thinking(prompt)),
            penalty_window=terms.penalty_window,
        )
        if (budget := params.thinking_token_budget) is not None and budget < rules.max_length:
            rules = self._with_thinking_budget(rules, prompt, budget)
        self.check_logprob_entries(params, prompt_tokens=length, output_tokens=rules.max_length - length)
        return rules

    def check_logprob_entries(self, params: SamplingParams, *, prompt_tokens: int, output_tokens: int) -> None:
        """Results are held by the engine's process, which nobody restarts. `output_tokens` is for one choice."""
        entries = logprob_entries(params, prompt_tokens, output_tokens * params.width)
        if entries > MAX_LOGPROB_ENTRIES and self.max_logprobs != -1:
            raise InvalidInputError(
                f"The results could hold {entries:,} logprobs, and the limit is {MAX_LOGPROB_ENTRIES:,}. "
                "Lower logprobs, n or max_tokens.",
                "logprobs",
            )

    def thinking(self, prompt: Prompt) -> Thinking:
        """Where the caller gets one text, all of it is constrained, unless the engine was told to expect reasoning."""
        if prompt.thinking or not self.has_reasoning_parser:
            return prompt.thinking or Thinking.OFF
        end = prompt.text or self.tokenizer.decode((prompt.token_ids or ())[-16:])
        return Thinking.after(end, self.tokenizer.thinking_tags)

    def _room_for_logprobs(self, params: SamplingParams, prompt_tokens: int) -> int:
        """The longest answer whose results stay within the limit."""
        if self.max_logprobs == -1 or params.num_logprobs is None:
            return self.max_model_len
        spare = MAX_LOGPROB_ENTRIES - logprob_entries(params, prompt_tokens, 0)
        return spare // logprob_entries(params, 0, params.width)

    def _with_thinking_budget(self, rules: Rules, prompt: Prompt, budget: int) -> Rules:
        state, tags = prompt.opening and prompt.opening.thinking, self.tokenizer.thinking_tags
        if state is Thinking.OFF:
            return rules
        opener, closer = map(self.tokenizer.marker_id, (tags.open, tags.close))
        if opener is None or closer is None:
            raise InvalidInputError(
                f"thinking_token_budget needs a model with tokens of its own for {tags.open} and {tags.close}.",
                "thinking_token_budget",
            )
        spell, bad_words = self.tokenizer.encode_continuation, rules.bad_words
        opening, header = [opener], 1 + len(spell(tags.label))
        if tags is HARMONY:  # its other messages open with the same token, and it could begin a second analysis
            opening, header = [opener, *spell(tags.label)], header + 1
            bad_words += ((*spell(f"{START}assistant"), *opening),)
        limit = ThinkingBudget(
            opening=tuple(opening), closing=closer, tokens=header + budget, may_be_open=state is not Thinking.OPTIONAL
        )
        return replace(rules, thinking_budget=limit, bad_words=bad_words)

    def _for_any_prompt(self, params: SamplingParams, tenant: int) -> Rules:
        constraint = params.structured_outputs or params.guided_decoding
        stop_ids = frozenset(self._ids("stop_token_ids", params.stop_token_ids))
        return Rules(
            prompt_length=0,
            max_length=0,
            stop_token_ids=stop_ids if params.ignore_eos and not constraint else stop_ids | self.eos_token_ids,
            early_banned_ids=tuple(stop_ids | self.eos_token_ids) if params.min_tokens else (),
            bad_words=self._bad_words(params.bad_words or []),
            grammar=self.grammars.check(self.lark_of(constraint), "structured_outputs", tenant) if constraint else None,
            sampling=self._sampling(params),
            logprobs=0 if params.logprob_token_ids else self._top_count("logprobs", params.logprobs),
            logprob_token_ids=tuple(dict.fromkeys(self._ids("logprob_token_ids", params.logprob_token_ids))),
            prompt_logprobs=self._top_count("prompt_logprobs", params.prompt_logprobs),
        )

    def _sampling(self, params: SamplingParams) -> Sampling:
        self._ids("logit_bias", list(params.logit_bias or ()))
        return Sampling(
            temperature=params.temperature if params.top_p else 0.0,
            top_k=min(max(params.top_k, 0), self.vocab_size),
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            allowed_token_ids=tuple(set(self._ids("allowed_token_ids", params.allowed_token_ids))),
            logit_bias=params.logit_bias or {},
        )

    def _ids(self, name: str, ids: list[int] | None) -> list[int]:
        return checks.token_ids(name, ids, self.vocab_size) if ids else []

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Each at the start of a text and after a space."""
        spellings = {space + word.lstrip() for word in words for space in ("", " ")}
        encoded = (self.tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings)
        return tuple(tuple(self._ids("bad_words", ids)) for ids in encoded if ids)

    def _top_count(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        if self.max_logprobs != -1 and not 0 <= count <= self.max_logprobs:
            checks.refuse(name, f"between 0 and max_logprobs ({self.max_logprobs})", count)
        return self.vocab_size if count == -1 else min(count, self.vocab_size)
