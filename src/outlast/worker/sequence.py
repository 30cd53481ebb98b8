"""A sequence as the worker knows it. All of this can be rebuilt from one `Add` message."""

from array import array
from dataclasses import dataclass, field

from outlast.backends.batch import NO_STATE
from outlast.common.ipc.messages import BLOCK_TOKENS, Add
from outlast.common.ipc.sequence_params import Score, Tile
from outlast.worker.cache.block_hashes import BlockHashes
from outlast.worker.plan import UNKNOWN_TOKEN

NO_BLOCK = -1  # in a block table, behind a window


@dataclass
class StateSlots:
    """Where a running sequence's recurrent state is. Positions count the tokens that a state has taken in."""

    own: int
    snapshot: int  # its latest, which nobody writes
    snapshot_position: int
    landmarks: tuple[int, ...]  # the positions at which a snapshot is likeliest to be used
    # Of its planned step:
    source: int = NO_STATE
    saves: dict[int, int] = field(default_factory=dict)  # by position
    snapshots: list[int] = field(default_factory=list)  # the positions among those that are to be kept

    def held(self) -> list[int]:
        return [slot for slot in dict.fromkeys((self.snapshot, self.own, *self.saves.values())) if slot != NO_STATE]


class Sequence:
    def __init__(self, add: Add, identity: bytes = b"") -> None:
        self.id = add.sequence_id
        self.token_ids = array("i", add.token_ids)
        self.params = add.params
        self.share = add.share
        self.length_class: int | None = None  # of what it has to compute at admission
        self.scored = add.scored
        self.reused_scores: list[Score] = []  # counted as scored, and not yet reported
        self.block_scores: list[Score] = []  # of the block that is being scored
        self.alone_until = min(add.alone_until, len(add.token_ids))
        self.computed = 0  # tokens whose keys and values are cached, or planned to be
        self.preemptions = 0  # not yet reported
        self.drafted = 0  # the last of its tokens that are guesses, while a step checks them
        self.cached_tokens: int | None = None  # found in the prefix cache at its first admission
        self.block_tables: list[array[int]] = []  # one for each cache group, while it runs
        self.state: StateSlots | None = None  # likewise, if the model has any
        self.adapter_slot = 0
        self.lacks_grammar = bool(add.params.grammar)  # until the runner has compiled it
        self.encoded_tiles: set[int] = set()  # the starts of the tiles whose features the runner holds
        self.root_hashes_at(identity)

    def root_hashes_at(self, identity: bytes) -> None:
        """`identity` stands for all else that its keys and values depend on: the model, and its rotary factors."""
        self.hashes = BlockHashes(self.token_ids, self.params.tiles, identity + self.params.cache_salt)

    @property
    def is_prefilling(self) -> bool:
        return self.computed < self.known_tokens - 1

    @property
    def turn(self) -> tuple[int, int | None]:
        """Prefills with the same value queue behind each other. The others take turns."""
        return self.share.tenant, self.length_class

    @property
    def is_suspect(self) -> bool:
        return self.computed < self.alone_until

    @property
    def known_tokens(self) -> int:
        return len(self.token_ids) - self.drafted - (self.token_ids[-1] == UNKNOWN_TOKEN)

    @property
    def unscored(self) -> range:
        """The positions whose logits have yet to score the next token of the prompt."""
        return range(self.scored, 0 if self.params.prompt_logprobs is None else self.params.prompt_length - 1)

    @property
    def reusable_blocks(self) -> int:
        """Cached positions have no logits, so those that need them are computed again."""
        return (self.scored if self.unscored else len(self.token_ids) - 1) // BLOCK_TOKENS

    def tiles_within(self, start: int, end: int) -> list[Tile]:
        return [tile for tile in self.params.tiles if tile.start < end and start < tile.end]
