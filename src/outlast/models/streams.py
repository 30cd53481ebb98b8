"""A decoder with hyper-connections: the residual is several streams, which blocks read and write through gates."""

from dataclasses import dataclass

from outlast.backends.batch import Batch
from outlast.backends.protocol import Array, Ops
from outlast.backends.weights import Matrix, Norm
from outlast.models.decoder import Decoder, Layer
from outlast.models.layers.blocks import Mlp
from outlast.models.layers.ngrams import NgramBlock


@dataclass(frozen=True)
class HyperConnection:
    """Both parts take the normalized streams, and make logits."""

    read_gates: Mlp  # one for each column
    write_gates: Matrix  # one for each stream


@dataclass(frozen=True, kw_only=True)
class StreamLayer(Layer):
    """Its norms have a group for each stream. Its `input_block` comes before its attention."""

    attention_norm: Norm
    attention_connection: HyperConnection
    mlp_norm: Norm
    mlp_connection: HyperConnection


@dataclass(frozen=True, kw_only=True)
class StreamDecoder(Decoder):
    layers: tuple[StreamLayer, ...]
    final_gates: Mlp

    @property
    def ends_with_mlp(self) -> bool:
        return False

    def hidden_states(self, ops: Ops[Array], batch: Batch, *, defers_mlp: bool = False) -> Array:
        count, angles, layout = self.final_norm.groups, self._angles(ops, batch), self.cache_layout
        streams, ngram_places = ops.join([self._embedded(ops, batch)] * count), iter(layout.ngram_places)

        def read(norm: Norm, connection: HyperConnection) -> tuple[Array, Array]:
            """Returns a block's input, and the logits by which its output is written."""
            normed = ops.add_norm(streams, None, norm)
            x = ops.mix_streams(connection.read_gates(ops, normed), normed, count)
            return x, ops.linear(normed, connection.write_gates)

        for layer, cache in zip(self.layers, layout.places, strict=True):
            if isinstance(layer.input_block, NgramBlock):
                ops.add(streams, layer.input_block(ops, streams, next(ngram_places), batch))
            x, logits = read(layer.attention_norm, layer.attention_connection)
            ops.add_to_streams(streams, logits, layer.attention(ops, x, angles[layer.attention.rotary], cache, batch))
            if layer.mlp:
                x, logits = read(layer.mlp_norm, layer.mlp_connection)
                ops.add_to_streams(streams, logits, layer.mlp(ops, x))
        normed = ops.add_norm(streams, None, self.final_norm)
        return ops.mix_streams(self.final_gates(ops, normed), normed, count)

    def layer_matrices(self) -> list[Matrix]:
        return [*super().layer_matrices(), self.final_gates.up, self.final_gates.down]
