"""The scheduler's state for one sequence. All of it can be rebuilt from one `Add` message."""

from array import array
from dataclasses import dataclass, field

from outlast.backends.batch import NO_STATE
from outlast.common.ipc.messages import BLOCK_TOKENS, Add
from outlast.common.ipc.sequence_params import Score, Tile
from outlast.worker.cache.block_hashes import BlockHashes
from outlast.worker.plan import UNKNOWN_TOKEN, ReadBlocks

NO_BLOCK = -1  # a block table entry that was freed behind a sliding window


@dataclass
class StateSlots:
    """The slots of a running sequence's recurrent state. A state's position is the number of tokens it covers."""

    own: int
    snapshot: int  # the latest snapshot, which is read-only
    snapshot_position: int
    reuse_positions: tuple[int, ...]  # where a later request is likeliest to resume from a snapshot
    # For the planned step:
    source: int = NO_STATE
    saves: dict[int, int] = field(default_factory=dict)  # by position
    snapshots: list[int] = field(default_factory=list)  # the positions in `saves` that are kept as snapshots

    def slot_at(self, position: int) -> int:
        """The slot that holds the state after the last step, which ended at `position`."""
        return self.snapshot if position == self.snapshot_position else self.own

    def held(self) -> list[int]:
        return [slot for slot in dict.fromkeys((self.snapshot, self.own, *self.saves.values())) if slot != NO_STATE]


class Sequence:
    def __init__(self, add: Add, identity: bytes = b"") -> None:
        self.id = add.sequence_id
        self.token_ids = array("i", add.token_ids)
        self.params = add.params
        self.share = add.share
        self.length_class: int | None = None  # the size class of its prefill, set at admission
        self.scored = add.scored
        self.reused_scores: list[Score] = []  # prompt logprobs from the cache, not yet reported
        self.block_scores: list[Score] = []  # the prompt logprobs of the current, incomplete block
        self.alone_until = min(add.alone_until, len(add.token_ids))
        self.may_draft = not add.alone_until  # a crash that a draft caused must not happen to it twice
        self.computed = 0  # tokens whose keys and values are cached, or planned to be
        self.preemptions = 0  # not yet reported
        self.drafted = 0  # how many of its last tokens are draft tokens, while a step verifies them
        self.cached_tokens: int | None = None  # found in the prefix cache at its first admission
        self.block_tables: list[array[int]] = []  # one for each cache group, while it runs
        self.state: StateSlots | None = None  # while it runs, if the model has recurrent layers
        self.reading: ReadBlocks | None = None  # from its admission until its prefix has come from disk
        self.adapter_slot = 0
        self.lacks_grammar = bool(add.params.grammar)  # until the runner has compiled it
        self.encoded_tiles: set[int] = set()  # the starts of the tiles whose features the runner holds
        self.reset_hashes(identity)

    def reset_hashes(self, identity: bytes) -> None:
        """Restarts the block hashes. `identity` covers what else the KV depends on: the model and its RoPE factors."""
        self.hashes = BlockHashes(self.token_ids, self.params.tiles, identity + self.params.cache_salt)

    @property
    def is_prefilling(self) -> bool:
        return self.computed < self.known_tokens - 1

    @property
    def queue_key(self) -> tuple[int, int | None]:
        """Prefills with the same key run in FIFO order. Prefills with different keys run round-robin."""
        return self.share.tenant, self.length_class

    @property
    def is_suspect(self) -> bool:
        return self.computed < self.alone_until

    @property
    def known_tokens(self) -> int:
        return len(self.token_ids) - self.drafted - (self.token_ids[-1] == UNKNOWN_TOKEN)

    @property
    def unscored(self) -> range:
        """The prompt positions whose logits are still needed for prompt logprobs."""
        return range(self.scored, 0 if self.params.prompt_logprobs is None else self.params.prompt_length - 1)

    @property
    def reusable_blocks(self) -> int:
        """The most blocks that the prefix cache may supply. Positions whose logits are needed must be recomputed."""
        if self.params.pooling and self.params.pooling.reads_all:
            return 0
        return (self.scored if self.unscored else len(self.token_ids) - 1) // BLOCK_TOKENS

    def tiles_within(self, start: int, end: int) -> list[Tile]:
        return [tile for tile in self.params.tiles if tile.start < end and start < tile.end]
