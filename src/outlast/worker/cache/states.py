"""Gives sequences the slots for their recurrent state.

A state cannot be cut back, and is too large to keep for every block. So a sequence has one slot that it overwrites,
and now and then leaves a snapshot, which is found again by the hash of the block that it ends.
"""

from outlast.backends.batch import NO_STATE
from outlast.common.ipc.messages import BLOCK_TOKENS
from outlast.worker.cache.block_pool import BlockPool
from outlast.worker.sequence import Sequence, StateSlots

LEAST_SLOTS = 4
SNAPSHOT_INTERVAL = 256  # tokens. After a death the engine may be just short of the last one, and so needs two
_TURN_OPENING = 8  # tokens at the end of a prompt, which a chat template may write otherwise in the next turn
_GROUP = 255  # for hashes


def slots_for(sequences: int) -> int:
    """Each holds its own and its last snapshot. The rest are for new snapshots, guesses and ended conversations."""
    return 5 * sequences // 2 + 16


class States:
    def __init__(self, pool: BlockPool, interval: int = SNAPSHOT_INTERVAL) -> None:
        self.pool, self._interval = pool, interval
        self.most_sequences = max((pool.size - 1) * 4 // 9, 1)
        self._planned: set[bytes] = set()

    def lists(self, sequence: Sequence, blocks: int) -> bool:
        """Whether there is a snapshot after that many blocks, or will be after this step."""
        name = _name(sequence, blocks * BLOCK_TOKENS)
        return self.pool.lists(name) or name in self._planned

    def find(self, sequence: Sequence, position: int) -> int | None:
        return self.pool.find(_name(sequence, position)) if position else NO_STATE

    def admit(self, sequence: Sequence, position: int, slot: int, fork: int) -> bool:
        """`fork` is how far its keys and values are cached. Others share that much, so it is worth a snapshot."""
        if 1 + (slot != NO_STATE and not self.pool.is_held(slot)) > self.pool.free:
            return False
        if slot != NO_STATE:
            self.pool.hold(slot)
        prompt_end = (sequence.params.prompt_length - _TURN_OPENING) // BLOCK_TOKENS * BLOCK_TOKENS
        sequence.state = StateSlots(self.pool.allocate(), slot, position, landmarks=(position, fork, prompt_end))
        return True

    def reserve_for_drafts(self, sequence: Sequence, guesses: int) -> bool:
        """Any of them may be the first wrong one, so the state before each is saved."""
        assert sequence.state
        if self.pool.free < guesses + 2:  # or guesses could keep every other request out
            return False
        sequence.state.saves = {sequence.computed + 1 + at: self.pool.allocate() for at in range(guesses)}
        return True

    def plan(self, sequence: Sequence, start: int, end: int) -> None:
        state = sequence.state
        assert state
        state.source = state.snapshot if start == state.snapshot_position else state.own
        last = end // BLOCK_TOKENS * BLOCK_TOKENS
        is_due = last - state.snapshot_position >= self._interval
        for position in sorted({*state.landmarks, last * is_due}):
            if start < position <= end and (position in state.saves or self.pool.free):
                if position not in state.saves:
                    state.saves[position] = self.pool.allocate()
                state.snapshots.append(position)
                if position <= sequence.known_tokens:
                    self._planned.add(_name(sequence, position))
        state.saves.setdefault(end, state.own)

    def settle(self, sequence: Sequence) -> None:
        """Its planned step stands, as far as it counts as computed."""
        state = sequence.state
        assert state
        if not state.saves:
            return
        before, is_routine = state.held(), state.snapshot_position not in state.landmarks
        for position, slot in sorted(state.saves.items()):
            if position in state.snapshots and position <= sequence.computed:
                self.pool.publish(slot, _name(sequence, position))
                self.pool.record(slot)
                state.snapshot, state.snapshot_position = slot, position
            elif position == sequence.computed:
                state.own = slot
        state.saves, state.snapshots = {}, []
        for slot in before:
            if slot not in (state.own, state.snapshot):  # a long answer's snapshots must not push out its prompt's
                self.pool.release(slot, evict_first=is_routine and slot == before[0])

    def begin_step(self, running: list[Sequence]) -> None:
        for sequence in running:
            self.settle(sequence)
        self._planned.clear()

    def release(self, sequence: Sequence, *, tainted: bool) -> None:
        assert sequence.state
        for position in range(BLOCK_TOKENS, sequence.computed + 1, BLOCK_TOKENS) if tainted else ():
            while (slot := self.find(sequence, position)) is not None:
                self.pool.forget(slot)
        for slot in sequence.state.held():
            self.pool.release(slot)
        sequence.state = None


def _name(sequence: Sequence, position: int) -> bytes:
    return sequence.hashes.at(_GROUP, position // BLOCK_TOKENS - 1)
