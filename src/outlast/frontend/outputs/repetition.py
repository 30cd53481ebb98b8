"""Finds an answer that has fallen into a loop."""

import numpy as np

from outlast.frontend.sampling_params import RepetitionDetectionParams


class RepetitionDetector:
    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._params = params
        # Index i of both arrays is for patterns of i + 1 tokens.
        self._earlier = np.zeros(0, np.int64)  # the token that far back
        self._matches = np.zeros(0, np.int64)  # how many tokens in a row equalled the token that far back

    def push(self, token_id: int) -> bool:
        """Whether the tokens now end in `min_count` copies of one pattern."""
        params = self._params
        matches = (self._matches + 1) * (self._earlier == token_id)
        self._earlier = np.append(token_id, self._earlier)[: params.max_pattern_size]
        self._matches = np.append(matches, 0)[: params.max_pattern_size]
        copies = 1 + matches // np.arange(1, len(matches) + 1)
        return bool((copies[max(params.min_pattern_size, 1) - 1 :] >= params.min_count).any())
