"""Validates finished answers against the keywords of their schemas that a grammar cannot hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from outlast.common.errors import EngineGenerateError
from outlast.frontend.grammar.sandbox import Job, Sandbox
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.tokenization.tokenizer import Tokenizer

_CPU_S, _CPU_S_PER_CHARACTER = 0.4, 1e-6


class TagRules(Struct, frozen=True):
    lark: str  # a structural tag's grammar over bytes
    captures: tuple[tuple[str, str], ...]  # as `TagGrammar` has them


class Validation(Struct, frozen=True):
    """What a request's answers are validated against. Each schema is the JSON text of its normal form."""

    answer: str | None = None
    tags: TagRules | None = None
    arguments: dict[str, str] = {}  # by the tool's name
    refused_tools: dict[str, str] = {}  # why each may not be called
    reply: ReplyFormat | None = None  # how to find the answer and the calls, unless the answer is the whole text


class Validator:
    """Its methods block, and may be called from any thread."""

    def __init__(self, sandbox: Sandbox, tokenizer: Tokenizer, eos_token_ids: frozenset[int]) -> None:
        self._sandbox, self._tokenizer, self._eos_token_ids = sandbox, tokenizer, eos_token_ids

    def validate(self, validation: Validation, choices: Sequence[Sequence[int]]) -> None:
        """Raises `EngineGenerateError` for the first miss. A choice that the model did not finish is let through."""
        texts = [self._text(ids[:-1]) for ids in choices if ids and ids[-1] in self._eos_token_ids]
        answers, arguments = list[str](), defaultdict[str, list[str]](list)
        for name, text in _parts(texts, validation.reply):
            (answers if name is None else arguments[name]).append(text)
        for name, calls in arguments.items():
            if problem := validation.refused_tools.get(name):
                raise EngineGenerateError(f"The model called a tool that cannot be used. {problem}")
            if schema := validation.arguments.get(name):
                self._run(f"The call to the tool {name!r}", "validate_values", calls, schema=schema)
        if answers and validation.answer:
            self._run("The answer", "validate_values", answers, schema=validation.answer)
        if answers and (tags := validation.tags):
            self._run("The answer", "validate_tags", answers, lark=tags.lark, captures=tags.captures)

    def _text(self, token_ids: Sequence[int]) -> str:
        """Decodes afresh, since the request's own text may be cut, lack its markers or not be made at all."""
        return b"".join(map(self._tokenizer.token_bytes, token_ids)).decode(errors="replace")

    def _run(self, subject: str, job: Job, texts: list[str], **arguments: Any) -> None:
        cpu_s = _CPU_S + _CPU_S_PER_CHARACTER * sum(map(len, texts)) * (20 if job == "validate_tags" else 1)
        result = self._sandbox.run(job, cpu_s, texts=texts, **arguments)
        if error := (f"it takes more than {cpu_s:.1f} s or 1 GiB" if result is None else result.get("error")):
            raise EngineGenerateError(f"{subject} could not be validated against its schema: {error}.")
        if result:
            raise EngineGenerateError(f"{subject} does not match its schema: {result['miss']}.")


def _parts(texts: list[str], expected: ReplyFormat | None) -> Iterator[tuple[str | None, str]]:
    """Yields the name and the arguments of each call, and for a reply without calls None and its content."""
    for text in texts:
        if not expected:
            yield None, text
        elif (reply := Reply.whole(expected, text)).calls:
            yield from ((call.name, call.text) for call in reply.calls)
        else:
            yield None, reply.joined("text")
