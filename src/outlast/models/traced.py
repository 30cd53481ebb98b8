"""The `Decoder` of a model that runs on transformers' code."""

from dataclasses import dataclass
from typing import Any, Protocol

from outlast.backends.batch import Batch, CacheSpec
from outlast.backends.protocol import Array, Ops
from outlast.backends.weights import Matrix, Norm, Vector, Weight
from outlast.common.ipc.fallback import Fallback, TracedAttention
from outlast.models.decoder import Decoder, Layer
from outlast.models.layers.blocks import Attention, Mlp


class Forward(Protocol):
    """The two halves of a forward pass. The ops must be PyTorch's."""

    def hidden_states(self, ops: Any, batch: Batch) -> Any: ...

    def logits(self, ops: Any, hidden_states: Any, batch: Batch) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class TracedDecoder(Decoder):
    """Its layers are never run or loaded. They give the shapes from which the KV cache and the memory are planned."""

    parameters: int
    forward: Forward | None = None  # once a worker has loaded the model

    def weights(self) -> list[Weight]:
        return [_matrix(self.parameters, 1)]

    def hidden_states(self, ops: Ops[Array], batch: Batch, *, defers_mlp: bool = False) -> Array:
        assert self.forward
        hidden_states: Array = self.forward.hidden_states(ops, batch)
        return hidden_states

    def logits(self, ops: Ops[Array], hidden_states: Array, batch: Batch, *, defers_mlp: bool = False) -> Array:
        assert self.forward
        logits: Array = self.forward.logits(ops, hidden_states, batch)
        return logits


def traced_decoder(fallback: Fallback, max_model_len: int | None) -> TracedDecoder:
    trace = fallback.trace
    hidden, longest = trace.hidden_size, max_model_len or trace.context_length

    def layer(index: int, traced: TracedAttention) -> Layer:
        attention = Attention(
            qkv=_matrix((traced.heads + 2 * traced.kv_heads) * traced.head_dim, hidden),
            output=_matrix(hidden, traced.heads * traced.head_dim),
            cache=CacheSpec(traced.kv_heads, traced.head_dim, traced.window if traced.window < longest else 0),
            scale=1.0,
            rotary=None,
            sinks=Vector.of(f"sinks.{index}", traced.heads) if traced.has_sinks else None,
        )
        mlp = Mlp(up=_matrix(2 * trace.widest, hidden), activation="silu", down=_matrix(hidden, trace.widest))
        return Layer(attention_norm=None, attention=attention, mlp_norm=None, mlp=mlp)

    return TracedDecoder(
        embedding=_matrix(trace.vocab_size, hidden),
        layers=tuple(layer(index, traced) for index, traced in enumerate(trace.layers)),
        final_norm=Norm.unweighted(hidden, 0),
        head=_matrix(trace.vocab_size, hidden),
        context_length=trace.context_length,
        overflows_float16="gemma" in fallback.code.model_type,
        parameters=trace.parameters,
    )


def _matrix(outputs: int, inputs: int) -> Matrix:
    return Matrix((("", outputs),), inputs)
