"""A grammar's masks do not depend on the draft tokens that were tried on the way."""

import json
import random
from array import array

import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from outlast.worker.execution.grammars import Matcher
from tests.support.agents import WEATHER
from tests.support.checkpoints import EOS, VOCAB_SIZE, byte_level_tokenizer

GRAMMARS = {
    "schema": LLMatcher.grammar_from_json_schema(json.dumps(WEATHER)),
    "regex": LLMatcher.grammar_from_regex(r"(the ferry [a-z]{1,3}|é+)!?"),
    "lark": 'start: "(" start ")" | head "the end"\nhead[lazy]: /[a-c<]*<</',
}


def ids_in(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize("name", GRAMMARS)
def test_detours_leave_no_trace(name):
    start = LLMatcher(
        LLTokenizer(byte_level_tokenizer().backend_tokenizer.to_str(), None, EOS), GRAMMARS[name], log_level=0
    )
    for rng in map(random.Random, range(30)):
        straight, matcher, tokens = start.deep_copy(), Matcher(start), array("i", [7, 7])
        while tokens[-1] != EOS and len(tokens) < 80:
            draft = tokens[:]
            for _ in range(rng.randrange(6)):  # some of these break the grammar
                legal = matcher.forced_after(draft, 2)[:1] or ids_in(matcher.allowed_after(draft, 2).mask)
                draft.append(rng.choice(legal) if legal and rng.random() < 0.9 else rng.randrange(VOCAB_SIZE))
                matcher.allowed_after(draft, 2)
            if rng.random() < 0.5:
                matcher.forget_before(len(tokens))
            mask = straight.compute_bitmask()
            assert matcher.allowed_after(tokens, 2) == (mask, straight.is_stopped(), None)
            tokens.append(rng.choice(ids_in(mask)))
            assert straight.consume_token(tokens[-1])
