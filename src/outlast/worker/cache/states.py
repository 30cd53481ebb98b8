"""Allocates the slots that hold recurrent (linear attention) state, and caches snapshots of it.

A state cannot be rolled back, and is too large to keep for every block. So a sequence overwrites one slot of its own,
and periodically saves a snapshot, which is looked up by the hash of the block at which it ends.
"""

from outlast.backends.batch import NO_STATE
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.worker.cache.block_hashes import STATE_GROUP
from outlast.worker.cache.block_pool import BlockPool
from outlast.worker.cache.disk_tier import DiskTier
from outlast.worker.sequence import Sequence, StateSlots

MIN_SLOTS = 4
ON_DISK = NO_STATE - 1  # in place of the slot of a snapshot that is yet to be read
SNAPSHOT_INTERVAL = 256  # tokens. After a crash the engine may be just short of the last snapshot, so keep two
_GENERATION_PROMPT_TOKENS = 8  # a prompt's last tokens, which a chat template may render differently in the next turn


def slots_for(sequences: int) -> int:
    """Two slots per sequence (state and last snapshot), plus spares for new snapshots, drafts and finished chats."""
    return 5 * sequences // 2 + 16


class States:
    def __init__(self, pool: BlockPool, interval: int = SNAPSHOT_INTERVAL, disk: DiskTier | None = None) -> None:
        self.pool, self._interval, self._disk = pool, interval, disk
        self.max_sequences = max((pool.size - 1) * 4 // 9, 1)
        self._planned: set[bytes] = set()

    def contains(self, sequence: Sequence, blocks: int) -> bool:
        """Whether there is a snapshot after that many blocks, or will be after this step."""
        block_hash = snapshot_hash(sequence, blocks * BLOCK_TOKENS)
        return self.pool.contains(block_hash) or block_hash in self._planned

    def find(self, sequence: Sequence, position: int) -> int | None:
        return self.pool.find(snapshot_hash(sequence, position)) if position else NO_STATE

    def admit(self, sequence: Sequence, position: int, slot: int, fork: int) -> bool:
        """Allocates the state slot. `fork` is where the KV cache hit ends: a shared prefix, and so worth a snapshot."""
        if 1 + (slot == ON_DISK or (slot != NO_STATE and not self.pool.is_held(slot))) > self.pool.free:
            return False
        if slot == ON_DISK:
            slot = self.pool.allocate()
        elif slot != NO_STATE:
            self.pool.hold(slot)
        prompt_end = (sequence.params.prompt_length - _GENERATION_PROMPT_TOKENS) // BLOCK_TOKENS * BLOCK_TOKENS
        sequence.state = StateSlots(self.pool.allocate(), slot, position, reuse_positions=(position, fork, prompt_end))
        return True

    def reserve_for_drafts(self, sequence: Sequence, draft_count: int) -> bool:
        """Reserves a slot for the state before each draft token, since any of them may be the first one rejected."""
        assert sequence.state
        if self.pool.free < draft_count + 2:  # or draft tokens could lock every other request out
            return False
        sequence.state.saves = {sequence.computed + 1 + at: self.pool.allocate() for at in range(draft_count)}
        return True

    def plan(self, sequence: Sequence, start: int, end: int) -> None:
        state = sequence.state
        assert state
        state.source = state.slot_at(start)
        last = end // BLOCK_TOKENS * BLOCK_TOKENS
        is_due = last - state.snapshot_position >= self._interval
        for position in sorted({*state.reuse_positions, last * is_due}):
            if start < position <= end and (position in state.saves or self.pool.free):
                if position not in state.saves:
                    state.saves[position] = self.pool.allocate()
                state.snapshots.append(position)
                if position <= sequence.known_tokens:
                    self._planned.add(snapshot_hash(sequence, position))
        state.saves.setdefault(end, state.own)

    def commit(self, sequence: Sequence) -> None:
        """Keeps the states that the planned step saved, up to `sequence.computed`, and frees the other slots."""
        state = sequence.state
        assert state
        if not state.saves:
            return
        before, is_routine = state.held(), state.snapshot_position not in state.reuse_positions
        for position, slot in sorted(state.saves.items()):
            if position in state.snapshots and position <= sequence.computed:
                self.pool.publish(slot, snapshot_hash(sequence, position))
                self.pool.record(slot)
                if self._disk:
                    self._disk.offer(
                        sequence, position // BLOCK_TOKENS - 1, [snapshot_hash(sequence, position)], [slot]
                    )
                state.snapshot, state.snapshot_position = slot, position
            elif position == sequence.computed:
                state.own = slot
        state.saves, state.snapshots = {}, []
        for slot in before:
            if slot not in (state.own, state.snapshot):  # a long output's snapshots must not evict its prompt's
                self.pool.release(slot, evict_first=is_routine and slot == before[0])

    def begin_step(self, running: list[Sequence]) -> None:
        for sequence in running:
            self.commit(sequence)
        self._planned.clear()

    def release(self, sequence: Sequence, *, tainted: bool) -> None:
        assert sequence.state
        for position in range(BLOCK_TOKENS, sequence.computed + 1, BLOCK_TOKENS) if tainted else ():
            while (slot := self.find(sequence, position)) is not None:
                self.pool.forget(slot)
        self.pool.release(*sequence.state.held())
        sequence.state = None


def snapshot_hash(sequence: Sequence, position: int) -> bytes:
    return sequence.hashes.at(STATE_GROUP, position // BLOCK_TOKENS - 1)
