"""N-gram speculative decoding (prompt lookup): proposes what followed the sequence's last few tokens earlier in it.

A draft token is accepted only if it equals the token that is then sampled, so drafting never changes the output.
"""

import itertools
from array import array
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

Drafter: TypeAlias = Callable[["array[int]", int], list[int]]


def propose_ngram(token_ids: "array[int]", most: int) -> list[int]:
    """Proposes n - 1 draft tokens for a match of n tokens, up to `most`: a longer match is likelier to continue."""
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
    return list(itertools.islice(itertools.cycle(followed), matched - 1))  # a match near the end repeats
