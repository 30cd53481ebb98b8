"""The generic decoder that every family builds. It holds weight names and shapes, but no values."""

import dataclasses
import functools
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Protocol

from outlast.backends.batch import Batch, Floats
from outlast.backends.protocol import Array, Experts, Ops, Rotary, TowerOps
from outlast.backends.weights import Matrix, Norm, Vector, Weight
from outlast.models.layers.blocks import Attention, EncoderAttention, FeedForward, InputBlock, LayerInputs
from outlast.models.layers.cache_layout import CacheLayout, Mixer
from outlast.models.layers.ngrams import NgramBlock
from outlast.models.pooler import Pooler


def _normed(ops: Ops[Array], residual: Array, update: Array | None, norm: Norm | None) -> Array:
    if norm:
        return ops.add_norm(residual, update, norm)
    if update is not None:
        ops.add(residual, update)
    return residual


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm | None
    attention: Mixer
    attention_output_norm: Norm | None = None
    mlp_norm: Norm | None
    mlp: FeedForward | None
    mlp_output_norm: Norm | None = None
    input_block: InputBlock | NgramBlock | None = None  # only a `StreamDecoder` runs the second
    output_scale: Vector | None = None  # multiplies the whole residual stream

    def feed_forward(self, ops: Ops[Array], residual: Array, update: Array | None) -> Array | None:
        """Adds `update` to the residual stream, and returns the MLP's update. Without an MLP, returns `update`."""
        if self.mlp is None:
            return update
        return _normed(ops, self.mlp(ops, _normed(ops, residual, update, self.mlp_norm)), None, self.mlp_output_norm)


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """A multi-token prediction (MTP) layer. `models/prediction.py` runs it."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Matrix  # of those two norms' outputs, side by side
    layer: Layer
    final_norm: Norm


class Tower(Protocol):
    """A vision encoder. It must be a dataclass whose fields hold its weights."""

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        """Returns a row of features per token of the tile. Between layers, yields the multiplications just done."""


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embedding: Matrix
    embedding_scale: float = 1.0
    position_embedding: Matrix | None = None
    layer_inputs: LayerInputs | None = None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    logit_cap: float = 0.0
    predictor: Predictor | None = None
    pooler: Pooler | None = None  # for a model that embeds or classifies, and does not generate
    tower: Tower | None = None
    tower_depth: int = 1  # feature sets per output row (DeepStack). Set n + 1 is added after layer n
    image_token_id: int = 0  # the token that `layer_inputs` and n-grams see at image positions
    usual_tile_tokens: int = 0  # with bidirectional attention, a step must hold a whole tile
    context_length: int
    unused_tensors: tuple[str, ...] = ()  # regexes for the extra tensors that a checkpoint may have
    constants: tuple[tuple[str, tuple[int, ...]], ...] = ()  # integer tensors whose values follow from the config
    overflows_float16: bool = False

    @property
    def vocab_size(self) -> int:
        return self.head.outputs

    @property
    def feature_width(self) -> int:
        """The width of the features that may replace a token's embedding, or 0."""
        return self.embedding.inputs if self.tower else 0

    @property
    def has_grid_positions(self) -> bool:
        """Whether image tokens get row and column positions (M-RoPE)."""
        return any(layer.attention.rotary and any(layer.attention.rotary.axes) for layer in self.layers)

    @property
    def short_context(self) -> int:
        """The longest sequence that uses LongRoPE's short factors, or 0 if the RoPE frequencies never change."""
        return max(layer.attention.rotary.short_context if layer.attention.rotary else 0 for layer in self.layers)

    @property
    def is_bidirectional(self) -> bool:
        return any(isinstance(layer.attention, Attention) and layer.attention.is_bidirectional for layer in self.layers)

    @property
    def is_encoder(self) -> bool:
        """Whether each token sees the later ones too. Such a model has no KV cache, and takes a sequence whole."""
        return isinstance(self.layers[0].attention, EncoderAttention)

    @functools.cached_property
    def cache_layout(self) -> CacheLayout:
        layers = (*self.layers, self.predictor.layer) if self.predictor else self.layers
        return CacheLayout([layer.attention for layer in layers], self.ngram_blocks())

    @property
    def ends_with_mlp(self) -> bool:
        """Whether only the final norm follows the last MLP. Rows that need no logits can then skip that MLP."""
        last = self.layers[-1]
        is_followed = last.input_block or last.output_scale or len(self.layers) < self.tower_depth
        return not (is_followed or self.predictor or self.pooler or self.is_encoder)

    def hidden_states(self, ops: Ops[Array], batch: Batch, *, defers_mlp: bool = False) -> Array:
        """With `defers_mlp` it stops before the last MLP, and `logits` must be told so too."""
        angles, residual = self._angles(ops, batch), self._embedded(ops, batch)
        inputs = self.layer_inputs(ops, residual, batch) if self.layer_inputs else None
        update = ops.embed(self.position_embedding, batch.positions) if self.position_embedding else None
        for number, (layer, cache) in enumerate(zip(self.layers, self.cache_layout.places, strict=False), 1):
            layer_angles = angles[layer.attention.rotary]
            update = layer.attention(
                ops, _normed(ops, residual, update, layer.attention_norm), layer_angles, cache, batch
            )
            update = _normed(ops, update, None, layer.attention_output_norm)
            if defers_mlp and number == len(self.layers):
                return _normed(ops, residual, update, None)
            update = layer.feed_forward(ops, residual, update)
            if isinstance(layer.input_block, InputBlock) and inputs is not None:
                update = layer.input_block(ops, _normed(ops, residual, update, None), inputs)
            if layer.output_scale:
                ops.scale(_normed(ops, residual, update, None), layer.output_scale)
                update = None
            if number < self.tower_depth:
                ops.overlay(residual, batch.image_features[number], batch.is_image, adds=True)
        return ops.add_norm(residual, update, self.final_norm)

    def _angles(self, ops: Ops[Array], batch: Batch) -> dict[Rotary | None, Array | None]:
        rotaries, positions = dict.fromkeys(layer.attention.rotary for layer in self.layers), batch.rotary_positions
        return {each: ops.rotary_angles(positions, each, batch.is_long) if each else None for each in rotaries}

    def _embedded(self, ops: Ops[Array], batch: Batch) -> Array:
        rows = ops.embed(self.embedding, batch.token_ids, self.embedding_scale)
        if self.tower:
            ops.overlay(rows, batch.image_features[0], batch.is_image)
        return rows

    def logits(self, ops: Ops[Array], hidden_states: Array, batch: Batch, *, defers_mlp: bool = False) -> Array:
        rows = ops.gather(hidden_states, batch.logit_rows)
        if defers_mlp:
            rows = ops.add_norm(rows, self.layers[-1].feed_forward(ops, rows, None), self.final_norm)
        logits = ops.linear(rows, self.head)
        if self.logit_cap:
            ops.soft_cap(logits, self.logit_cap)
        return logits

    def without_tower(self) -> "Decoder":
        """The text model alone, which skips the vision encoder's tensors."""
        names = {name for part in parts_of(self.tower) if isinstance(part, Matrix | Vector) for name in part.shapes()}
        unused = (re.escape(name.partition("[")[0].removesuffix("weight")) for name in sorted(names))
        return dataclasses.replace(self, tower=None, tower_depth=1, unused_tensors=(*self.unused_tensors, *unused))

    def outline(self) -> str:
        """The model's weight names, shapes and constants, as a string that is the same in every process."""
        plain = Matrix | Vector | Rotary | range | str | float | int | None
        return repr([part for part in parts_of(self) if isinstance(part, plain)])

    def weights(self) -> list[Weight]:
        """All weights without duplicates, in order of use."""
        return list(dict.fromkeys(part for part in parts_of(self) if isinstance(part, Matrix | Vector)))

    def layer_matrices(self) -> list[Matrix]:
        """All but the tables of n-grams, which are only looked up."""
        tables = {block.table for block in self.ngram_blocks()}
        return [part for part in parts_of(self.layers) if isinstance(part, Matrix) and part not in tables]

    def ngram_blocks(self) -> list[NgramBlock]:
        return [layer.input_block for layer in self.layers if isinstance(layer.input_block, NgramBlock)]

    def experts(self) -> list[Experts]:
        return [part for part in parts_of(self.layers) if isinstance(part, Experts)]

    def dense_matrices(self) -> list[Matrix]:
        """The layers' linear layers that every token uses: no routed expert's, and no absorbed matrix."""
        routed = {matrix for experts in self.experts() for matrix in experts.up + experts.down}
        return [matrix for matrix in self.layer_matrices() if matrix not in routed and not matrix.absorbed]

    def active_matrices(self) -> list[Matrix]:
        """The layers' matrices that one token uses, with the first `top_k` experts standing in for the routed ones."""
        chosen = (each.up[: each.top_k] + each.down[: each.top_k] for each in self.experts())
        absorbed = [matrix for matrix in self.layer_matrices() if matrix.absorbed]
        return self.dense_matrices() + absorbed + [matrix for matrices in chosen for matrix in matrices]


def parts_of(whole: object) -> Iterator[object]:
    yield whole
    if isinstance(whole, Matrix):
        yield whole.bias
    elif isinstance(whole, tuple | list):
        for child in whole:
            yield from parts_of(child)
    elif dataclasses.is_dataclass(whole) and not isinstance(whole, Rotary | Vector):
        for field in dataclasses.fields(whole):
            yield from parts_of(getattr(whole, field.name))
