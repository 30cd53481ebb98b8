"""How a sequence's tokens are sampled and scored."""

from msgspec import Struct

from outlast.common.ipc.worker_config import Adapter


class Sampling(Struct, frozen=True):
    """The settings for sampling a token from logits."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    allowed_token_ids: tuple[int, ...] = ()
    logit_bias: dict[int, float] = {}
    scores_adjusted: bool = False  # logprobs reflect bias, penalties and masks; for temperature 0 only


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """How long the reasoning may run before its closing token is forced."""

    opening: tuple[int, ...]
    closing: int
    tokens: int  # counted from the start of `opening`
    may_be_open: bool  # whether the prompt may end inside the reasoning


class Tile(Struct, frozen=True, kw_only=True):
    """The input of one vision encoder pass: an image or a crop. Its features replace placeholder tokens."""

    start: int  # in the prompt
    grid: tuple[int, int]  # the rows and columns of its tokens
    pixels: bytes  # one byte each
    shape: tuple[int, ...]  # ends with channels, height and width
    scales: tuple[float, ...]  # a channel's value is pixel * scale + offset
    offsets: tuple[float, ...]
    digest: bytes  # of its grid, pixels and shape

    @property
    def end(self) -> int:
        return self.start + self.grid[0] * self.grid[1]


class Pooling(Struct, frozen=True, array_like=True):
    """Marks a sequence whose result is one vector, and no token."""

    reads_all: bool  # it needs more than the last token's hidden state, so the prefix cache can supply nothing
    skipped: int = 0  # the first tokens, which are left out of the pooling
    second_start: int | None = None  # where the token type of a pair's second text begins


class SequenceParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A sequence's fixed parameters. Lengths include the prompt."""

    prompt_length: int
    max_length: int
    has_max_tokens: bool = True  # if False, only the context length limits it
    min_length: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    early_banned_ids: tuple[int, ...] = ()  # until min_length
    bad_words: tuple[tuple[int, ...], ...] = ()
    grammar: str | None = None  # in llguidance's format, and known to compile
    thinking_budget: ThinkingBudget | None = None
    penalty_window: int | None = None  # penalties see only the last n tokens, prompt included, as in llama.cpp
    sampling: Sampling = Sampling()
    seed: int = 0
    logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()
    prompt_logprobs: int | None = None
    priority: int = 0
    cache_salt: bytes = b""  # covers the adapter too
    cache_owner: str | None = None  # whose deletion drops its blocks from disk; None keeps them off the disk
    adapter: Adapter | None = None
    tiles: tuple[Tile, ...] = ()
    pooling: Pooling | None = None


class Score(Struct, array_like=True):
    """A token's logprob and rank, with either the top tokens (best first) or the requested `logprob_token_ids`."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
