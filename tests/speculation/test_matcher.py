"""A grammar's masks do not depend on the draft tokens that were tried on the way."""

import json
import random
from array import array

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from outlast.worker.execution.grammars import Matcher
from tests.support.agents import WEATHER

GRAMMARS = {
    "schema": LLMatcher.grammar_from_json_schema(json.dumps(WEATHER)),
    "regex": LLMatcher.grammar_from_regex(r"(the ferry [a-z]{1,3}|é+)!?"),
    "lark": 'start: "(" start ")" | head "the end"\nhead[lazy]: /[a-c<]*<</',
    "branches that share a terminal": 'start: ("(" WORD ")" | "[" WORD "]")+\nWORD: /[ab]+/',
}


class Pieces:
    """Single bytes, and some tokens that span two terminals."""

    tokens = (*(bytes([byte]) for byte in range(256)), b"a)", b"a]", b"(a", b"[a", b'"}', b'",', b"<eos>")
    eos_token_id, bos_token_id, special_token_ids = len(tokens) - 1, None, (len(tokens) - 1,)

    def __call__(self, text):
        return list(text)


def start_of(name):
    return LLMatcher(LLTokenizer(TokenizerWrapper(Pieces()), slices=[]), GRAMMARS[name], log_level=0)


def ids_in(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize("name", GRAMMARS)
def test_detours_leave_no_trace(name):
    start = start_of(name)
    for rng in map(random.Random, range(30)):
        straight, matcher, tokens = start.deep_copy(), Matcher(start), array("i", [7, 7])
        while tokens[-1] != Pieces.eos_token_id and len(tokens) < 80:
            draft = tokens[:]
            for _ in range(rng.randrange(6)):  # some of these break the grammar
                legal = ids_in(matcher.allowed_after(draft, 2).mask)
                if rng.random() < 0.5:
                    matcher.save(draft, 2)
                draft.append(rng.choice(legal) if legal and rng.random() < 0.9 else rng.randrange(len(Pieces.tokens)))
                matcher.allowed_after(draft, 2)
            if rng.random() < 0.5:
                matcher.forget_before(len(tokens))
            allowed, mask = matcher.allowed_after(tokens, 2), straight.compute_bitmask()
            assert (allowed.mask, allowed.is_complete, allowed.error) == (mask, straight.is_stopped(), None)
            assert allowed.forced_id is None or [allowed.forced_id] == ids_in(mask)
            tokens.append(rng.choice(ids_in(mask)))
            assert straight.consume_token(tokens[-1])


def test_a_rejected_bracket_does_not_decide_which_one_closes():
    matcher = Matcher(start_of("branches that share a terminal"))
    matcher.save(array("i"), 0)
    for opening, closing in (b"()", b"[]"):
        allowed = ids_in(matcher.allowed_after(array("i", [opening]), 0).mask)
        assert [Pieces.tokens[at] for at in allowed] == [b"a", b"b", b"a" + bytes([closing])]
