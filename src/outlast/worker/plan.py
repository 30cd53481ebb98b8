"""The scheduler's interface to the runner. A plan is frozen and serializable, so any process can run it."""

from typing import TypeAlias

from msgspec import Struct

from outlast.backends.batch import NO_STATE
from outlast.common.ipc.sequence_params import Score, SequenceParams, Tile
from outlast.common.ipc.worker_config import Adapter

UNKNOWN_TOKEN = -1  # stands for a token that the previous step is still sampling


class Chunk(Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence, which a step computes."""

    sequence_id: int
    start: int
    token_ids: tuple[int, ...]
    block_tables: tuple[bytes, ...]  # int32, one table for each cache group
    samples: int = 0  # how many of its last rows sample a token: one, plus one per draft token
    scored: tuple[int, int] = (0, 0)  # the range of positions whose logits give prompt logprobs
    adapter_slot: int = 0
    is_long: bool = False  # the sequence uses LongRoPE's long factors
    state_source: int = NO_STATE  # the slot that holds its recurrent state
    state_saves: tuple[tuple[int, int], ...] = ()  # (position, slot): where to save the state at each position

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Admitted(Struct, frozen=True, array_like=True):
    """A sequence that starts to run, or runs again after a preemption."""

    sequence_id: int
    params: SequenceParams
    token_ids: bytes  # int32


class LoadAdapter(Struct, frozen=True, tag=True):
    sequence_id: int
    adapter: Adapter
    slot: int


class CompileGrammar(Struct, frozen=True, tag=True):
    sequence_id: int
    grammar: str
    tenant: int


class EncodeImage(Struct, frozen=True, tag=True):
    sequence_id: int
    tile: Tile
    cache_salt: bytes
    queue: tuple[int, int | None]  # each prefill queue has its own encoder budget


class ReadBlocks(Struct, frozen=True, tag=True):
    """Fills an admitted sequence's blocks from disk. A plan without the task cancels it."""

    sequence_id: int
    number: int  # differs if the sequence is admitted again
    blocks: tuple[tuple[bytes, int], ...]  # each hash, with the block or state slot that it goes to


class BlocksRead(Struct, frozen=True):
    missed: frozenset[bytes]  # the hashes whose files were gone or damaged


Task: TypeAlias = LoadAdapter | CompileGrammar | EncodeImage | ReadBlocks
"""Work that a sequence needs before it can be computed."""

TaskResult: TypeAlias = bool | str | BlocksRead
"""Whether the task is done, or the error that fails its sequence. An unfinished task is in the next plan again."""


class StepPlan(Struct, frozen=True):
    chunks: tuple[Chunk, ...] = ()
    admitted: tuple[Admitted, ...] = ()
    tasks: tuple[Task, ...] = ()
    finished_ids: tuple[int, ...] = ()  # sequences that the runner can forget


class ChunkResult(Struct):
    token_ids: list[int] = []
    scores: list[Score] = []
    prompt_scores: list[Score] = []
    error: str | None = None  # why sampling failed after these tokens
    has_bad_logits: bool = False  # NaN or infinite, so the sequence's KV blocks must not be reused
    pooled: bytes = b""  # a pooling sequence's vector, in float32
