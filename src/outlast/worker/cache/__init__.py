"""The bookkeeping of the paged KV cache, the prefix cache and recurrent states."""
