"""Compiles a Lark or GBNF grammar."""

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark


def run(source: str) -> dict[str, str]:
    try:
        lark = any_to_lark(source)
        error = error_in(lark)
    except Exception as cause:
        lark, error = "", f"it is neither Lark with a start rule nor GBNF: {cause}"
    return {"error": cause_of(error)} if error else {"lark": lark}


def error_in(lark: str) -> str:
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark))


def cause_of(error: str) -> str:
    """Keeps only the cause. The rest quotes the generated grammar, which a schema's author never wrote."""
    return error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2][:500]
