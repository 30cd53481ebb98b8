"""Grammar masks for structured output. A mask depends only on the sequence's tokens, so a replay reproduces it."""

import concurrent.futures
import re
import time
from array import array
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from cachetools import LRUCache

from outlast.common.errors import InvalidInputError
from outlast.common.ipc.messages import MAX_DRAFT_TOKENS, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_Compiling: TypeAlias = "concurrent.futures.Future[LLMatcher]"
_CACHE_BYTES = 32 << 20
_BYTES_PER_GRAMMAR, _BYTES_PER_CHARACTER = 1 << 19, 100
_WAIT_S = 0.003  # enough for most grammars, and keeps an idle worker from spinning


class Allowed(NamedTuple):
    """What a grammar allows next."""

    mask: bytes  # all zeros once the grammar has failed
    forced_id: int | None  # the only token in the mask, within fixed text
    is_complete: bool
    error: str | None


class Matcher:
    """Follows a sequence through its grammar. The sequence's last few tokens may be draft tokens, and change.

    It goes back to a copy, and never uses llguidance's rollback. That keeps the last mask, and returns it again for
    another branch of the grammar if the lexer's state is the same there.
    """

    def __init__(self, start: "LLMatcher") -> None:
        self._start, self._matcher = start, start.deep_copy()
        self._path = array("i")  # the output that was last asked about
        self._consumed = 0  # how much of that the matcher has read
        self._saved: tuple[LLMatcher, int] | None = None  # a copy, and how much of the path it has read
        self._allowed: dict[int, Allowed] = {}  # after some of the path's prefixes, by length
        self.error: str | None = None

    def allowed_after(self, token_ids: "array[int]", prompt_length: int) -> Allowed:
        length = self._follow(token_ids, prompt_length)
        if length not in self._allowed:
            self._allowed[length] = _allowed_by(self._seek(length))
        self.error = self._allowed[length].error
        return self._allowed[length]

    def save(self, token_ids: "array[int]", prompt_length: int) -> None:
        """Call it before a token that may be rejected. Otherwise, going back reads the whole output again."""
        if (length := self._follow(token_ids, prompt_length)) >= self._consumed:
            self._saved = self._seek(length).deep_copy(), length

    def forget_before(self, length: int) -> None:
        """Frees the masks for outputs that are shorter than `length`."""
        self._allowed = {at: allowed for at, allowed in self._allowed.items() if at >= length}

    def _follow(self, token_ids: "array[int]", prompt_length: int) -> int:
        """Makes the path begin with the sequence's output, and returns the output's length."""
        path, length = self._path, len(token_ids) - prompt_length
        first, shared = max(len(path) - MAX_DRAFT_TOKENS, 0), min(len(path), length)
        while path[first:shared] != token_ids[prompt_length + first : prompt_length + shared]:
            shared -= 1
        if shared < length:
            if shared < len(path):
                self._go_back(shared)
                self._allowed = {at: allowed for at, allowed in self._allowed.items() if at <= shared}
            path[shared:] = token_ids[prompt_length + shared :]
        return length

    def _go_back(self, length: int) -> None:
        if length < self._consumed:
            saved, self._saved = self._saved, None
            self._matcher, self._consumed = saved if saved and saved[1] <= length else (self._start.deep_copy(), 0)

    def _seek(self, length: int) -> "LLMatcher":
        self._go_back(length)
        if length > self._consumed:
            self._matcher.consume_tokens(self._path[self._consumed : length].tolist())
        self._consumed = length
        return self._matcher


def _allowed_by(matcher: "LLMatcher") -> Allowed:
    forced, mask = matcher.compute_ff_tokens(), matcher.compute_bitmask()  # the second reuses the first's work
    if matcher.is_error():
        return Allowed(bytes(len(mask)), None, matcher.is_stopped(), _explain(matcher.get_error()))
    return Allowed(mask, forced[0] if forced else None, matcher.is_stopped(), None)


class GrammarCompiler:
    """Compiles grammars on a background thread, while steps continue."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "grammars")
        self._compiled: LRUCache[tuple[int, str], tuple[_Compiling, int]] = LRUCache(_CACHE_BYTES, lambda kept: kept[1])
        self._deadline = 0.0

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = self._thread.submit(_read, vocabulary)

    def begin_step(self) -> None:
        self._deadline = time.monotonic() + _WAIT_S

    def matcher(self, grammar: str, tenant: int) -> Matcher | None:
        """Returns a new matcher, or None while compiling. The cache is per API key, so timing leaks nothing."""
        if (key := (tenant, grammar)) not in self._compiled:
            size = min(_BYTES_PER_GRAMMAR + _BYTES_PER_CHARACTER * len(grammar), _CACHE_BYTES)
            self._compiled[key] = self._thread.submit(self._compile, grammar), size
        try:
            return Matcher(self._compiled[key][0].result(max(self._deadline - time.monotonic(), 0)))
        except TimeoutError:
            return None

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer.result(), grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise InvalidInputError(_explain(matcher.get_error()))
        return matcher


class _TextEncoder:
    """A tokenizer wrapper for llguidance, which tokenizes the text that a grammar forces and then allows only that.

    llguidance's default parses special tokens out of plain text, and treats any added token in <...> as special.
    """

    bos_token_id = None

    def __init__(self, own: "LLTokenizer", vocabulary: Vocabulary) -> None:
        self._own, self.eos_token_id = own, own.eos_token
        ids, text_ids = range(own.vocab_size), set(vocabulary.added_text_ids) - set(own.eos_tokens)
        self._special = set(filter(own.is_special_token, ids)) - text_ids
        self.tokens, self.special_token_ids = [own.decode_bytes([at]) for at in ids], sorted(self._special)

    def __call__(self, data: bytes) -> list[int]:
        text, ids = data.decode(), self._own.tokenize_bytes(data)
        spelled = self._own.decode_str([at for at in ids if at in self._special][:1])
        if len(spelled) > 1 and spelled in text:
            parts = re.split(f"(?<={re.escape(spelled[:-1])})(?={re.escape(spelled[-1])})", text)
            return [at for part in parts for at in self(part.encode())]
        is_exact = not spelled and self._own.decode_bytes(ids) == data  # a normalizer may have changed it
        return ids if is_exact else self._own.greedy_tokenize(text)


def _read(vocabulary: Vocabulary) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    size, eos_token_ids = vocabulary.size, vocabulary.eos_token_ids
    try:
        own = LLTokenizer(vocabulary.tokenizer_json, size, eos_token_ids, slices=[])
        return LLTokenizer(TokenizerWrapper(_TextEncoder(own, vocabulary)), size, eos_token_ids)
    except ValueError as error:
        raise InvalidInputError(f"Structured output cannot use this model's tokenizer: {error}") from None


def _explain(error: str) -> str:
    return f"The grammar cannot be enforced: {error.splitlines()[0][:500]}"
