"""A pure function from a model and a rank to the smaller model that the rank runs.

Every rank has a share of each layer's heads and neurons, and the whole residual stream. Rank 0 alone has the embedding
tables, the vision encoder and the heads.
"""

import dataclasses
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Any

from outlast.backends.batch import Floats
from outlast.backends.protocol import Array, ClampedGate, Experts, TowerOps
from outlast.backends.shards import GatheredShard, Runs
from outlast.backends.weights import Matrix, Segment
from outlast.common.errors import InvalidInputError
from outlast.models.decoder import Decoder, Layer
from outlast.models.layers.blocks import Mlp
from outlast.models.layers.ngrams import NgramBlock
from outlast.models.sharding.cutter import Cutter, IndivisibleError, scaled, some_outputs
from outlast.models.sharding.mixers import cut_mixer

MAX_RANKS = 64
_STAND_IN_ROWS = 256


def shard(model: Decoder, rank: int, ranks: int, segments: Callable[[Matrix], list[Segment]]) -> Decoder:
    """`segments` gives a matrix's formats in the checkpoint. If one rank's model can be made, every rank's can."""
    try:
        own = replace(model, layers=_layers(model, Cutter(rank, ranks, segments)))
    except IndivisibleError as why:
        sizes = [str(size) for size in range(2, MAX_RANKS + 1) if _divides(model, Cutter(0, size, segments))]
        message = f"tensor_parallel_size={ranks} does not divide this model, since {why}. These sizes do: "
        raise InvalidInputError(f"{message}{', '.join(['1', *sizes])}.", "tensor_parallel_size") from None
    return _as_follower(own) if rank else own


def _divides(model: Decoder, cutter: Cutter) -> bool:
    try:
        _layers(model, cutter)
    except IndivisibleError:
        return False
    return True


def _layers(model: Decoder, cutter: Cutter) -> tuple[Layer, ...]:
    mixers = [cut_mixer(layer.attention, cutter) for layer in model.layers]  # these refuse most sizes, and quickly
    return tuple(
        replace(layer, attention=mixer, mlp=_feed_forward(layer.mlp, replace(cutter, turn=number)))
        for number, (layer, mixer) in enumerate(zip(model.layers, mixers, strict=True))
    )


def _feed_forward(part: Any, cutter: Cutter) -> Any:
    """Cuts each MLP and all experts, in whatever block a family has put them. Routers and norms stay whole."""
    if type(part) is Mlp:
        return _mlp(part, cutter)
    if isinstance(part, Experts):
        return _experts(part, cutter)
    if type(part) is tuple:
        return tuple(_feed_forward(each, cutter) for each in part)
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        inner = {field.name: getattr(part, field.name) for field in dataclasses.fields(part) if field.init}
        return replace(part, **{name: _feed_forward(each, cutter) for name, each in inner.items()})
    return part


def _up_rows(up: Matrix, down: Matrix, neurons: range) -> Runs:
    return tuple(scaled(neurons, 1, half) for half in range(0, up.outputs, down.inputs))


@dataclass(frozen=True)
class _GatheringMlp(Mlp):
    @property
    def is_gated(self) -> bool:
        assert isinstance(self.down, GatheredShard)
        return self.up.outputs == 2 * len(self.down.given)


def _mlp(mlp: Mlp, cutter: Cutter) -> Mlp:
    aligned = cutter.neurons([mlp.down])
    neurons = aligned or cutter.uneven_share(mlp.down.inputs)
    up = some_outputs(mlp.up, _up_rows(mlp.up, mlp.down, neurons))
    if aligned:
        return Mlp(up, mlp.activation, cutter.summed(mlp.down, neurons))
    return _GatheringMlp(up, mlp.activation, cutter.gathered(mlp.down, neurons))


def _experts(experts: Experts, cutter: Cutter) -> Experts:
    """Every rank has a share of every expert, so the work is even whichever experts a step chooses."""
    if not (neurons := cutter.neurons(experts.down)):
        raise IndivisibleError("its experts have too few quantized groups, or are in act-order")
    alternates = isinstance(experts.activation, ClampedGate)
    rows = (scaled(neurons, 2),) if alternates else _up_rows(experts.up[0], experts.down[0], neurons)
    up = tuple(some_outputs(matrix, rows) for matrix in experts.up)
    return replace(experts, up=up, down=tuple(cutter.summed(matrix, neurons) for matrix in experts.down))


@dataclass(frozen=True)
class _TowerOfRankZero:
    """Has no weights, and makes the decoder take images."""

    def __call__(self, ops: TowerOps[Array], pixels: Floats) -> Generator[float, None, Array]:
        raise NotImplementedError


def _as_follower(model: Decoder) -> Decoder:
    def stand_in(table: Matrix) -> Matrix:
        """A table's width, and enough of its rows for a GPU's self-check to sample from."""
        return some_outputs(table, (range(min(table.outputs, _STAND_IN_ROWS)),))

    def without_ngrams(layer: Layer) -> Layer:
        if not isinstance(block := layer.input_block, NgramBlock):
            return layer
        return replace(layer, input_block=replace(block, table=stand_in(block.table)))

    inputs, table = model.layer_inputs, stand_in(model.embedding)
    return replace(
        model,
        embedding=table,
        head=table,
        layer_inputs=inputs and replace(inputs, embedding=stand_in(inputs.embedding)),
        layers=tuple(map(without_ngrams, model.layers)),
        pooler=None,
        tower=model.tower and _TowerOfRankZero(),
    )
