"""Validates callers' values. Each check returns a plain Python value, or raises an error that names the problem."""

import inspect
import math
import numbers
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, TypeVar

from outlast.common.errors import InvalidInputError

# The built-in types come first because they are quick to test. NumPy's scalars match the others.
_INTEGERS: Any = (int, numbers.Integral)
_REALS: Any = (float, int, numbers.Real)
Record = TypeVar("Record")


def refuse(name: str, rule: str, value: object) -> NoReturn:
    huge = isinstance(value, int) and value.bit_length() > 128  # too long to print, and slow to convert
    raise InvalidInputError(f"{name} must be {rule}, got {'a huge integer' if huge else reprlib.repr(value)}.", name)


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if not (isinstance(value, _INTEGERS) or (isinstance(value, float) and value.is_integer())):
        refuse(name, "an integer", value)
    if not low <= value <= high:
        refuse(name, f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}", value)
    return int(value)


def number(name: str, value: Any, low: float, high: float = 1e300, *, low_allowed: bool = True) -> float:
    if not isinstance(value, _REALS):
        refuse(name, "a number", value)
    if not (low <= value <= high and (low_allowed or value > low)):
        floor = f"at least {low:g}" if low_allowed else f"greater than {low:g}"
        refuse(name, f"{floor} and {'finite' if high == 1e300 else f'at most {high:g}'}", value)
    return float(min(max(value, -1e308), 1e308))  # an integer can be past any float


def text(name: str, value: Any, max_length: float = math.inf) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    if len(value) > max_length:
        raise InvalidInputError(f"{name} may have at most {max_length:,} characters, got {len(value):,}.", name)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"{name} holds a lone surrogate at character {error.start}.", name) from None
    return value


def listed(name: str, value: Any, max_length: float = math.inf) -> list[Any]:
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if not isinstance(value, Collection) or isinstance(value, str | bytes | Mapping):
        refuse(name, "a list", value)
    if len(value) > max_length:
        raise InvalidInputError(f"{name} may have at most {max_length:,} entries, got {len(value):,}.", name)
    return list(value)


def mapping(name: str, value: Any) -> dict[Any, Any]:
    """Returns a dict copy of a mapping, or an empty dict for None."""
    if value is not None and not isinstance(value, Mapping):
        refuse(name, "a dict", value)
    return dict(value or {})


def record(name: str, value: Any, kind: type[Record]) -> Record:
    """Builds a validated dataclass from an instance or from a dict of its fields."""
    given = vars(value) if isinstance(value, kind) else mapping(name, value)
    known = tuple(inspect.signature(kind).parameters)
    try:
        return kind(**{one_of("a key", key, known): each for key, each in given.items()})
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}", name) from None


def token_ids(name: str, value: Any, vocab_size: float = 2**31, max_length: float = math.inf) -> list[int]:
    ids = listed(name, value, max_length)
    if not set(map(type, ids)) <= {int}:
        ids = [integer(name, token_id) for token_id in ids]
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            refuse(name, f"token ids within the vocabulary (0 to {vocab_size - 1})", extreme)
    return ids


def unsupported(name: str, what: str) -> NoReturn:
    raise InvalidInputError(f"{name} is not supported: Outlast has no {what}.", name)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        refuse(name, f"one of {', '.join(map(repr, choices))}", value)
    return value
