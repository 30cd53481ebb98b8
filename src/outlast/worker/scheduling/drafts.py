"""Guesses a sequence's next tokens from its own text: what followed its last few tokens before.

A guess counts only if it is the very token that is then drawn, so guesses change a step's size and never an answer.
"""

import itertools
from array import array
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

Drafter: TypeAlias = Callable[["array[int]", int], list[int]]


def look_up(token_ids: "array[int]", most: int) -> list[int]:
    """A longer match is likelier to go on, so a match of n tokens guesses n - 1, up to `most`."""
    tokens = np.frombuffer(token_ids, np.int32)
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while matched <= most and ends.size:
        within = ends[ends >= matched]
        longer = within[tokens[within - matched] == tokens[-1 - matched]]
        if not longer.size:
            break
        ends, matched = longer, matched + 1
    if matched == 1:
        return []
    followed = token_ids[ends[-1] + 1 : ends[-1] + matched]
    return list(itertools.islice(itertools.cycle(followed), matched - 1))  # a short loop reaches the end, and repeats
