"""Made-up steps that between them launch every kernel that serving will, on a small scratch cache."""

import random
from array import array

from outlast.backends.batch import NO_STATE
from outlast.backends.cuda.kernels.experts import rows_for_wide_tiles
from outlast.common.cache_geometry import blocks_for
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.common.ipc.worker_config import WorkerConfig
from outlast.models.decoder import Decoder
from outlast.worker.plan import Chunk

STATE_SLOTS = 4
_CONTEXT_BLOCKS = 19  # only read, so that they can make up a context of any length
_PAST_WINDOW, _PREFILL_ROWS = 300, 70


class Steps:
    """Each step is a list of chunks. Except in `filled`, no two of its rows write to one slot."""

    def __init__(self, model: Decoder, config: WorkerConfig) -> None:
        self._groups, self._vocab, self._random = model.cache_layout.groups, model.embedding.outputs, random.Random(0)
        self._rows, self._sequences = config.max_step_tokens, min(config.max_sequences, config.max_step_tokens)
        window = max((group.spec.window for group in self._groups), default=0)
        self._longest, self._long = config.max_model_len, min(window + _PAST_WINDOW, config.max_model_len)
        wide = (rows_for_wide_tiles(len(each.up), each.top_k) for each in model.experts())
        self._prefill_rows = min(max([_PREFILL_ROWS, *wide]), self._rows)
        self._per_block = min(BLOCK_TOKENS, self._long)  # decodes, which write to different slots of it
        self._written = max(blocks_for(self._prefill_rows) + 4, self._sequences // self._per_block + 1)

    @property
    def blocks(self) -> int:
        return len(self._groups) * (_CONTEXT_BLOCKS + self._written)

    def decodes(self, count: int) -> list[Chunk]:
        """One long context, and short ones. Running the step twice gives the same result."""
        chunks = []
        for index in range(min(count, self._sequences)):
            block, offset = divmod(index, self._per_block)
            most = (self._long - self._per_block) // BLOCK_TOKENS
            start = BLOCK_TOKENS * (min(index % 3, most) if index else most) + self._per_block - 1 - offset
            chunks.append(
                self._chunk(start, 1, block, (0, 1, NO_STATE)[index % 3], {start + 1: 2} if index == 0 else {})
            )
        return chunks

    def mixed(self, rows: int = 0) -> list[Chunk]:
        """A prefill that continues a long context, then a decode, then a new prompt.

        With `rows`, the prefill is that short, and running the step twice gives the same result. Without, the prefill
        also overwrites its state.
        """
        in_place, rows = {} if rows else {self._long: 0}, min(rows or self._prefill_rows, self._rows, self._long)
        start, free = self._long - rows, blocks_for(rows) + 1
        chunks = [self._chunk(start, rows, 0, 0, {start + (rows + 1) // 2: 2} | in_place)]
        chunks += self._chunk(self._long // 2, 1, free, 1, {}), self._chunk(0, 2, free + 1, NO_STATE, {2: 3})
        while len(chunks) > self._sequences or sum(len(chunk.token_ids) for chunk in chunks) > self._rows:
            chunks.pop()
        return chunks

    def filled(self, rows: int) -> list[Chunk]:
        """Prompts with that many rows in all, as far as a step can have them. They overwrite each other's slots."""
        lengths = [min(self._longest, rows - first) for first in range(0, rows, self._longest)]
        return [self._chunk(0, length, 0, NO_STATE, {}) for length in lengths[: self._sequences]]

    def _chunk(self, start: int, rows: int, first_block: int, source: int, saves: dict[int, int]) -> Chunk:
        start *= bool(self._groups)  # an encoder has no context
        read = self._random.choices(range(_CONTEXT_BLOCKS), k=start // BLOCK_TOKENS)
        own = range(first_block, first_block + blocks_for(start + rows) - len(read))
        table, size = read + [_CONTEXT_BLOCKS + each % self._written for each in own], _CONTEXT_BLOCKS + self._written
        tables = (array("i", [group * size + each for each in table]).tobytes() for group in range(len(self._groups)))
        token_ids = tuple(self._random.choices(range(self._vocab), k=rows))
        return Chunk(0, start, token_ids, tuple(tables), state_source=source, state_saves=tuple(saves.items()))
