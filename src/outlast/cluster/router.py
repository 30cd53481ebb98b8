"""Tells Ray Serve which replica should take a sequence. Ray's own prefix router cannot be imported without vLLM."""

from array import array

import xxhash
from cachetools import LRUCache
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from outlast.common.ipc.messages import Add

STRIDE_TOKENS = 64
_TOKENS_PER_NEIGHBOUR = 128  # one more sequence on a replica costs as much as prefilling this many tokens
_KEYS_KEPT = 1 << 14  # for each replica: a million tokens


def prefix_keys(add: Add) -> list[int]:
    """Hashes each prefix of the sequence whose length is a multiple of `STRIDE_TOKENS`."""
    digest, keys = xxhash.xxh3_64(add.params.cache_salt), []
    tokens, tiles = array("i", add.token_ids), list(reversed(add.params.tiles))
    for end in range(STRIDE_TOKENS, len(tokens) + 1, STRIDE_TOKENS):
        digest.update(tokens[end - STRIDE_TOKENS : end])
        while tiles and tiles[-1].start < end:
            digest.update(tiles.pop().digest)
        keys.append(digest.intdigest())
    return keys


class PrefixRouter(RequestRouter):
    """Routes by cached prefix and by load, so a hot prefix spreads. A call's first argument is its `prefix_keys`."""

    def initialize_state(self, **_: object) -> None:
        self._seen: dict[object, LRUCache[int, bool]] = {}
        self._open: dict[object, set[str]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request
        keys, call = pending_request.args[0], pending_request.metadata.internal_request_id
        ids = [replica.replica_id for replica in candidate_replicas]
        self._seen = {each: self._seen.get(each) or LRUCache(_KEYS_KEPT) for each in ids}
        self._open = {each: self._open.get(each, set()) for each in ids}
        self._forget(call)

        def cost(replica: RunningReplica) -> int:
            seen = self._seen[replica.replica_id]
            known = next((count for count, key in enumerate(keys) if not seen.get(key)), len(keys))
            return _TOKENS_PER_NEIGHBOUR * len(self._open[replica.replica_id]) - STRIDE_TOKENS * known

        ranked = sorted(candidate_replicas, key=cost)
        self._note(pending_request, ranked[0].replica_id)  # now, since a burst is routed before any of it is accepted
        pending_request.routing_context.should_backoff = True
        return [[replica] for replica in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: object, result: object) -> None:
        call = pending_request.metadata.internal_request_id
        if self._forget(call) and replica_id in self._open:  # it may have ended already
            self._note(pending_request, replica_id)

    def on_request_completed(self, replica_id: object, internal_request_id: str) -> None:
        self._forget(internal_request_id)

    def _note(self, request: PendingRequest, replica_id: object) -> None:
        self._open[replica_id].add(request.metadata.internal_request_id)
        request.future.add_done_callback(
            lambda routing: routing.cancelled() and self._forget(request.metadata.internal_request_id)
        )
        for key in reversed(request.args[0]):  # so that a prompt's end is evicted before its start
            self._seen[replica_id][key] = True

    def _forget(self, call: str) -> bool:
        calls = next((calls for calls in self._open.values() if call in calls), None)
        if calls:
            calls.remove(call)
        return calls is not None
