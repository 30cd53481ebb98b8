"""Checks that grammars and schemas compile, and remembers the results."""

import functools
import json
import threading
from typing import Any

from cachetools import LRUCache

from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.messages import Vocabulary
from outlast.frontend.chat import harmony
from outlast.frontend.grammar import lark
from outlast.frontend.grammar.sandbox import Job, Sandbox
from outlast.frontend.structured import MAX_GRAMMAR_LENGTH
from outlast.frontend.thinking import HARMONY, Tags, Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer

_CACHE_BYTES = 32 << 20
_CPU_S: dict[Job, float] = {"compile_grammar": 0.4, "fit_schema": 1.0}  # fitting compiles several times


def _reasoning(rules: lark.Builder, tags: Tags, state: Thinking, answer: str, needs_whole_gap: bool) -> str:
    def written(*pieces: str) -> str:
        return " ".join(rules.marker(piece) for piece in pieces if piece)

    if tags == HARMONY:
        return harmony.reasoning_before(rules, answer)
    # Families differ in how many line breaks they write here: Qwen two, Nemotron one and GLM-4.7 none.
    gap = written(tags.gap) if needs_whole_gap or not tags.gap else rf"/\n{{1,{len(tags.gap)}}}/?"
    thought = f"{rules.text_through(tags.close)} {gap}"
    return thought if state is Thinking.BEGUN else f"({written(tags.open, tags.label)} {thought})?"


class UncheckedGrammar(Exception):
    """Raised when a grammar is not cached, so that checking it would need the sandbox."""


class Grammars:
    """Checks grammars, and caches the results per tenant. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_token_ids = tokenizer, vocab_size, eos_token_ids
        self._results: LRUCache[object, tuple[dict[str, str], int]] = LRUCache(_CACHE_BYTES, lambda kept: kept[1])
        self._lock = threading.Lock()
        self.after_reasoning = functools.lru_cache(8)(self._after_reasoning)  # the prompts of a call share one string
        self.sandbox = Sandbox()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        size = max(self._vocab_size, self._tokenizer.size)
        return Vocabulary(self._tokenizer.to_json(), size, sorted(self._eos_token_ids), self._tokenizer.added_text_ids)

    def check(self, source: str, parameter: str, tenant: int = 0, *, only_known: bool = False) -> str:
        """Takes Lark or GBNF, and returns Lark. With `only_known` it raises `UncheckedGrammar` rather than block."""
        if not self._eos_token_ids:
            raise InvalidInputError(f"{parameter} needs a model that has an end token.", parameter)
        checks.text(parameter, source, MAX_GRAMMAR_LENGTH)
        result = self._result("compile_grammar", tenant, only_known, source=source)
        if error := result.get("error"):
            raise InvalidInputError(f"{parameter} cannot be enforced: {error}.", parameter)
        self.vocabulary  # noqa: B018 - made here, so that the supervisor's thread need not
        return result["lark"]

    def fit(self, schema: Any, closes_objects: bool, tenant: int = 0, *, only_known: bool = False) -> dict[str, str]:
        """Returns the result of `sandboxed/fit_schema.py`, which has `error` if the schema cannot be used."""
        if len(text := json.dumps(schema, ensure_ascii=False)) > MAX_GRAMMAR_LENGTH:
            return {"error": f"a schema may have at most {MAX_GRAMMAR_LENGTH:,} characters, got {len(text):,}"}
        return self._result("fit_schema", tenant, only_known, schema=text, closes_objects=closes_objects)

    def _after_reasoning(self, answer: str, state: Thinking, needs_whole_gap: bool) -> str:
        """The parser drops the gap after the reasoning. Unless that is whole, it may take an answer's line break."""
        if state is Thinking.OFF:
            return json.dumps({"grammars": [{"lark_grammar": answer}]})
        rules = lark.Builder(self._tokenizer)
        opening = _reasoning(rules, self._tokenizer.thinking_tags, state, answer, needs_whole_gap)
        parts = [{"lark_grammar": rules.start_at(f"{opening} @answer")}, {"name": "answer", "lark_grammar": answer}]
        return json.dumps({"grammars": parts})

    def _result(self, job: Job, tenant: int, only_known: bool, **arguments: str | bool) -> dict[str, str]:
        key = tenant, job, *arguments.values()
        with self._lock:
            if kept := self._results.get(key):
                return kept[0]
        if only_known:
            raise UncheckedGrammar
        too_complex = {"error": f"it is too complex to compile in {_CPU_S[job]} s and 1 GiB"}
        result = self.sandbox.run(job, _CPU_S[job], **arguments) or too_complex
        size_bytes = 1000 + sum(len(str(each)) for each in (*arguments.values(), *result.values()))
        with self._lock:
            self._results[key] = result, min(size_bytes, _CACHE_BYTES)
        return result
