"""A family describes a checkpoint as a `Decoder`. This one reads Llama's; the others override what differs."""

import functools
from dataclasses import replace
from typing import Any, ClassVar

from outlast.backends.batch import MAX_HEAD_DIM, CacheSpec
from outlast.backends.protocol import Activation, Experts, Rotary
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import ModelSource
from outlast.models.config import Config
from outlast.models.decoder import Decoder, Layer
from outlast.models.layers import rotary
from outlast.models.layers.blocks import Attention, FeedForward, Mlp


def prefix_before(source: ModelSource, part: str, default: str) -> str:
    """What precedes `part` in the checkpoint's names. It differs with the class and version that saved them."""
    prefixes = [f".{name}".partition(f".{part}") for name in source.tensors if not name.startswith("mtp.")]
    found = min((before for before, match, _ in prefixes if match), key=len, default=None)
    return default if found is None else f"{found}."[1:]


class Family:
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
    }
    """For entries that config.json leaves out. A subclass's are laid over its parents'."""

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        defaults = (vars(kind).get("defaults", {}) for kind in type(self).__mro__)
        text = source.config.get("text_config") or source.config
        self.config = config = Config(text, *defaults)
        self.hidden_size, self.heads = config.size("hidden_size"), config.size("num_attention_heads")
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_dim = config.size("head_dim", self.hidden_size // self.heads)
        checks.integer("head_dim in config.json", self.head_dim, 1, MAX_HEAD_DIM)
        if self.heads % self.kv_heads:
            raise InvalidInputError("config.json has attention heads that do not divide among its KV heads.", "model")

    def describe(self) -> Decoder:
        prefix = self.prefix()
        embedding = self.embedding(f"{prefix}embed_tokens")
        indexes = range(self.layer_count())
        return Decoder(
            embedding=embedding,
            layers=tuple(self.layer(f"{prefix}layers.{index}", index) for index in indexes),
            final_norm=self.norm(f"{prefix}norm"),
            head=self.head(embedding),
            context_length=self.context_length(),
        )

    def prefix(self) -> str:
        """What precedes the names of the embedding and the layers."""
        of_layers = prefix_before(self.source, "layers.0.input_layernorm.", "model.")
        return prefix_before(self.source, "embed_tokens.", of_layers)

    def layer_count(self) -> int:
        return checks.integer("num_hidden_layers in config.json", self.config.size("num_hidden_layers"), 1, 4096)

    def context_length(self) -> int:
        return rotary.context_length(self.config)

    def embedding(self, name: str) -> Matrix:
        """Where it is tied, a checkpoint may hold it under the head's name alone."""
        if self._is_tied and not self._stores(name) and self._stores(self._head_name):
            name = self._head_name
        return Matrix.of({name: self.config.size("vocab_size")}, self.hidden_size)

    def head(self, embedding: Matrix) -> Matrix:
        """A head that is in the checkpoint is used, even if the config says that it is tied."""
        if self._is_tied and not self._stores(self._head_name):
            return embedding
        return Matrix.of({self._head_name: embedding.outputs}, self.hidden_size)

    def layer(self, name: str, index: int) -> Layer:
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm"),
            attention=self.attention(f"{name}.self_attn", index),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm"),
            mlp=self.feed_forward(f"{name}.mlp", index),
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm.rms(name, size or self.hidden_size, self.config.number("rms_norm_eps"))

    def attention(self, name: str, index: int) -> Attention:
        bias = bool(self.config.get("attention_bias"))
        return Attention(
            qkv=self.qkv(name, bias),
            output=Matrix.of({f"{name}.o_proj": self.hidden_size}, self.heads * self.head_dim, bias),
            cache=CacheSpec(self.kv_heads, self.head_dim, self.window(index)),
            scale=self.head_dim**-0.5,
            rotary=self.rotary(index),
        )

    def qkv(self, name: str, bias: bool) -> Matrix:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        modules = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        return Matrix.of(modules, self.hidden_size, bias)

    def head_norms(self, name: str) -> tuple[Norm, Norm]:
        """For the families that normalize each head of the queries and keys."""
        return self.norm(f"{name}.q_norm", self.head_dim), self.norm(f"{name}.k_norm", self.head_dim)

    def slides(self, index: int) -> bool:
        """Whether this layer keeps to the config's sliding_window, where it lists no layer_types."""
        return False

    def is_local(self, index: int) -> bool:
        types = self.config.get("layer_types")
        return bool(types[index] == "sliding_attention") if types else self.slides(index)

    def window(self, index: int) -> int:
        """0 for a layer that sees all that a request can hold."""
        window = self.config.size("sliding_window") if self.is_local(index) and self.config.get("sliding_window") else 0
        return window if window < self.max_model_len else 0

    def rotary(self, index: int) -> Rotary | None:
        return self._rotary

    def activation(self) -> Activation:
        return self.config.activation("hidden_act")

    def feed_forward(self, name: str, index: int) -> FeedForward:
        return self.mlp(name)

    def mlp(self, name: str, inner: int | None = None) -> Mlp:
        inner, bias = inner or self.config.size("intermediate_size"), bool(self.config.get("mlp_bias"))
        up = Matrix.of({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, self.hidden_size, bias)
        return Mlp(up, self.activation(), Matrix.of({f"{name}.down_proj": self.hidden_size}, inner, bias))

    def expert_counts(self, top_k_entry: str = "num_experts_per_tok") -> tuple[int, int]:
        """All of a layer, and those that a token takes."""
        count = self.config.get("num_local_experts") or self.config.get("num_experts")
        count = checks.integer("num_experts in config.json", count, 1, 4096)
        return count, checks.integer(f"{top_k_entry} in config.json", self.config.size(top_k_entry), 1, count)

    def router(self, name: str, outputs: int, bias: bool = False) -> Matrix:
        return replace(Matrix.of({name: outputs}, self.hidden_size, bias), is_delicate=True)

    def experts(self, name: str, count: int, top_k: int) -> Experts:
        """Checkpoints have either a module for each, or two tensors for all."""
        inner = self.config.size("moe_intermediate_size")
        if f"{name}.gate_up_proj" in self.source.tensors:
            up = (Matrix(((f"{name}.gate_up_proj[{at}]", 2 * inner),), self.hidden_size) for at in range(count))
            down = (Matrix(((f"{name}.down_proj[{at}]", self.hidden_size),), inner) for at in range(count))
        else:
            each = [self.mlp(f"{name}.{at}", inner) for at in range(count)]
            up, down = (mlp.up for mlp in each), (mlp.down for mlp in each)
        return Experts(tuple(up), self.activation(), tuple(down), top_k)

    @property
    def max_model_len(self) -> int:
        return self.source.max_model_len or self.context_length()

    @property
    def _is_tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings") or self.source.config.get("tie_word_embeddings"))

    @functools.cached_property
    def _head_name(self) -> str:
        return f"{prefix_before(self.source, 'lm_head.', '')}lm_head"

    def _stores(self, module: str) -> bool:
        return any(tensor.startswith(f"{module}.") for tensor in self.source.tensors)

    @functools.cached_property
    def _rotary(self) -> Rotary:
        return rotary.rotary_of(self.config, self.head_dim, self.max_model_len)
