import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.frontend.outputs.text import StopStrings, TextStream

ALPHABET = "ab é世😀"


def undivided(text, stops, include_stop):
    for end in range(1, len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end if include_stop else end - len(stop)], stop
    return text, None


@settings(max_examples=500)
@given(st.text(ALPHABET), st.lists(st.text(ALPHABET, min_size=1, max_size=4), max_size=4), st.booleans(), st.data())
def test_any_split_gives_the_same_text_and_holds_back_only_what_it_must(text, stops, include_stop, data):
    encoded = text.encode()
    cuts = sorted({0, len(encoded), *data.draw(st.lists(st.integers(0, len(encoded))))})
    stream, sent, stop = TextStream(StopStrings(stops), include_stop=include_stop), "", None
    for start, end in itertools.pairwise(cuts):
        piece, stop = stream.push(encoded[start:end])
        sent += piece
        if stop:
            break
        seen = encoded[:end].decode(errors="ignore")
        assert seen.startswith(sent)
        held = seen[len(sent) :]
        assert not held or (not include_stop and any(candidate.startswith(held) for candidate in stops))
    assert (sent + stream.flush(), stop) == undivided(text, stops, include_stop)


def test_a_character_cut_off_by_the_end_is_dropped_and_a_broken_one_is_marked():
    stream = TextStream(StopStrings([]), include_stop=False)
    assert stream.push(b"a\xe4b\xe4\xb8") == ("a\ufffdb", None)
    assert stream.flush() == ""


def test_a_suspended_stop_is_text_and_can_be_completed_later():
    stream = TextStream(StopStrings(["ab"]), include_stop=False)
    assert stream.push(b"aba", may_stop=False) == ("ab", None)
    assert stream.push(b"b") == ("", "ab")
