"""Prompt lookup: guesses that a sequence goes on as it did after an earlier occurrence of its last few tokens."""

import itertools
from array import array
from collections.abc import Iterator

import numpy as np

LONGEST_MATCH = 8


def look_up(token_ids: "array[int]") -> Iterator[tuple[int, int]]:
    """Returns what followed the latest of the longest matches, each token with the length of the match before it."""
    tokens = np.frombuffer(token_ids, np.int32)
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not ends.size:
        return iter(())
    while matched < LONGEST_MATCH:
        within = ends[ends >= matched]
        longer = within[tokens[within - matched] == tokens[-1 - matched]]
        if not longer.size:
            break
        ends, matched = longer, matched + 1
    lengths = itertools.chain(range(matched, LONGEST_MATCH), itertools.repeat(LONGEST_MATCH))
    return zip(itertools.cycle(token_ids[ends[-1] + 1 :]), lengths, strict=False)  # a match near the end repeats
