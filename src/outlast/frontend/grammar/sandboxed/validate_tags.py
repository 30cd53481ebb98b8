"""Validates the JSON within answers to a structural tag, which it finds by parsing them again."""

import json

from llguidance import LLMatcher, LLTokenizer

from outlast.frontend.grammar.sandboxed.validate_values import miss_in, validator_for


def run(lark: str, captures: list[tuple[str, str]], texts: list[str]) -> dict[str, str]:
    """Capture number n in `lark` holds the first text of `captures[n]`, and then a value of its schema."""
    validators = [validator_for(json.loads(schema)) for _, schema in captures]
    tokenizer, decoder = LLTokenizer("byte"), json.JSONDecoder()
    start = LLMatcher(tokenizer, lark, log_level=0)
    for text in texts:
        matcher = start.deep_copy()
        if not matcher.consume_tokens([*text.encode(), tokenizer.eos_token]):
            return {"error": "its tags could not be read back"}
        misses: dict[bytes, list[str | None]] = {}
        for name, captured in matcher.get_captures():
            rest = captured.decode().removeprefix(captures[int(name)][0])
            value = rest[: decoder.raw_decode(rest)[1]]
            misses.setdefault(captured, []).append(miss_in(validators[int(name)], value))
        # Alternatives that are written alike capture the same text, and one of them is enough.
        if miss := next((each[0] for each in misses.values() if all(each)), None):
            return {"miss": miss}
    return {}
