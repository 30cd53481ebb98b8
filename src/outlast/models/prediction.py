"""Runs a model's multi-token prediction (MTP) layer as if it were a model of one layer."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from outlast.backends.batch import Batch
from outlast.backends.protocol import Array, Ops
from outlast.models.decoder import Decoder
from outlast.models.layers.blocks import Attention


@dataclass(frozen=True, kw_only=True)
class PredictionDecoder(Decoder):
    """The row at position n has token n + 1, and as its features the hidden state at n. It predicts token n + 2."""

    only_stores: bool  # it stops once the keys and values are cached

    @classmethod
    def of(cls, model: Decoder, *, only_stores: bool) -> Self:
        fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
        return dataclasses.replace(cls(**fields, only_stores=only_stores), tower=None, tower_depth=1)

    @property
    def feature_width(self) -> int:
        return self.embedding.inputs

    def hidden_states(self, ops: Ops[Array], batch: Batch, *, defers_mlp: bool = False) -> Array:
        assert self.predictor
        predictor, layer, cache = self.predictor, self.predictor.layer, self.cache_layout.places[-1]
        attention = layer.attention
        assert isinstance(attention, Attention)
        assert layer.attention_norm
        rows = ops.embed(self.embedding, batch.token_ids, self.embedding_scale)
        embedded = ops.add_norm(rows, None, predictor.embedding_norm)
        ops.overlay(rows, batch.image_features[0], batch.is_image)
        both = ops.join([embedded, ops.add_norm(rows, None, predictor.hidden_norm)])
        residual = ops.linear(both, predictor.projection)
        x = ops.add_norm(residual, None, layer.attention_norm)
        angles = ops.rotary_angles(batch.rotary_positions, attention.rotary) if attention.rotary else None
        if self.only_stores:
            attention.store(ops, x, angles, cache, batch)
            return residual
        update = layer.feed_forward(ops, residual, attention(ops, x, angles, cache, batch))
        return ops.add_norm(residual, update, predictor.final_norm)
