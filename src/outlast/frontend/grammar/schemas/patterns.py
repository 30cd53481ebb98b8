"""Rewrites a schema's regular expressions, which are JavaScript's or Python's, for engines with Rust's syntax."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""
      \[ \^? (?: \[:\^?[a-z]+:\] | \\. | [^\]\\] )* \]      # a class
    | \\[pPxu]\{[^}]*\} | \\k<\w+> | \\[1-9][0-9]* | \\.    # an escape
    | \(\?<?[=!] | \(\?P=\w+\)                              # a lookaround's opening, or a named backreference
    | \{ (?: \d+,?\d* | ,\d+ ) \}                           # a count
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_CLASS_TOKEN = re.compile(r"\[:\^?[a-z]+:\]|\\[pP]\{[^}]*\}|\\.|.", re.DOTALL)
_SHORTHANDS = (r"\d", r"\D", r"\w", r"\W", r"\s", r"\S")
_ANY = r"[\s\S]"
_NO_LINE_BREAK = r"[^\n\r\u2028\u2029]"  # JavaScript's dot
_DOT_ALL = re.compile(r"\(\?[a-z]*s")
_ESCAPES = {r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_OUTSIDE_CLASSES = _ESCAPES | {"{": r"\{", "}": r"\}", "]": r"\]", "[^]": _ANY, r"\A": "^", r"\Z": "$", r"\z": "$"}
_INSIDE_CLASSES = _ESCAPES | {"[": r"\[", "&": r"\x26", "~": r"\x7e", r"\b": r"\x08"}
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = re.compile(r"\\[1-9]|\\k<|\(\?P=")


def portable(pattern: str) -> str:
    """Spells out what JavaScript and Python take as plain characters, and Rust as operators or mistakes."""
    dot = "." if _DOT_ALL.search(pattern) else _NO_LINE_BREAK
    return "".join(dot if token == "." else _portable_token(token) for token in _TOKEN.findall(pattern))


def _portable_token(token: str) -> str:
    if token in _OUTSIDE_CLASSES:
        return _OUTSIDE_CLASSES[token]
    if token.startswith("{,"):
        return "{0" + token[1:]
    if not (token.startswith("[") and len(token) > 2):
        return token
    members = _CLASS_TOKEN.findall(token[1:-1])
    spelled = (
        r"\-"
        if member == "-" and (before in _SHORTHANDS or after in _SHORTHANDS)
        else _INSIDE_CLASSES.get(member, member)
        for before, member, after in zip(["", *members], members, [*members[1:], ""], strict=False)
    )
    return f"[{''.join(spelled)}]"


def regular(pattern: str) -> list[str]:
    """Returns patterns without lookarounds and backreferences, which all match whatever `pattern` matches."""
    kept, implied, has_alternatives = list[str](), list[str](), False
    tokens, depth = iter(_TOKEN.findall(pattern)), 0
    for token in tokens:
        depth += (token == "(") - (token == ")")
        has_alternatives |= token == "|" and not depth
        if token in _LOOKAROUNDS:
            body = "".join(_rest_of_group(tokens))
            if token == "(?=" and kept == ["^"]:  # as in a rule for passwords
                implied += regular(f"^(?:{body})")
        elif _BACKREFERENCE.match(token):
            kept.append(f"(?:{_ANY}*)")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return ["".join(kept), *([] if has_alternatives else implied)]


def _rest_of_group(tokens: Iterator[str]) -> Iterator[str]:
    depth = 1
    for token in tokens:
        if not (depth := depth + (token in ("(", *_LOOKAROUNDS)) - (token == ")")):
            return
        yield token
