"""Checks `SamplingParams` against the model, and splits them into the worker's part and the engine's."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.sequence_params import Sampling, SequenceParams, ThinkingBudget
from outlast.frontend.request import Footprint, OutputParams
from outlast.frontend.sampling_params import SamplingParams
from outlast.frontend.settings import Settings
from outlast.frontend.thinking import HARMONY, START, Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer

Value = TypeVar("Value")
MAX_LOGPROB_ENTRIES = 4_000_000  # in one request's results: about 1 GB
_BYTES_PER_TOKEN = 48  # a Python integer in a list
_BYTES_PER_LISTED_ID = 100  # in a set or a dict, and sometimes in two
_BYTES_PER_LOGPROB = 250
_shared_footprint = functools.lru_cache(1024)(Footprint)  # so that waiting requests of one size share an object


def footprint(params: SamplingParams, prompt_tokens: int, more_bytes: int = 0) -> Footprint:
    """Estimates a request's memory. One choice's output is left out, since the KV cache bounds what is running."""
    lists = (params.stop_token_ids, params.allowed_token_ids, params.logit_bias, *(params.bad_words or ()))
    listed_ids, kept_tokens = sum(len(items or ()) for items in lists), (params.width - 1) * (params.max_tokens or 0)
    branch_bytes = prompt_tokens * _BYTES_PER_TOKEN + listed_ids * _BYTES_PER_LISTED_ID + more_bytes
    logprob_bytes = _logprob_entries(params, prompt_tokens, kept_tokens) * _BYTES_PER_LOGPROB
    return _shared_footprint(branch_bytes + kept_tokens * _BYTES_PER_TOKEN + logprob_bytes, branch_bytes)


def pooling_footprint(tokens: int, vector_size: int) -> Footprint:
    return _shared_footprint(tokens * _BYTES_PER_TOKEN + 4 * vector_size, tokens * _BYTES_PER_TOKEN)


def _logprob_entries(params: SamplingParams, prompt_tokens: int, output_tokens: int) -> int:
    counts = ((params.prompt_logprobs, prompt_tokens), (params.num_logprobs, output_tokens))
    return sum((abs(top) + 1) * tokens for top, tokens in counts if top is not None)


class ParamsResolver:
    """Resolves the engine's private copies of `SamplingParams`, which must not change afterwards."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._eos_token_ids, self._vocab_size = tokenizer, eos_token_ids, settings.vocab_size
        self._max_model_len, self._max_logprobs = settings.worker.max_model_len, settings.max_logprobs
        self._shared: dict[object, object] = {}

    def once(self, params: SamplingParams, key: object, make: Callable[[], Value]) -> Value:
        """Caches a value while `params` lives, so that a call's prompts share the work on its lists and its schema."""
        if (key := (id(params), key)) not in self._shared:
            self._shared[key] = make()
            weakref.finalize(params, self._shared.pop, key, None)
        return cast(Value, self._shared[key])

    def resolve(
        self, params: SamplingParams, length: int, cache_tokens: int, thinking: Thinking | None, **per_prompt: Any
    ) -> tuple[SequenceParams, OutputParams]:
        """Resolves `params` for a prompt of `length` tokens. `per_prompt` holds further `SequenceParams` fields."""
        has_grammar = bool(per_prompt.get("grammar"))
        sequence, output = self.once(params, has_grammar, lambda: self._for_any_prompt(params, has_grammar))
        if length > cache_tokens:
            raise InvalidInputError(
                f"The prompt has {length} tokens and the whole KV cache holds {cache_tokens}. Shorten it or raise "
                "kv_cache_memory_bytes.",
                "prompt",
            )
        # The last token of an answer needs no position and no cache, so a prompt that fills either gets one.
        room = min(max(self._max_model_len - length, 1), cache_tokens + 1 - length)
        max_tokens = min(params.max_tokens or max(self._room_for_logprobs(params, length), 1), room)
        self.check_logprob_entries(params, prompt_tokens=length, output_tokens=max_tokens)
        min_length, max_length = length + min(params.min_tokens, max_tokens), length + max_tokens
        sequence = replace(sequence, prompt_length=length, min_length=min_length, max_length=max_length, **per_prompt)
        if (budget := params.thinking_token_budget) is not None and budget < max_length:
            sequence = self._with_thinking_budget(sequence, thinking, budget)
        return sequence, output

    def check_logprob_entries(self, params: SamplingParams, *, prompt_tokens: int, output_tokens: int) -> None:
        """Limits the logprobs that the engine process must hold. `output_tokens` is per choice."""
        entries = _logprob_entries(params, prompt_tokens, output_tokens * params.width)
        if entries > MAX_LOGPROB_ENTRIES and self._max_logprobs != -1:
            raise InvalidInputError(
                f"The results could hold {entries:,} logprobs, and the limit is {MAX_LOGPROB_ENTRIES:,}. "
                "Lower logprobs, n or max_tokens.",
                "logprobs",
            )

    def _room_for_logprobs(self, params: SamplingParams, prompt_tokens: int) -> int:
        """Returns the length of the longest answer whose logprobs stay within the limit."""
        if self._max_logprobs == -1 or params.num_logprobs is None:
            return self._max_model_len
        spare = MAX_LOGPROB_ENTRIES - _logprob_entries(params, prompt_tokens, 0)
        return spare // _logprob_entries(params, 0, params.width)

    def _with_thinking_budget(self, sequence: SequenceParams, state: Thinking | None, budget: int) -> SequenceParams:
        if state is Thinking.OFF:
            return sequence
        tags = self._tokenizer.thinking_tags
        opener, closer = map(self._tokenizer.marker_id, (tags.open, tags.close))
        if opener is None or closer is None:
            raise InvalidInputError(
                f"thinking_token_budget needs a model with tokens of its own for {tags.open} and {tags.close}.",
                "thinking_token_budget",
            )
        encode, bad_words = self._tokenizer.encode_continuation, sequence.bad_words
        opening, header = [opener], 1 + len(encode(tags.label))
        if tags == HARMONY:  # its other messages open with the same token, and it could begin a second analysis
            opening, header = [opener, *encode(tags.label)], header + 1
            bad_words += ((*encode(f"{START}assistant"), *opening),)
        limit = ThinkingBudget(
            opening=tuple(opening), closing=closer, tokens=header + budget, may_be_open=state is not Thinking.OPTIONAL
        )
        return replace(sequence, thinking_budget=limit, bad_words=bad_words)

    def _for_any_prompt(self, params: SamplingParams, has_grammar: bool) -> tuple[SequenceParams, OutputParams]:
        stop_ids = frozenset(self._ids("stop_token_ids", params.stop_token_ids))
        self._ids("logit_bias", list(params.logit_bias or ()))
        sequence = SequenceParams(
            prompt_length=0,
            max_length=0,
            has_max_tokens=bool(params.max_tokens),
            stop_token_ids=stop_ids if params.ignore_eos and not has_grammar else stop_ids | self._eos_token_ids,
            early_banned_ids=tuple(stop_ids | self._eos_token_ids) if params.min_tokens else (),
            bad_words=self._bad_words(params.bad_words or []),
            penalty_window=params.penalty_window,
            sampling=Sampling(
                temperature=params.temperature if params.top_p else 0.0,
                top_k=min(max(params.top_k, 0), self._vocab_size),
                top_p=params.top_p,
                min_p=params.min_p,
                repetition_penalty=params.repetition_penalty,
                frequency_penalty=params.frequency_penalty,
                presence_penalty=params.presence_penalty,
                allowed_token_ids=tuple(set(self._ids("allowed_token_ids", params.allowed_token_ids))),
                logit_bias=params.logit_bias or {},
            ),
            logprobs=0 if params.logprob_token_ids else self._top_count("logprobs", params.logprobs),
            logprob_token_ids=tuple(dict.fromkeys(self._ids("logprob_token_ids", params.logprob_token_ids))),
            prompt_logprobs=self._top_count("prompt_logprobs", params.prompt_logprobs),
        )
        return sequence, _output_params(params)

    def _ids(self, name: str, ids: list[int] | None) -> list[int]:
        return checks.token_ids(name, ids, self._vocab_size) if ids else []

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        """Tokenizes each word twice: at the start of a text, and after a space."""
        spellings = {space + word.lstrip() for word in words for space in ("", " ")}
        encoded = (self._tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings)
        return tuple(tuple(self._ids("bad_words", ids)) for ids in encoded if ids)

    def _top_count(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        if self._max_logprobs != -1 and not 0 <= count <= self._max_logprobs:
            checks.refuse(name, f"between 0 and max_logprobs ({self._max_logprobs})", count)
        return self._vocab_size if count == -1 else min(count, self._vocab_size)


def _output_params(params: SamplingParams) -> OutputParams:
    return OutputParams(
        n=params.n,
        width=params.width,
        is_beam_search=bool(params.use_beam_search),
        length_penalty=params.length_penalty,
        early_stopping=params.early_stopping,
        kind=params.output_kind,
        stream_interval=params.stream_interval,
        min_tokens=params.min_tokens,
        max_tokens=params.max_tokens,
        ignore_eos=bool(params.ignore_eos),
        stop=tuple(params.stop or ()),
        include_stop=bool(params.include_stop_str_in_output),
        repetition_detection=params.repetition_detection,
        detokenize=bool(params.detokenize),
        skip_special_tokens=bool(params.skip_special_tokens),
        prompt_logprob_start=params.prompt_logprob_start or 0,
    )
