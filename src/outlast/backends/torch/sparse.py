"""Sparse attention's choice of tokens, and attention to them, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from outlast.backends.batch import IndexSpec
from outlast.backends.torch.int8_cache import Cache
from outlast.common.ipc.messages import BLOCK_TOKENS

SLICE_ROWS = 32  # each row gets a copy of its keys and values, so only this many attend at a time


def chosen_tokens(queries: Tensor, keys: Tensor, ends: Tensor, spec: IndexSpec) -> tuple[Tensor, Tensor]:
    """Returns [rows, n] positions, and which of them count. A row's context ends before its entry in `ends`.

    `queries` are the indexer's [rows, heads, dim], and `keys` are the sequence's pooled keys.
    """
    complete = ends[:, None] // spec.group_tokens
    scores = (queries.float() @ keys.float().T).relu().sum(1)
    scores = scores.masked_fill(torch.arange(len(keys), device=keys.device) >= complete, -torch.inf)
    best = scores.sort(descending=True, stable=True).indices[:, : spec.top_k]
    # A row with too few groups gets some that it cannot see, and its incomplete one must not count twice.
    groups = torch.hstack([best + (best >= complete), complete])
    positions = (groups[..., None] * spec.group_tokens + torch.arange(spec.group_tokens, device=keys.device)).flatten(1)
    is_visible = positions < ends[:, None]
    return positions * is_visible, is_visible


def attend(queries: Tensor, cache: Cache, blocks: Tensor, chosen: tuple[Tensor, Tensor], scale: float) -> Tensor:
    """`cache` is one layer's, and `blocks` is the sequence's block table."""
    positions, is_visible = chosen
    keys, values = cache[:, blocks[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS].transpose(2, 3)
    by_kv_head = queries.reshape(len(queries), keys.shape[1], -1, keys.shape[3])
    mixed = functional.scaled_dot_product_attention(by_kv_head, keys, values, is_visible[:, None, None], scale=scale)
    return mixed.flatten(1)
