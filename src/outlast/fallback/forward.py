"""A step's forward pass: the model's own code on packed rows, with its attention calls sent to the paged KV cache."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outlast.backends.batch import Batch, CacheLayer
from outlast.backends.torch.ops import TorchOps
from outlast.fallback.interface import Call, Pluggable
from outlast.models.layers.blocks import Attention
from outlast.models.traced import TracedDecoder


class _BodyFinished(BaseException):
    """Ends a forward pass before the output head. It is no `Exception`, so that the model's code cannot catch it."""


class PagedForward:
    """Runs the model in two halves, since only some rows need logits.

    Both call the whole model, so that whatever it does around its body and its head (scales, soft caps) still happens.
    """

    def __init__(self, model: Pluggable, body: str, decoder: TracedDecoder) -> None:
        self._model, self._body = model, model.module.get_submodule(body)
        attentions = [layer.attention for layer in decoder.layers if isinstance(layer.attention, Attention)]
        self.layers = list(zip(attentions, decoder.cache_layout.places, strict=True))
        self._output: Any = None  # the body's last

    def hidden_states(self, ops: TorchOps, batch: Batch) -> Tensor:
        token_ids, positions = ops.token_ids(batch.token_ids).long(), ops.indices(batch.positions).long()
        layers = iter(self.layers)
        with self._body.register_forward_hook(self._stop):
            try:
                self._model.run(token_ids, positions, functools.partial(_attend, ops, batch, layers))
            except _BodyFinished:
                if next(layers, None):
                    raise RuntimeError("The model skipped an attention layer.") from None
        hidden_states: Tensor = self._output[0][0]
        return hidden_states

    def logits(self, ops: TorchOps, hidden_states: Tensor, batch: Batch) -> Tensor:
        rows = ops.gather(hidden_states, batch.logit_rows)[None]
        output: Any
        if isinstance(self._output, Mapping):
            output = type(self._output)(**{**self._output, next(iter(self._output)): rows})
        else:
            output = rows, *self._output[1:]
        unread = rows.new_zeros(rows.shape[1], dtype=torch.long)
        self._body.forward = lambda *args, **kwargs: output
        try:
            return self._model.run(unread, unread, Call.attend_to_self).contiguous()
        finally:
            del self._body.forward

    def _stop(self, body: Any, inputs: Any, output: Any) -> None:
        self._output = output
        raise _BodyFinished


def _attend(ops: TorchOps, batch: Batch, layers: Iterator[tuple[Attention, CacheLayer]], call: Call) -> Tensor:
    """Layers are told apart by the order of their calls, since a model may call one module several times."""
    layer, place = next(layers)
    width, parts = layer.cache.head_dim, (call.queries, call.keys, call.values)
    # Keys and values of unequal size are padded with zeros, which change no score.
    padded = [each if each.shape[3] == width else functional.pad(each, (0, width - each.shape[3])) for each in parts]
    qkv = torch.cat([each[0].transpose(0, 1) for each in padded], dim=1).flatten(1).to(call.values.dtype)
    scale = call.options.get("scaling") or call.queries.shape[3] ** -0.5
    queries = ops.rotate_and_store(qkv, None, place, batch)
    heads = ops.attention(queries, place, batch, scale, call.options.get("softcap") or 0, sinks=layer.sinks)
    return heads.view(1, len(qkv), -1, width)[..., : call.values.shape[3]]
