"""Turns a constraint into a grammar that is known to compile."""

import dataclasses
import functools
import json
import subprocess
import sys
import threading
from typing import Any, NamedTuple

from cachetools import LRUCache

from outlast.common import checks, environment
from outlast.common.errors import EngineGenerateError, InvalidInputError
from outlast.common.ipc.messages import Vocabulary
from outlast.frontend.chat import harmony
from outlast.frontend.grammar import grammar_check, lark
from outlast.frontend.structured import MAX_GRAMMAR_LENGTH, StructuredOutputsParams
from outlast.frontend.thinking import HARMONY, Tags, Thinking
from outlast.frontend.tokenization.tokenizer import Tokenizer

_CACHE_BYTES = 16 << 20
_CHECK_TIMEOUT_S = 60
_TOO_COMPLEX = f"it is too complex to compile in {grammar_check.CPU_SECONDS} s and 1 GiB"


class _CheckResult(NamedTuple):
    size_bytes: int
    lark: str = ""
    error: str = ""


def lark_of(constraint: StructuredOutputsParams, **overrides: Any) -> str:
    """Converts a constraint to Lark. A `grammar` constraint, which may be GBNF, is returned unchanged."""
    from llguidance import regex_to_lark

    constraint = dataclasses.replace(constraint, **overrides) if overrides else constraint
    if constraint.grammar is not None:
        return constraint.grammar
    if constraint.regex is not None:
        return f"start: /{regex_to_lark(constraint.regex)}/"
    if constraint.choice is not None:
        return f"start: CHOICE\nCHOICE: {lark.one_of(map(lark.literal, constraint.choice))}"
    schema = {"type": "object"} if constraint.json is None else constraint.json
    layout: dict[str, Any] = lark.NO_WHITESPACE if constraint.disable_any_whitespace else lark.SOME_WHITESPACE
    if constraint.whitespace_pattern and not constraint.disable_any_whitespace:
        layout = {"whitespace_pattern": constraint.whitespace_pattern}
    return f"start: {lark.json_value(_closed(schema) if constraint.disable_additional_properties else schema, layout)}"


def _closed(schema: Any) -> Any:
    """Sets additionalProperties to false by default in every object that lists its properties."""
    if not isinstance(schema, dict):
        return list(map(_closed, schema)) if isinstance(schema, list) else schema
    closed = {"additionalProperties": False} if "properties" in schema else {}
    named = {
        key: {name: _closed(each) for name, each in schema[key].items()}
        for key in ("properties", "$defs", "definitions")
        if isinstance(schema.get(key), dict)
    }
    nested = {key: _closed(schema[key]) for key in ("items", "prefixItems", "anyOf", "oneOf") if key in schema}
    return closed | schema | named | nested


def _reasoning(rules: lark.Builder, tags: Tags, state: Thinking, answer: str) -> str:
    def written(*pieces: str) -> str:
        return " ".join(rules.marker(piece) for piece in pieces if piece)

    if tags == HARMONY:
        return harmony.reasoning_before(rules, answer)
    thought = f"{rules.text_through(tags.close)} {written(tags.gap)}"
    return thought if state is Thinking.BEGUN else f"({written(tags.open, tags.label)} {thought})?"


class UncheckedGrammar(Exception):
    """Raised when a grammar is not cached, so that checking it would need a subprocess."""


class Grammars:
    """Checks grammars, and caches the results per tenant. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_token_ids = tokenizer, vocab_size, eos_token_ids
        self._results: LRUCache[tuple[int, str], _CheckResult] = LRUCache(_CACHE_BYTES, lambda each: each.size_bytes)
        self._lock = threading.Lock()
        self.after_reasoning = functools.lru_cache(8)(self._after_reasoning)  # the prompts of a call share one string
        self._environment = environment.for_children()

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        size = max(self._vocab_size, self._tokenizer.size)
        return Vocabulary(self._tokenizer.to_json(), size, sorted(self._eos_token_ids), self._tokenizer.added_text_ids)

    def check(self, source: str, parameter: str, tenant: int = 0, *, only_known: bool = False) -> str:
        """Takes Lark or GBNF, and returns Lark. With `only_known` it raises `UncheckedGrammar` rather than block."""
        if not self._eos_token_ids:
            raise InvalidInputError(f"{parameter} needs a model that has an end token.", parameter)
        checks.text(parameter, source, MAX_GRAMMAR_LENGTH)
        with self._lock:
            result = self._results.get((tenant, source))
        if not result:
            if only_known:
                raise UncheckedGrammar
            result = _CheckResult(2 * len(source) + 1000, **self._compile_in_subprocess(source))
            with self._lock:
                self._results[tenant, source] = result
        if result.error:
            raise InvalidInputError(f"{parameter} cannot be enforced: {result.error}.", parameter)
        self.vocabulary  # noqa: B018 - made here, so that the supervisor's thread need not
        return result.lark

    def _after_reasoning(self, answer: str, state: Thinking) -> str:
        if state is Thinking.OFF:
            return json.dumps({"grammars": [{"lark_grammar": answer}]})
        rules = lark.Builder(self._tokenizer)
        opening = _reasoning(rules, self._tokenizer.thinking_tags, state, answer)
        parts = [{"lark_grammar": rules.start_at(f"{opening} @answer")}, {"name": "answer", "lark_grammar": answer}]
        return json.dumps({"grammars": parts})

    def _compile_in_subprocess(self, source: str) -> dict[str, str]:
        command = [sys.executable, "-P", grammar_check.__file__]
        try:
            written = subprocess.run(
                command,
                input=source.encode(),
                capture_output=True,
                env=self._environment,
                process_group=0,
                timeout=_CHECK_TIMEOUT_S,
            ).stdout
        except (OSError, subprocess.TimeoutExpired) as cause:
            raise EngineGenerateError.caused_by(cause, "The grammar could not be checked") from cause
        result: dict[str, str] = json.loads(written) if written.endswith(b"\n") else {"error": _TOO_COMPLEX}
        if error := result.get("error"):
            # Keeps only the cause. The rest quotes the generated grammar, which a schema's author never wrote.
            cause_only = error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
            return {"error": cause_only.partition(". Enable '")[0][:500]}
        return result
