"""Makes rank 1 fail just before a collective, in which rank 0 is then waiting."""

import ctypes
import os
import sys
import time

POISON_LENGTH = 200

if "outlast.worker" in sys.orig_argv:
    from torch import distributed

    from outlast.backends.torch.ops import TorchOps

    attention = TorchOps.attention

    def poisoned(ops, queries, layer, batch, *args, **kwargs):
        if (
            distributed.get_rank()
            and batch.context_lengths[: batch.count_sequences(len(queries))].max() >= POISON_LENGTH
        ):
            ctypes.string_at(0) if os.environ["OUTLAST_TEST_POISON"] == "segfault" else time.sleep(3600)
        return attention(ops, queries, layer, batch, *args, **kwargs)

    TorchOps.attention = poisoned
