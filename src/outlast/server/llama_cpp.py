"""The sampling fields of llama.cpp's server, in the engine's terms."""

import sys
from typing import Any

from outlast.common import checks
from outlast.server.schemas import GenerationBody

_DEFAULT_REPEAT_LAST_N = 64
_PENALTIES_OFF = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


def sampling_fields(body: GenerationBody) -> dict[str, Any]:
    """Those of `SamplingParams` that the body sets under llama.cpp's names."""
    fields: dict[str, Any] = {}
    limits = {body.n_predict, body.max_tokens, body.max_completion_tokens} - {None}
    if body.n_predict not in (None, -1):
        fields["max_tokens"] = checks.integer("n_predict", body.n_predict, 1)
    elif limits == {-1}:  # which means none
        fields["max_tokens"] = sys.maxsize
    if body.repeat_penalty is not None and body.repetition_penalty is None:
        fields["repetition_penalty"] = checks.number("repeat_penalty", body.repeat_penalty, 0, low_allowed=False)
    for name in ("thinking_budget_tokens", "reasoning_budget_tokens"):
        if (budget := getattr(body, name)) not in (None, -1):
            fields["thinking_token_budget"] = checks.integer(name, budget, 0)
    return fields | (_PENALTIES_OFF if body.repeat_last_n == 0 else {})


def penalty_window(body: GenerationBody) -> int | None:
    """How many of the last tokens the penalties count, if the body asks for llama.cpp's kind."""
    if body.repeat_last_n is None:
        return _DEFAULT_REPEAT_LAST_N if body.repeat_penalty not in (None, 1) else None
    count = checks.integer("repeat_last_n", body.repeat_last_n, -1, sys.maxsize)
    return count if count > 0 else sys.maxsize
