"""A family builds the `Decoder` for a checkpoint. The base class reads Llama, and subclasses override what differs."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from outlast.backends.batch import MAX_HEAD_DIM, CacheSpec
from outlast.backends.protocol import Activation, Experts, Rotary
from outlast.backends.weights import Matrix, Norm
from outlast.common import checks
from outlast.common.errors import InvalidInputError
from outlast.common.ipc.worker_config import ModelSource, PoolerSource, PoolingMode
from outlast.models.config import Config
from outlast.models.decoder import Decoder, Layer
from outlast.models.layers import rotary
from outlast.models.layers.blocks import Attention, FeedForward, Mlp, mlp_of
from outlast.models.pooler import Dense, Head, Pooler, head_of


def prefix_before(source: ModelSource, part: str, default: str) -> str:
    """Finds the prefix before `part` in the tensor names. It varies with the class and version that saved them."""
    prefixes = [f".{name}".partition(f".{part}") for name in source.tensors if not name.startswith("mtp.")]
    found = min((before for before, match, _ in prefixes if match), key=len, default=None)
    return default if found is None else f"{found}."[1:]


class Family:
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
    }
    """Defaults for entries that config.json omits. A subclass's are layered over its parents'."""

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

    @classmethod
    def is_encoder(cls, config: Mapping[str, Any]) -> bool:
        """Whether a model with this config attends to both sides, and so can only embed or classify."""
        return False

    def with_pooler(self, model: Decoder, source: PoolerSource) -> Decoder:
        """Makes the model embed or classify. Its LM head is loaded only if the outputs are tokens' logits."""
        modes = source.modes or (self.pooling_mode(),)
        head = head_of(source.layers, len(modes) * self.hidden_size)
        head += self.classifier(source.labels) if source.labels else ()
        return replace(
            model,
            head=model.head if source.token_ids else model.embedding,
            pooler=Pooler(
                modes=modes,
                hidden_size=self.hidden_size,
                head=head,
                token_ids=source.token_ids,
                contrast=source.contrast,
            ),
            unused_tensors=(*model.unused_tensors, *self.unused_heads()),
        )

    def pooling_mode(self) -> PoolingMode:
        """For a model whose files name none."""
        return "lasttoken"

    def classifier(self, labels: int) -> Head:
        """The head of transformers' class for sequence classification."""
        name = f"{prefix_before(self.source, 'score.', '')}score"
        return (Dense.of(name, labels, self.hidden_size, bias=f"{name}.bias" in self.source.tensors),)

    def unused_heads(self) -> tuple[str, ...]:
        """Regexes for the tensors of other tasks' heads, which a pooling model's checkpoint may have."""
        return (r"(^|\.)(lm_head|score)\.",)

    def prefix(self) -> str:
        """The prefix of the embedding's and the layers' tensor names."""
        of_layers = prefix_before(self.source, "layers.0.input_layernorm.", "model.")
        return prefix_before(self.source, "embed_tokens.", of_layers)

    def layer_count(self) -> int:
        return checks.integer("num_hidden_layers in config.json", self.config.size("num_hidden_layers"), 1, 4096)

    def context_length(self) -> int:
        return rotary.context_length(self.config)

    def embedding(self, name: str) -> Matrix:
        """The token embedding. A checkpoint with tied weights may store it only under the LM head's name."""
        if self._is_tied and not self._stores(name) and self._stores(self._head_name):
            name = self._head_name
        return Matrix.of({name: self.config.size("vocab_size")}, self.hidden_size)

    def head(self, embedding: Matrix) -> Matrix:
        """The LM head. A head in the checkpoint is used even if the config says that it is tied."""
        head, table = map(self.source.tensors.get, (f"{self._head_name}.weight", embedding.parts[0][0]))
        is_alias = head is not None and head == table  # a pickle lists tied weights under both names
        if is_alias or (self._is_tied and not self._stores(self._head_name)):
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
        """The per-head norms of queries and keys, for families with QK-norm."""
        return self.norm(f"{name}.q_norm", self.head_dim), self.norm(f"{name}.k_norm", self.head_dim)

    def slides(self, index: int) -> bool:
        """Whether this layer uses sliding-window attention, for configs without layer_types."""
        return False

    def is_local(self, index: int) -> bool:
        types = self.config.get("layer_types")
        return bool(types[index] == "sliding_attention") if types else self.slides(index)

    def window(self, index: int) -> int:
        """The layer's sliding window, or 0 if it has none or the window covers max_model_len."""
        window = self.config.size("sliding_window") if self.is_local(index) and self.config.get("sliding_window") else 0
        return window if window < self.max_model_len else 0

    def rotary(self, index: int) -> Rotary | None:
        return self._rotary

    def local_rotary(self, head_dim: int) -> Rotary:
        """RoPE with no scaling, for families whose sliding-window layers have their own."""
        theta = self.config.number("rope_local_base_freq", self.config.get("rope_theta"))
        local = {"rope_theta": theta, "rope_scaling": None, "partial_rotary_factor": 1}
        return rotary.rotary_of(self.config.new_child(local), head_dim, self.max_model_len)

    def activation(self) -> Activation:
        return self.config.activation("hidden_act")

    def feed_forward(self, name: str, index: int) -> FeedForward:
        return self.mlp(name)

    def mlp(self, name: str, inner: int | None = None) -> Mlp:
        inner, bias = inner or self.config.size("intermediate_size"), bool(self.config.get("mlp_bias"))
        sizes = self.hidden_size, inner, self.hidden_size
        return mlp_of(name, "gate_proj up_proj down_proj", sizes, self.activation(), bias)

    def expert_counts(self, top_k_entry: str = "num_experts_per_tok") -> tuple[int, int]:
        """The number of experts in a layer, and the number that each token is routed to."""
        count = self.config.get("num_local_experts") or self.config.get("num_experts")
        count = checks.integer("num_experts in config.json", count, 1, 4096)
        return count, checks.integer(f"{top_k_entry} in config.json", self.config.size(top_k_entry), 1, count)

    def router(self, name: str, outputs: int, bias: bool = False) -> Matrix:
        return replace(Matrix.of({name: outputs}, self.hidden_size, bias), is_delicate=True)

    def experts(self, name: str, count: int, top_k: int) -> Experts:
        """A layer's routed experts. A checkpoint has either a module per expert, or two fused tensors for all."""
        inner, hidden = self.expert_size(), self.hidden_size
        if f"{name}.gate_up_proj" not in self.source.tensors:
            each = [self.mlp(f"{name}.{at}", inner) for at in range(count)]
            return Experts(tuple(mlp.up for mlp in each), self.activation(), tuple(mlp.down for mlp in each), top_k)
        sizes = {f"{name}.gate_up_proj": (hidden, 2 * inner), f"{name}.down_proj": (inner, hidden)}
        # Qwen3-VL's were published as [inputs, outputs]. One of the two may be square, but never both.
        stored = self.source.tensors
        is_transposed = all(stack in stored and stored[stack].shape[1:] == shape for stack, shape in sizes.items())
        up, down = (
            tuple(Matrix(((f"{stack}[{at}]", outputs),), inputs, transposed=is_transposed) for at in range(count))
            for stack, (inputs, outputs) in sizes.items()
        )
        return Experts(up, self.activation(), down, top_k)

    def expert_size(self) -> int:
        return self.config.size("moe_intermediate_size")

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
        return module in self._modules

    @functools.cached_property
    def _modules(self) -> set[str]:
        """Every module that has a tensor, directly or within another module."""
        modules: set[str] = set()
        for name in self.source.tensors:
            while (name := name.rpartition(".")[0]) and name not in modules:
                modules.add(name)
        return modules

    @functools.cached_property
    def _rotary(self) -> Rotary:
        return rotary.rotary_of(self.config, self.head_dim, self.max_model_len)
