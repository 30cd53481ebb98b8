"""Stop strings against the reader of replies: they cut its answer, and leave its reasoning whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.frontend.outputs.sections import splitter_for
from outlast.frontend.outputs.text import StopStrings, TextStream
from outlast.frontend.replies.reply import Reply, ReplyFormat
from outlast.frontend.thinking import GEMMA, HARMONY, THINK, Thinking
from tests.frontend.outputs.test_text import undivided

FINAL = "<|channel|>final<|message|>"
WORDS = st.text("an<é\n", max_size=8)
STOPS = st.lists(st.sampled_from(["a", "n", "\n", "\n\n", "<", "é\n", "think", "final", ">"]), min_size=1, max_size=3)


@pytest.mark.parametrize(
    ("tags", "state", "form"),
    [
        (THINK, Thinking.OPTIONAL, "\n<think>{thought}</think>\n\n{answer}"),
        (THINK, Thinking.BEGUN, "{thought}</think>{answer}"),
        (THINK, Thinking.OPTIONAL, "{answer}"),
        (GEMMA, Thinking.OPTIONAL, "<|channel>thought\n{thought}<channel|>{answer}"),
        (GEMMA, Thinking.OFF, "<|channel>thought\n{thought}<channel|>{answer}"),
        (
            HARMONY,
            Thinking.OPTIONAL,
            "<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant" + FINAL + "{answer}",
        ),
        (HARMONY, Thinking.OPTIONAL, FINAL + "{answer}"),
        (HARMONY, Thinking.OFF, "{answer}"),
    ],
)
@given(WORDS, WORDS, STOPS, st.booleans(), st.integers(1, 30))
def test_only_the_answer_is_cut(tags, state, form, thought, answer, stops, include_stop, size):
    text, expected = form.format(thought=thought, answer=answer), ReplyFormat(state, tags=tags)
    stream = TextStream(StopStrings(stops), include_stop=include_stop, splitter=splitter_for(tags, state))
    sent, data = "", text.encode()
    for start in range(0, len(data), size):
        piece, stop = stream.push(data[start : start + size])
        sent += piece
        if stop:
            break
    whole, cut = Reply.whole(expected, text), Reply.whole(expected, sent + stream.flush())
    assert cut.joined("reasoning") == whole.joined("reasoning")
    assert cut.joined("text") == undivided(whole.joined("text"), stops, include_stop)[0]
