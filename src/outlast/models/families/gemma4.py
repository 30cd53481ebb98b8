"""The text model of Gemma 4."""

from dataclasses import dataclass, replace

from outlast.backends.batch import MAX_HEAD_DIM, CacheSpec
from outlast.backends.protocol import Activation, Array, Experts, Ops
from outlast.backends.weights import Matrix, Norm, Vector
from outlast.common import checks
from outlast.models.decoder import Decoder, Layer
from outlast.models.family import Family
from outlast.models.layers.blocks import Attention, InputBlock, LayerInputs, Mlp
from outlast.models.layers.rotary import rotary_of


@dataclass(frozen=True)
class _MlpWithMoe:
    """A dense MLP and an MoE block in parallel, each between its own norms."""

    mlp_norms: tuple[Norm, Norm]
    mlp: Mlp
    router_norm: Norm
    router: Matrix
    expert_scales: Vector
    expert_norms: tuple[Norm, Norm]
    experts: Experts

    def __call__(self, ops: Ops[Array], x: Array) -> Array:
        out = ops.add_norm(self.mlp(ops, ops.add_norm(x, None, self.mlp_norms[0])), None, self.mlp_norms[1])
        logits = ops.linear(ops.add_norm(x, None, self.router_norm), self.router)
        routes = ops.route(logits, self.experts.top_k, renormalizes=True, scales=self.expert_scales)
        routed = ops.experts(ops.add_norm(x, None, self.expert_norms[0]), routes, self.experts)
        ops.add(out, ops.add_norm(routed, None, self.expert_norms[1]))
        return out


class Gemma4Text(Family):
    defaults = {
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_local_base_freq": 1e4,
        "rope_theta": 1e6,
        "rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    }

    def describe(self) -> Decoder:
        if self.config.get("use_bidirectional_attention") == "all":
            checks.unsupported("use_bidirectional_attention", "embedding models")
        kv_shared = "|".join(map(str, range(self.first_kv_shared_layer(), self.layer_count())))
        return replace(
            super().describe(),
            embedding_scale=self.hidden_size**0.5,
            layer_inputs=self.layer_inputs() if self.config["hidden_size_per_layer_input"] else None,
            logit_cap=self.config.number("final_logit_softcapping", 0),
            image_token_id=self.config.get("pad_token_id") or 0,
            overflows_float16=True,
            unused_tensors=(r"\b(audio_tower|embed_audio)\.", rf"\blayers\.({kv_shared})\.self_attn\.[kv]_"),
        )

    def layer_inputs(self) -> LayerInputs:
        """The per-layer embeddings. The projection's scale is folded into epsilon, and the sum's into both terms."""
        name, size = self.prefix(), self.config.size("hidden_size_per_layer_input")
        vocab, width = self.config.size("vocab_size"), size * self.layer_count()
        tokens = checks.integer(
            "vocab_size_per_layer_input", self.config.size("vocab_size_per_layer_input", vocab), vocab
        )
        norm = self.norm(f"{name}per_layer_projection_norm", size)
        return LayerInputs(
            embedding=Matrix.of({f"{name}embed_tokens_per_layer": tokens}, width),
            embedding_scale=(size / 2) ** 0.5,
            projection=Matrix.of({f"{name}per_layer_model_projection": width}, self.hidden_size),
            norm=Norm(replace(norm.weight, times=0.5**0.5), norm.eps * self.hidden_size),
        )

    def layer(self, name: str, index: int) -> Layer:
        is_wide = self.config.get("use_double_wide_mlp") and index >= self.first_kv_shared_layer()
        mlp = self.mlp(f"{name}.mlp", self.config.size("intermediate_size") * (2 if is_wide else 1))
        has_experts = self.config.get("enable_moe_block")
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm"),
            attention=self.attention(f"{name}.self_attn", index),
            attention_output_norm=self.norm(f"{name}.post_attention_layernorm"),
            mlp_norm=None if has_experts else self.norm(f"{name}.pre_feedforward_layernorm"),
            mlp=self.with_experts(name, mlp) if has_experts else mlp,
            mlp_output_norm=self.norm(f"{name}.post_feedforward_layernorm"),
            input_block=self.input_block(name, index) if self.config["hidden_size_per_layer_input"] else None,
            output_scale=Vector.of(f"{name}.layer_scalar", 1),
        )

    def with_experts(self, name: str, mlp: Mlp) -> _MlpWithMoe:
        count, top_k = self.expert_counts("top_k_experts")
        gains = replace(Vector.of(f"{name}.router.scale", self.hidden_size), times=self.hidden_size**-0.5)
        return _MlpWithMoe(
            (self.norm(f"{name}.pre_feedforward_layernorm"), self.norm(f"{name}.post_feedforward_layernorm_1")),
            mlp,
            Norm(gains, self.config.number("rms_norm_eps")),
            self.router(f"{name}.router.proj", count),
            Vector.of(f"{name}.router.per_expert_scale", count),
            (self.norm(f"{name}.pre_feedforward_layernorm_2"), self.norm(f"{name}.post_feedforward_layernorm_2")),
            self.experts(f"{name}.experts", count, top_k),
        )

    def input_block(self, name: str, index: int) -> InputBlock:
        size = self.config.size("hidden_size_per_layer_input")
        return InputBlock(
            columns=range(index * size, (index + 1) * size),
            gate=Matrix.of({f"{name}.per_layer_input_gate": size}, self.hidden_size),
            activation=self.activation(),
            output=Matrix.of({f"{name}.per_layer_projection": self.hidden_size}, size),
            norm=self.norm(f"{name}.post_per_layer_input_norm"),
        )

    def attention(self, name: str, index: int) -> Attention:
        spec, is_local, bias = self.cache(index), self.is_local(index), bool(self.config.get("attention_bias"))
        dim, queries, keys = spec.head_dim, self.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        alike = [each for each in range(self.first_kv_shared_layer()) if self.is_local(each) == is_local]
        kv_source = None if index in alike else alike[-1]
        parts = (
            "q" if kv_source is not None else "qk" if self.config.get("attention_k_eq_v") and not is_local else "qkv"
        )
        eps = self.config.number("rms_norm_eps")
        norms = self.norm(f"{name}.q_norm", dim), self.norm(f"{name}.k_norm", dim), Norm.unweighted(dim, eps)
        return Attention(
            qkv=Matrix.of({f"{name}.{x}_proj": queries if x == "q" else keys for x in parts}, self.hidden_size, bias),
            qkv_columns=(range(queries + keys), range(queries, queries + keys)) if parts == "qk" else (),
            output=Matrix.of({f"{name}.o_proj": self.hidden_size}, queries, bias),
            cache=spec,
            scale=1,
            rotary=self.local_rotary(dim) if is_local else rotary_of(self.config, dim, self.max_model_len),
            head_norms=norms[:1] if parts == "q" else norms,
            borrows_from=kv_source,
            is_bidirectional=is_local and self.config.get("use_bidirectional_attention") == "vision",
        )

    def cache(self, index: int) -> CacheSpec:
        """A layer's KV shape. transformers saves per_layer_config, while published configs have two global entries."""
        if (listed := self.config.get("per_layer_config")) is not None:
            own = {int(key): entries for key, entries in listed.items()}.get(index, {})
        elif self.is_local(index):
            own = {}
        else:
            heads = self.config.get("num_global_key_value_heads") if self.config.get("attention_k_eq_v") else None
            own = {"head_dim": self.config["global_head_dim"], "num_key_value_heads": heads}
        config = self.config.new_child(own)
        kv_heads = config.size("num_key_value_heads", self.kv_heads)
        if self.heads % kv_heads:
            checks.refuse("num_attention_heads in config.json", "a multiple of each layer's KV heads", self.heads)
        dim = checks.integer("head_dim in config.json", config.size("head_dim"), 1, MAX_HEAD_DIM)
        return CacheSpec(kv_heads, dim, self.window(index))

    def first_kv_shared_layer(self) -> int:
        return self.layer_count() - int(self.config.get("num_kv_shared_layers") or 0)

    def is_local(self, index: int) -> bool:
        return index < self.layer_count() - 1 and super().is_local(index)

    def slides(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def activation(self) -> Activation:
        return self.config.activation("hidden_activation")
