from hypothesis import given
from hypothesis import strategies as st

from outlast import RepetitionDetectionParams
from outlast.frontend.outputs.repetition import RepetitionDetector


@given(st.lists(st.integers(0, 1), max_size=40), st.integers(0, 3), st.integers(0, 3), st.integers(2, 4))
def test_it_fires_exactly_when_the_end_is_copies_of_a_pattern(tokens, least, more, count):
    detector = RepetitionDetector(RepetitionDetectionParams(least + more, least, count))
    for end, token in enumerate(tokens, 1):
        seen, sizes = tokens[:end], range(max(least, 1), least + more + 1)
        assert detector.push(token) == any(seen[-size * count :] == seen[-size:] * count for size in sizes)
